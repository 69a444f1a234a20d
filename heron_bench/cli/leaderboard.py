"""`heron-bench leaderboard`"""

from pathlib import Path
from typing import Annotated

import typer

from heron_bench.cli import options


def leaderboard(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: options.OutFolder = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    records: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Redraw a published leaderboard, with no zoo."),
    ] = None,
) -> None:
    """Print and write the tables of every detector that has been scored.

    Example: heron-bench leaderboard --out site/
    """
    from heron_bench import console, pipeline
    from heron_bench.leaderboard.grading import grade
    from heron_bench.leaderboard.records import read_records
    from heron_bench.reports.terminal import show_report
    from heron_bench.scoring.plan import collect
    from heron_bench.zoo.store import Store

    if records:
        board = grade(read_records(records), threshold.value)
    else:
        store = Store(folder)
        board = pipeline.leaderboard(store, collect(store), threshold.value)
    show_report(board.report, console.out)
    console.say(f"Wrote the leaderboards to {board.publish(out)}.")
