"""`heron-bench leaderboard`"""

from pathlib import Path
from typing import Annotated

import typer

from heron_bench.cli import options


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
