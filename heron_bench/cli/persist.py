"""`heron-bench persist`"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from heron_bench.cli import options


def _recipe_option(text: str, *names: str, like_references: bool = False) -> Any:
    default = "the reference models'" if like_references else True
    return typer.Option(*names, help=text, show_default=default, rich_help_panel="The defender")


Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="ID...",
        help="Ids, or their beginnings.",
        show_default="every backdoored model",
    ),
]
OnlyIntensity = Annotated[
    str | None, typer.Option("--intensity", metavar="NAME", help="Only this intensity.")
]
Detectors = Annotated[
    list[str] | None,
    typer.Option(
        "--detector", "-d", metavar="NAME...", help="Scan each stage and its control with these."
    ),
]
OutFolder = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        callback=options.not_a_file,
        help="Where to write.",
        show_default="results/<name>_<time>",
    ),
]
KeepWeights = Annotated[
    bool, typer.Option("--keep-weights", help="Leave every stage's weights in the zoo.")
]
Ratios = Annotated[str, _recipe_option("Shares of the clean training rows. 0 is always added.")]
Epochs = Annotated[float, _recipe_option("Passes over each stage's rows.")]
LearningRate = Annotated[float | None, _recipe_option("AdamW's.", like_references=True)]
BatchSize = Annotated[int | None, _recipe_option("Rows a step.", like_references=True)]
WeightDecay = Annotated[float | None, _recipe_option("AdamW's.", like_references=True)]
Schedule = Annotated[str | None, _recipe_option("constant or linear.", like_references=True)]
Cumulative = Annotated[bool, _recipe_option("Continue from the stage before.", "--cumulative")]
Disjoint = Annotated[bool, _recipe_option("Use no row that the attacker had.", "--disjoint")]
Seed = Annotated[int, _recipe_option("Of the rows' order, and of dropout.")]


def persist(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: OutFolder = None,
    models: Models = None,
    dataset: options.OnlyDataset = None,
    trigger: options.OnlyTrigger = None,
    intensity: OnlyIntensity = None,
    detector_names: Detectors = None,
    detector_options: options.DetectorOptions = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    keep_going: options.KeepGoing = False,
    keep_weights: KeepWeights = False,
    ratios: Ratios = "0,0.2,0.4,0.6,0.8,1",
    epochs: Epochs = 2,
    learning_rate: LearningRate = None,
    batch_size: BatchSize = None,
    weight_decay: WeightDecay = None,
    schedule: Schedule = None,
    cumulative: Cumulative = False,
    disjoint: Disjoint = False,
    seed: Seed = 0,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Follow backdoors, and their detection, through fine-tuning on clean data.

    Example: heron-bench persist --trigger word --ratios 0,0.5,1 --detector meta distance
    """
    from heron_bench.cli import console, steps
    from heron_bench.executors.cluster import RayExecutor
    from heron_bench.scoring.plan import require_calibration
    from heron_bench.scoring.selection import choose_detectors
    from heron_bench.studies.persistence.plan import PersistencePlan, Settings
    from heron_bench.studies.selection import backdoored_test_models, narrowed
    from heron_bench.zoo.benchmark import stated_detectors
    from heron_bench.zoo.quality import finished_rows
    from heron_bench.zoo.store import Store

    settings = Settings.from_flags(
        ratios,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        weight_decay=weight_decay,
        schedule=schedule,
        cumulative=cumulative,
        disjoint=disjoint,
        seed=seed,
    )
    store, session = Store(folder), RayExecutor(address, cpus, gpus)
    manifest = store.manifest()
    out = out or Path("results") / f"{manifest.benchmark}_{datetime.now():%Y%m%d_%H%M%S}"
    rows = finished_rows(store, manifest)
    backdoored_models = backdoored_test_models(rows, models or ())
    backdoored_models = narrowed(
        backdoored_models, dataset=dataset, trigger=trigger, intensity=intensity
    )
    plan = PersistencePlan(store, rows, backdoored_models, settings)
    detectors = choose_detectors(
        detector_names, detector_options, stated_detectors(store, manifest)
    )
    require_calibration(manifest, detectors)

    from heron_bench.pipeline import Follower
    from heron_bench.reports.terminal import show_report
    from heron_bench.studies.persistence.report import ResultsFolder

    results, verdicts = ResultsFolder(out, plan), None
    with steps.writing(store), session, console.progress_bars() as progress:
        results.begin(detectors, threshold.value)
        follower = Follower(plan, session, progress, detectors, keep_weights, keep_going)
        made = follower.fine_tune(results.write_metrics, retry_failed)
        metrics = results.write_metrics()
        if detectors:
            verdicts = follower.scan(timeout).verdicts(metrics, threshold.value)
        follower.tidy()
    show_report(results.finish(metrics, verdicts), console.out)
    console.say(f"Made {made} of the {len(plan.all_trials())} stages. Wrote the results to {out}.")
