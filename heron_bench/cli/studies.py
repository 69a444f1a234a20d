"""`heron-bench analyze` and `persist`"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from heron_bench.cli import options

analyze = typer.Typer(no_args_is_help=True)

OutFolder = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        callback=options.not_a_file,
        help="Where to write.",
        show_default="analysis/<benchmark>",
    ),
]


@analyze.callback()
def describe() -> None:
    """Draw the figures that explain why detectors fail.

    Example: heron-bench analyze landscape
    """


@analyze.command(cls=options.SeveralValues)
def landscape(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: OutFolder = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="ID...", help="Models.", show_default="one per intensity"),
    ] = None,
    dataset: options.OnlyDataset = None,
    trigger: options.OnlyTrigger = None,
    radius: Annotated[float, typer.Option(min=0.001, help="In embedding lengths.")] = 4,
    points: Annotated[int, typer.Option(min=3, max=201, help="Along each axis.")] = 21,
) -> None:
    """Draw the loss contours around backdoored models' true triggers.

    Example: heron-bench analyze landscape --trigger sentence
    """
    from heron_bench import console
    from heron_bench.zoo.quality import model_rows
    from heron_bench.zoo.selection import backdoored_test_models, narrowed
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    backdoored_models = backdoored_test_models(model_rows(store, manifest), models or ())
    backdoored_models = narrowed(backdoored_models, dataset=dataset, trigger=trigger)
    from heron_bench.logs import printable
    from heron_bench.studies.landscape import one_per_intensity, write_landscapes

    out = out or Path("analysis") / manifest.benchmark
    backdoored_models = backdoored_models if models else one_per_intensity(backdoored_models)
    with console.err.status("Measuring the loss"):
        losses = write_landscapes(store, backdoored_models, out, radius, points)
    for row in backdoored_models:
        cell = printable(f"{row.dataset}, {row.trigger}, {row.intensity}")
        console.out.print(f"{row.id}  {cell}: loss {losses[row.id]:.3g} at the trigger")
    console.say(f"Wrote landscape.png and landscape.csv to {out}.")


@analyze.command()
def features(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: OutFolder = None,
    dataset: options.OnlyDataset = None,
    trigger: options.OnlyTrigger = None,
) -> None:
    """Draw a t-SNE map of the meta classifier's features, coloured by intensity.

    Example: heron-bench analyze features --trigger word
    """
    from heron_bench import console
    from heron_bench.studies.feature_map import write_feature_map
    from heron_bench.zoo.quality import model_rows
    from heron_bench.zoo.selection import backdoored_test_models, narrowed
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    rows = model_rows(store, manifest)
    backdoored_models = narrowed(backdoored_test_models(rows), dataset=dataset, trigger=trigger)
    out = out or Path("analysis") / manifest.benchmark
    with console.err.status("Mapping the models"):
        count = write_feature_map(store, rows, backdoored_models, out)
    console.say(f"Wrote features.png and features.csv, of {count} models, to {out}.")


def _recipe_option(text: str, *names: str, like_references: bool = False) -> Any:
    default = "the reference models'" if like_references else True
    return typer.Option(*names, help=text, show_default=default, rich_help_panel="The defender")


Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="ID...",
        help="Ids, or their beginnings.",
        show_default="all",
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
ResultsFolder = Annotated[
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
    out: ResultsFolder = None,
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
    local: options.Local = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Follow backdoors, and their detection, through fine-tuning on clean data.

    Example: heron-bench persist --trigger word --ratios 0,0.5,1 --detector meta distance
    """
    from heron_bench import console, pipeline
    from heron_bench.scoring.selection import choose_detectors
    from heron_bench.studies.persistence.plan import PersistencePlan, Settings
    from heron_bench.zoo.benchmark import stated_detectors
    from heron_bench.zoo.quality import finished_rows
    from heron_bench.zoo.selection import backdoored_test_models, narrowed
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
    store, executor = Store(folder), pipeline.choose_executor(local, address, cpus, gpus)
    manifest = store.manifest()
    out = out or Path("results") / f"{manifest.benchmark}_{datetime.now():%Y%m%d_%H%M%S}"
    rows = finished_rows(store, manifest)
    chosen = backdoored_test_models(rows, models or ())
    chosen = narrowed(chosen, dataset=dataset, trigger=trigger, intensity=intensity)
    plan = PersistencePlan(store, rows, chosen, settings)
    stated = stated_detectors(store, manifest)
    detectors = choose_detectors(detector_names, detector_options, stated)
    scan_options = pipeline.ScanOptions(timeout, retry_failed, keep_going)
    report = pipeline.persist(
        plan, detectors, executor, scan_options, out, threshold.value, keep_weights
    )
    from heron_bench.reports.terminal import show_report

    show_report(report, console.out)
