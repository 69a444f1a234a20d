"""`heron-bench list` and `data`, which show what a benchmark can be made of."""

import json
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from heron_bench import registry
from heron_bench.cli import options
from heron_bench.config import plugins


class Listed(StrEnum):
    benchmarks = "benchmarks"
    datasets = "datasets"
    triggers = "triggers"
    methods = "methods"
    detectors = "detectors"


def list_builtins(
    kind: Annotated[Listed | None, typer.Argument(help="Show one kind only.")] = None,
) -> None:
    """List the benchmarks, datasets, triggers, methods and detectors, built in or installed.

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
    kinds = plugins.TRIGGER, plugins.METHOD, plugins.DETECTOR
    sections = benchmarks, registry.DATASETS, *map(_names, kinds)
    table = Table(Column(no_wrap=True), Column(), box=None, show_header=False, pad_edge=False)
    for title, entries in zip(Listed, sections, strict=True):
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


data = typer.Typer(no_args_is_help=True)


@data.callback()
def describe() -> None:
    """Work with your own files of labelled text.

    Example: heron-bench data check reviews.csv
    """


@data.command()
def check(
    file: Annotated[Path, typer.Argument(help="CSV, TSV, JSON Lines, JSON, Parquet or xlsx.")],
    text: options.TextColumn = None,
    label: options.LabelColumn = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how a file is read: its rows, its labels and a digest of both.

    Example: heron-bench data check tickets.csv --text body --label team
    """
    from heron_bench.console import out
    from heron_bench.data.tables import read_table
    from heron_bench.logs import printable

    table = read_table(file, text, label, encoding=encoding)
    labels = dict(sorted(Counter(table.labels).items()))
    if as_json:
        print(json.dumps({"rows": len(table.texts), "labels": labels, "digest": table.digest}))
        return
    out.print(f"{len(table.texts):,} rows, digest {table.digest}")
    first = dict(zip(reversed(table.labels), reversed(table.texts), strict=True))
    for name, count in labels.items():
        line = printable(f"{count:>8,}  {name}: {first[name]}")
        out.print(line, no_wrap=True, overflow="ellipsis")
