"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

from heron_bench.errors import InputError
from heron_bench.registry import DEFAULT_TIMEOUT_SECONDS

DEFAULT_ZOO = "zoo"
_RAY = "Ray"
_TAKE_SEVERAL = ("--model", "--detector", "-d", "--remove")


class SeveralValues(TyperCommand):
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


class PlainFlags(TyperGroup):
    """Keeps `<bool>` out of the help of every command under it, since a flag takes no value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _blank_flag_metavars(self, ctx)
        return super().parse_args(ctx, args)


def _blank_flag_metavars(command: Any, ctx: Any) -> None:
    for parameter in command.get_params(ctx):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _blank_flag_metavars(subcommand, ctx)


def _time_limit(seconds: float | None) -> float | None:
    """The limit on a scan, or None for no limit."""
    if seconds is None:
        return DEFAULT_TIMEOUT_SECONDS
    return seconds or None


def not_a_file(folder: Path | None) -> Path | None:
    if folder and folder.is_file():
        raise InputError(f"{folder} is a file. --out must name a folder.")
    return folder


class Threshold(StrEnum):
    calibrated = "calibrated"
    own = "own"


BenchmarkName = Annotated[
    str | None,
    Argument(
        metavar="BENCHMARK",
        help="A built-in benchmark, or a YAML file.",
        show_default="the zoo's own, or demo",
    ),
]
ZooFolder = Annotated[
    str,
    Option(
        "--zoo",
        metavar="DIR",
        envvar="HERON_ZOO",
        help="A folder, or a URL such as s3://bucket/zoo.",
    ),
]
OutFolder = Annotated[
    Path | None,
    Option(
        "--out",
        metavar="DIR",
        callback=not_a_file,
        help="Where to write.",
        show_default="leaderboards/<benchmark>",
    ),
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
DetectorOptions = Annotated[
    list[str] | None,
    Option(
        "--option",
        "-o",
        metavar="KEY=VALUE",
        help="Set an option in each detector that has it. Values such as 50,200 make a sweep.",
    ),
]
TextColumn = Annotated[str | None, Option("--text", metavar="COLUMN", help="The texts' column.")]
LabelColumn = Annotated[str | None, Option("--label", metavar="COLUMN", help="The labels' column.")]
Encoding = Annotated[
    str | None,
    Option(
        "--encoding",
        metavar="NAME",
        help="The data file's encoding, such as cp1251 or gbk.",
        show_default="UTF-8, UTF-16 or Windows-1252",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ThresholdChoice = Annotated[
    Threshold,
    Option("--threshold", help="Flag by calibration, or by each detector's published cut."),
]
Timeout = Annotated[
    float | None,
    Option(
        "--timeout",
        metavar="SECONDS",
        min=0,
        callback=_time_limit,
        help="Count a longer scan as failed. 0 lifts the limit.",
        show_default="a week",
    ),
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try failed scans again.")]
KeepGoing = Annotated[
    bool, Option("--keep-going", help="Go on with a detector that fails on its first models.")
]
Only = Annotated[
    str | None,
    Option(
        "--only",
        metavar="KEY=NAME,...",
        help="A part of the benchmark, by victim, dataset, trigger, intensity or split.",
    ),
]
Local = Annotated[
    bool,
    Option(
        "--local",
        help="Work in this process, with no Ray, so that prints and breakpoints reach you.",
        rich_help_panel=_RAY,
    ),
]
Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="HOST:PORT",
        envvar="HERON_ADDRESS",
        help="A Ray cluster to join, from one of its nodes. Or auto.",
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
        show_default="what fits the model and the GPU, if there is one",
        rich_help_panel=_RAY,
    ),
]
