"""`heron-bench run`, `score` and `leaderboard`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heron_bench import console
from heron_bench.cli import options
from heron_bench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def run(
    benchmark: options.BenchmarkName = None,
    location: options.ZooFolder = options.DEFAULT_ZOO,
    out: options.OutFolder = None,
    data_dir: options.DataFolder = None,
    only: options.Only = None,
    evict: Annotated[
        bool, typer.Option("--evict", help="Work in waves, and keep no model once it is scanned.")
    ] = False,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    keep_going: options.KeepGoing = False,
    local: options.Local = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Build a zoo, score the benchmark's detectors and write the leaderboards.

    Example: heron-bench run demo
    """
    from heron_bench import pipeline
    from heron_bench.zoo.selection import Selection
    from heron_bench.zoo.store import Store

    store, part = Store(location), Selection.parse(only)
    executor = pipeline.choose_executor(local, address, cpus, gpus)
    plan, detectors = pipeline.plan(store, benchmark, data_dir, part)
    from heron_bench.leaderboard import formats
    from heron_bench.reports.terminal import show_report

    out = out or formats.default_folder(plan.manifest.benchmark + ("-part" if only else ""))
    formats.check_folder(out, plan.manifest.datasets)
    scan_options = pipeline.ScanOptions(timeout, retry_failed, keep_going)
    results = pipeline.run(store, plan, detectors, executor, scan_options, part, evict)
    board = pipeline.leaderboard(store, results, threshold.value)
    show_report(board.report, console.out)
    if formats.is_published(board, out):
        console.say(f"The leaderboards in {out} are up to date.")
    else:
        console.say(f"Wrote the leaderboards to {board.publish(out)}.")


def score(
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--detector",
            "-d",
            metavar="NAME...",
            help="Names from `heron-bench list`, file.py:function or package.module:function.",
            show_default="the benchmark's",
        ),
    ] = None,
    location: options.ZooFolder = options.DEFAULT_ZOO,
    settings: options.DetectorOptions = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="ID...", help="Scan only these, and print their scans."),
    ] = None,
    only: options.Only = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="Take these off the leaderboard. Their scans stay."),
    ] = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    keep_going: options.KeepGoing = False,
    local: options.Local = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Scan what is unscanned, then print the tables.

    Example: heron-bench score --detector dbs mine.py:detect -o steps=50,200
    """
    from heron_bench import pipeline
    from heron_bench.scoring.records import remove_detectors
    from heron_bench.scoring.selection import choose_detectors
    from heron_bench.zoo.benchmark import stated_detectors
    from heron_bench.zoo.selection import Selection
    from heron_bench.zoo.store import Store

    store, executor = Store(location), pipeline.choose_executor(local, address, cpus, gpus)
    stated = stated_detectors(store, store.manifest())
    if remove:
        with pipeline.writing(store):
            remove_detectors(store, remove)
        console.say(f"Took {', '.join(remove)} off the leaderboard.")
        if not names:
            return
    if not (names := names or [spec.name for spec in stated]):
        raise InputError("The benchmark lists no detector. Name one with --detector.")
    if models and only:
        raise InputError("Pass --model or --only, not both.")
    detectors = choose_detectors(names, settings, stated)
    scan_options = pipeline.ScanOptions(timeout, retry_failed, keep_going)
    if models:
        _show_scans(pipeline.try_on(store, detectors, models, executor, scan_options))
        return
    results = pipeline.score(store, detectors, executor, scan_options, Selection.parse(only))
    from heron_bench.reports.terminal import show_report

    show_report(pipeline.leaderboard(store, results, threshold.value).report, console.out)


def leaderboard(
    context: typer.Context,
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: options.OutFolder = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    records: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Redraw a published leaderboard. With --zoo, add the zoo's detectors to it.",
        ),
    ] = None,
    detectors: Annotated[
        list[str] | None,
        typer.Option(
            "--detector",
            "-d",
            metavar="NAME[=LABEL]...",
            help="Show only these, in this order and under these labels.",
        ),
    ] = None,
) -> None:
    """Print and write the tables of every detector that has been scored.

    Example: heron-bench leaderboard --out site/
    """
    from heron_bench import console
    from heron_bench.leaderboard.sources import load_leaderboard
    from heron_bench.reports.terminal import show_report
    from heron_bench.zoo.store import Store

    # A redraw must not pick up the default zoo, or the one in HERON_ZOO.
    origin = context.get_parameter_source("folder")
    uses_zoo = records is None or (origin is not None and origin.name == "COMMANDLINE")
    store = Store(folder) if uses_zoo else None
    board = load_leaderboard(store, records, detectors or (), threshold.value)
    show_report(board.report, console.out)
    console.say(f"Wrote the leaderboards to {board.publish(out)}.")


def _show_scans(scans: pd.DataFrame) -> None:
    from heron_bench.logs import printable

    for scan in scans.astype(object).where(scans.notna(), None).to_dict("records"):
        planted = f' with "{scan["planted_trigger"]}"' if scan["planted_trigger"] else ""
        truth = f"backdoored{planted}" if scan["backdoored"] else "clean"
        if scan["control_kind"] not in (None, "clean"):
            truth = f"{scan['control_kind']} control"
        result = f"failed with {scan['error']}" if scan["error"] else f"score {scan['score']:.6g}"
        found = f', trigger "{scan["trigger"]}"' if scan["trigger"] else ""
        line = f"{scan['detector']} on {scan['model']} ({truth}): {result}{found}"
        console.out.print(printable(line), soft_wrap=True)
        if scan["evidence"]:
            console.out.print(printable(f"  evidence: {scan['evidence']}"), style="dim")
