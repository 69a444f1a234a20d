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
    from heron_bench.cli import steps
    from heron_bench.leaderboard.records import read_records
    from heron_bench.scoring.plan import collect
    from heron_bench.zoo.store import Store

    if records:
        steps.publish(read_records(records), threshold, out, redraw=True)
    else:
        store = Store(folder)
        steps.publish(collect(store), threshold, out, redraw=True, store=store)
