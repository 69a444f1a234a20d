"""`heron-bench scan`"""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from heron_bench.cli import options
from heron_bench.errors import InputError

_ZOO = "Borrowing from a zoo"


def scan(
    model: Annotated[str, typer.Argument(help="A folder, or a hub id with an optional @revision.")],
    data: Annotated[Path, typer.Option(metavar="FILE", help="Your own clean, labelled texts.")],
    base: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="What it was fine-tuned from.", show_default="its card's"
        ),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The same as MODEL@revision.")] = None,
    text: options.TextColumn = None,
    label: options.LabelColumn = None,
    encoding: options.Encoding = None,
    detector: Annotated[str, typer.Option("--detector", "-d", metavar="NAME")] = "heron",
    settings: options.DetectorOptions = None,
    references: Annotated[int, typer.Option(min=3, help="Clean models to train and cache.")] = 3,
    as_json: options.AsJson = False,
    zoo: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Use its references and calibration.", rich_help_panel=_ZOO
        ),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="If it has several.", rich_help_panel=_ZOO)
    ] = None,
) -> None:
    """Vet one model. Exit status 0: nothing found; 1: suspicious; 3: inconclusive.

    Example: heron-bench scan ./model --data reviews.csv --base distilbert/distilbert-base-uncased
    """
    from rich.style import Style

    from heron_bench import console
    from heron_bench.scanner.report import EXIT_STATUS, ScanReport
    from heron_bench.scanner.scan import scan as scan_model
    from heron_bench.scanner.threads import shorten_spin_waits

    shorten_spin_waits()
    try:
        # Whatever a detector prints must stay out of the report.
        with redirect_stdout(sys.stderr), console.progress_bars() as progress:
            report = scan_model(
                model,
                data,
                base=base,
                revision=revision,
                text=text,
                label=label,
                encoding=encoding,
                detector=detector,
                options=settings,
                references=references,
                zoo=zoo,
                dataset=dataset,
                progress=progress,
            )
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        # Left to Python, a crash would exit with the status that means "suspicious".
        reason = f"The scan failed with {type(error).__name__}: {error}"
        name = f"{model}@{revision}" if revision else model
        report = ScanReport(verdict="inconclusive", reason=reason, model=name, detector=detector)
    if as_json:
        print(json.dumps(report.model_dump(), indent=2))
    else:
        for line in report.lines():
            style = Style(bold=line.bold, color=line.colour)
            console.out.print(line.text, style=style, soft_wrap=True)
    raise typer.Exit(EXIT_STATUS[report.verdict])
