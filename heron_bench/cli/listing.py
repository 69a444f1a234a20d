"""`heron-bench list`"""

from enum import StrEnum
from typing import Annotated

import typer

from heron_bench import registry
from heron_bench.config import plugins


class Kind(StrEnum):
    benchmarks = "benchmarks"
    datasets = "datasets"
    triggers = "triggers"
    detectors = "detectors"


def list_builtins(
    kind: Annotated[Kind | None, typer.Argument(help="Show one kind only.")] = None,
) -> None:
    """List the benchmarks, datasets, triggers and detectors that are built in or installed.

    Example: heron-bench list detectors
    """
    from rich.table import Column, Table

    from heron_bench.config.file import load_benchmark
    from heron_bench.console import out
    from heron_bench.logs import printable

    benchmarks = {
        name: registry.Builtin(load_benchmark(name).benchmark.description)
        for name in registry.builtin_benchmarks()
    }
    sections = benchmarks, registry.DATASETS, _names(plugins.TRIGGER), _names(plugins.DETECTOR)
    table = Table(Column(no_wrap=True), Column(), box=None, show_header=False, pad_edge=False)
    for title, entries in zip(Kind, sections, strict=True):
        if kind in (None, title):
            table.add_row(("\n" if table.row_count else "") + title.capitalize(), style="bold")
            for name, entry in entries.items():
                table.add_row(f"  {printable(name)}", printable(entry.summary))
    out.print(table)


def _names(kind: plugins.PluginKind) -> dict[str, registry.Builtin]:
    """An entry point whose name is taken is listed by its import path, which still works."""
    entries, installed = dict(kind.builtins), kind.installed()
    for point in sorted(installed, key=lambda point: (point.name, point.value)):
        name, summary = point.name, f"From the package {plugins.package_of(point)}"
        if name in kind.builtins:
            name, summary = point.value, f'{summary}. Its name, "{name}", is a built-in\'s'
        elif any(other.value != point.value for other in installed.select(name=name)):
            name, summary = point.value, f'{summary}. Its name, "{name}", is another\'s too'
        entries[name] = registry.Builtin(summary)
    return entries
