"""`heron-bench data`"""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from heron_bench.cli import options

Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="The data file's encoding, such as cp1251 or gbk.",
        show_default="UTF-8, UTF-16 or Windows-1252",
    ),
]

app = typer.Typer(no_args_is_help=True)


@app.callback()
def describe() -> None:
    """Work with your own files of labelled text.

    Example: heron-bench data check reviews.csv
    """


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="CSV, TSV, JSON Lines, JSON, Parquet or xlsx.")],
    text: options.TextColumn = None,
    label: options.LabelColumn = None,
    encoding: Encoding = None,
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
