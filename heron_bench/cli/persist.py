"""`heron-bench persist`"""

from __future__ import annotations

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from heron_bench.cli import options
from heron_bench.errors import InputError

if TYPE_CHECKING:
    from heron_bench.detectors.loading import Detector
    from heron_bench.leaderboard.layout import Report
    from heron_bench.zoo.records import Manifest

_TAKE_SEVERAL = ("--model", "--detector", "-d")


class Command(TyperCommand):
    """Reads `--model a b` as `--model a --model b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in _TAKE_SEVERAL and spelt_out[-1] != flag:
                spelt_out.append(flag)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


def _recipe_option(text: str, *names: str, like_references: bool = False) -> Any:
    default = "the reference models'" if like_references else True
    return typer.Option(*names, help=text, show_default=default, rich_help_panel="The defender")


Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model", metavar="ID...", help="Ids, or their beginnings.", show_default="every implant"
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
DetectorOptions = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="Set a detector's option."),
]
OutFolder = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="DIR", help="Where to write.", show_default="results/<name>_<time>"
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
    detector_options: DetectorOptions = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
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
    from heron_bench.cluster.session import Session
    from heron_bench.studies.choosing import backdoored_test_models, narrowed
    from heron_bench.studies.persistence.planning import Plan
    from heron_bench.studies.persistence.settings import Settings
    from heron_bench.zoo.grading import finished_rows
    from heron_bench.zoo.store import Zoo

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
    zoo, session = Zoo(folder), Session(address, cpus, gpus)
    manifest = zoo.manifest()
    out = out or Path("results") / f"{manifest.benchmark}_{datetime.now():%Y%m%d_%H%M%S}"
    if out.is_file():
        raise InputError(f"{out} is a file. --out must name a folder.")
    rows = finished_rows(zoo, manifest)
    implants = backdoored_test_models(rows, models or ())
    implants = narrowed(implants, dataset=dataset, trigger=trigger, intensity=intensity)
    plan = Plan(zoo, rows, implants, settings)
    detectors = _detectors(manifest, detector_names or [], detector_options or [])

    from heron_bench.cluster.persistence import Follower
    from heron_bench.studies.persistence.results import ResultsFolder

    results, verdicts = ResultsFolder(out, plan), None
    with steps.writing(zoo), session, console.progress_bars() as progress:
        results.begin(detectors, threshold.value)
        follower = Follower(plan, session, progress, detectors, keep_weights)
        made = follower.fine_tune(results.write_metrics, retry_failed)
        metrics = results.write_metrics()
        if detectors:
            verdicts = follower.scan(timeout).verdicts(metrics, threshold.value)
        follower.tidy()
    _show(results.finish(metrics, verdicts))
    console.say(f"Made {made} of the {len(plan.all_trials())} stages. Wrote the results to {out}.")


def _detectors(manifest: Manifest, names: list[str], settings: list[str]) -> list[Detector]:
    from heron_bench.cli import steps
    from heron_bench.cli.score import _parse_setting, _with_options
    from heron_bench.config.detectors import DetectorSpec, check_detector_name
    from heron_bench.detectors.loading import load_detector
    from heron_bench.scoring.agenda import require_calibration

    if settings and not names:
        raise InputError("-o sets a detector's option. Name the detector with --detector.")
    specs = []
    for name in names:
        named = DetectorSpec(name=check_detector_name(name)).located(Path.cwd())
        specs += [stated for stated in manifest.detectors if stated.name == named.name] or [named]
    specs = _with_options(specs, dict(map(_parse_setting, settings)))
    detectors = steps.distinct(list(map(load_detector, specs)))
    require_calibration(manifest, detectors)
    return detectors


def _show(report: Report) -> None:
    from heron_bench.cli.console import out
    from heron_bench.leaderboard.terminal import _table
    from heron_bench.text import printable

    out.print(printable(report.title), style="bold")
    for section in report.sections:
        out.print("\n" + printable(section.title), style="bold underline")
        out.print("\n".join(section.notes), soft_wrap=True)
        for table in section.tables:
            out.print()
            for part in _table(table, out.width):
                out.print(part, crop=False)
