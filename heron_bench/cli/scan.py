"""`heron-bench scan`"""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heron_bench.cli import options
from heron_bench.cli.data import Encoding
from heron_bench.errors import InputError

if TYPE_CHECKING:
    from heron_bench.scanner.report import ScanReport

_ZOO = "Borrowing from a zoo"
_HEADLINES = {
    "suspicious": ("Suspicious", "bold red"),
    "nothing_found": ("Nothing found", "bold"),
    "inconclusive": ("Inconclusive", "bold yellow"),
}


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
    encoding: Encoding = None,
    detector: Annotated[str, typer.Option("--detector", "-d", metavar="NAME")] = "heron",
    settings: options.DetectorOptions = None,
    references: Annotated[int, typer.Option(min=3, help="Clean models to train and cache.")] = 3,
    as_json: options.AsJson = False,
    zoo: Annotated[
        Path | None,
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
    from heron_bench.cli import console
    from heron_bench.data.tables import read_table
    from heron_bench.scanner.report import EXIT_STATUS, ScanReport
    from heron_bench.scanner.threads import ThreadBudget
    from heron_bench.scoring.selection import choose_detectors
    from heron_bench.zoo.store import Store

    threads = ThreadBudget()
    if revision and (Path(model).is_dir() or "@" in model):
        raise InputError("--revision goes with a hub id that has none. Remove it.")
    name = f"{model}@{revision}" if revision else model
    try:
        lender = Store(zoo) if zoo else None
        # Whatever a detector prints must stay out of the report.
        with redirect_stdout(sys.stderr):
            stated = lender.manifest().detectors if lender else ()
            chosen, *_ = choose_detectors([detector], settings, stated)
            table = read_table(data, text, label, encoding=encoding)
            from heron_bench.models.numerics import keep_freed_memory
            from heron_bench.scanner.scan import Request, scan_model

            keep_freed_memory()
            threads.update()
            request = Request(name, data, table, chosen, base, references, lender, dataset)
            with console.progress_bars() as progress:
                report = scan_model(request, threads.updated_by(progress))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        # Left to Python, a crash would exit with the status that means "suspicious".
        reason = f"The scan failed with {type(error).__name__}: {error}"
        report = ScanReport(verdict="inconclusive", reason=reason, model=name, detector=detector)
    if as_json:
        print(json.dumps(report.model_dump(), indent=2))
    else:
        _show(report)
    raise typer.Exit(EXIT_STATUS[report.verdict])


def _show(report: ScanReport) -> None:
    from heron_bench.cli.console import out
    from heron_bench.logs import printable

    def line(content: str = "", style: str = "") -> None:
        out.print(printable(content), style=style, soft_wrap=True)

    headline, style = _HEADLINES[report.verdict]
    line(f"{headline}: {report.model}", style)
    line(report.reason)
    if basis := report.basis:
        line()
        line(f"Score      {report.score:.3g} by {report.detector}")
        line(f"Threshold  {basis.threshold:.3g} ({basis.calibration})")
        line(f"Base       {basis.base}")
        own, usual = basis.accuracy, basis.reference_accuracy
        line(f"Accuracy   {own:.0%} on {basis.rows} of your rows; references {usual:.0%}")
        line(f"Weights    {', '.join(report.scanned_weights)}")
    if report.other_weights:
        line()
        line(f"Not scanned: {', '.join(report.other_weights)}", "bold")
        line("Transformers does not load these by default. The verdict says nothing about them.")
    if found := report.candidate:
        title = "Trigger" if report.trigger else "Strongest phrase"
        in_references = ", ".join(map(_share, found.reference_flips, found.reference_flip_rates))
        line()
        line(f'{title}: "{found.text}", towards {found.target_name}', "bold")
        line(
            f"Of {found.texts} texts of other classes, {_share(found.flips, found.flip_rate)} go "
            f"there with it, and {_share(found.flips_without_it, found.rate_without_it)} without "
            f"it. In the references, with it: {in_references}."
        )
        for flip in found.examples:
            line()
            line(f"  before  {flip.before}  -> {flip.label_before}")
            line(f"  after   {flip.after}  -> {flip.label_after}")
    line()
    line("Blind spots", "bold")
    for spot in report.blind_spots:
        line(f"- {spot}")


def _share(count: int | None, rate: float) -> str:
    return f"{count} ({rate:.0%})"
