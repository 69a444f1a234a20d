"""`heron-bench score`"""

from typing import Annotated

import typer

from heron_bench.cli import options
from heron_bench.errors import InputError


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
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    settings: options.DetectorOptions = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    keep_going: options.KeepGoing = False,
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="Take these off the leaderboard. Their scans stay."),
    ] = None,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Scan what is unscanned, then print the tables.

    Example: heron-bench score --detector dbs mine.py:detect -o steps=100
    """
    from heron_bench.cli import console, steps
    from heron_bench.executors.cluster import RayExecutor
    from heron_bench.scoring.plan import collect
    from heron_bench.scoring.records import remove_detectors
    from heron_bench.scoring.selection import choose_detectors
    from heron_bench.zoo.benchmark import stated_detectors
    from heron_bench.zoo.store import Store

    store, session = Store(folder), RayExecutor(address, cpus, gpus)
    stated = stated_detectors(store, store.manifest())
    if remove:
        with steps.writing(store):
            remove_detectors(store, remove)
        console.say(f"Took {', '.join(remove)} off the leaderboard.")
        if not names:
            return
    if not (names := names or [spec.name for spec in stated]):
        raise InputError("The benchmark lists no detector. Name one with --detector.")
    detectors = choose_detectors(names, settings, stated)
    with steps.writing(store):
        with session:
            scan_stores = steps.score(store, detectors, session, timeout, retry_failed, keep_going)
        steps.show(collect(store, scan_stores), threshold)
