"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_ZOO = Path("zoo")
_RAY = "Ray"


class Threshold(StrEnum):
    calibrated = "calibrated"
    own = "own"


BenchmarkName = Annotated[
    str, Argument(metavar="[BENCHMARK]", help="A built-in benchmark, or a YAML file.")
]
ZooFolder = Annotated[Path, Option("--zoo", metavar="DIR", envvar="HERON_ZOO", help="The zoo.")]
OutFolder = Annotated[
    Path | None,
    Option("--out", metavar="DIR", help="Where to write.", show_default="leaderboards/<benchmark>"),
]
DataFolder = Annotated[
    Path | None,
    Option(
        "--data-dir",
        metavar="DIR",
        envvar="HERON_DATA_DIR",
        help="Read built-in datasets from here, in place of downloading them.",
    ),
]
OnlyDataset = Annotated[str | None, Option("--dataset", metavar="NAME", help="Only this dataset.")]
OnlyTrigger = Annotated[str | None, Option("--trigger", metavar="NAME", help="Only this trigger.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ThresholdChoice = Annotated[
    Threshold,
    Option("--threshold", help="Flag by calibration, or by each detector's published cut."),
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", min=0.001, help="Count a longer scan as failed."),
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try failed scans again.")]
Address = Annotated[
    str | None,
    Option(
        "--address",
        envvar="HERON_ADDRESS",
        help="A Ray cluster to join.",
        show_default="a private Ray on this machine",
        rich_help_panel=_RAY,
    ),
]
Cpus = Annotated[
    float,
    Option(
        "--cpus-per-task",
        envvar="HERON_CPUS_PER_TASK",
        help="CPUs for each trial or actor.",
        rich_help_panel=_RAY,
    ),
]
Gpus = Annotated[
    float | None,
    Option(
        "--gpus-per-task",
        envvar="HERON_GPUS_PER_TASK",
        help="A GPU, a share of one, or 0.",
        show_default="what fits the model, if there are GPUs",
        rich_help_panel=_RAY,
    ),
]
