"""`heron-bench list`"""

from enum import StrEnum
from typing import Annotated

import typer

from heron_bench import registry


class Kind(StrEnum):
    benchmarks = "benchmarks"
    datasets = "datasets"
    triggers = "triggers"
    detectors = "detectors"


def list_builtins(
    kind: Annotated[Kind | None, typer.Argument(help="Show one kind only.")] = None,
) -> None:
    """List the built-in benchmarks, datasets, triggers and detectors.

    Example: heron-bench list detectors
    """
    from rich.table import Column, Table

    from heron_bench.cli.console import out
    from heron_bench.config.loading import load_benchmark

    benchmarks = {
        name: registry.Entry(load_benchmark(name).benchmark.description)
        for name in registry.builtin_benchmarks()
    }
    sections = benchmarks, registry.DATASETS, registry.TRIGGERS, registry.DETECTORS
    table = Table(Column(no_wrap=True), Column(), box=None, show_header=False, pad_edge=False)
    for title, entries in zip(Kind, sections, strict=True):
        if kind in (None, title):
            table.add_row(("\n" if table.row_count else "") + title.capitalize(), style="bold")
            for name, entry in entries.items():
                table.add_row(f"  {name}", entry.summary)
    out.print(table)
