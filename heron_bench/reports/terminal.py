"""A report in a terminal. Long text wraps, and nothing is cut off."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby

import rich.table
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from heron_bench.logs import printable
from heron_bench.reports.tables import Cell, Report, ReportTable, Row

GAP = 2
INDENT = 1
NARROWEST_LABEL = 8
ROWS_UNDER_ONE_HEADING = 12


def render_text(report: Report) -> str:
    text = io.StringIO()
    show_report(report, Console(file=text, width=100, color_system=None, force_jupyter=False))
    return text.getvalue()


def show_report(report: Report, console: Console) -> None:
    console.print(_text(report.title, "bold"))
    for section in report.sections:
        console.print()
        console.print(_text(section.title, "bold underline"))
        for note in section.notes:
            console.print(_text(note))
        for table in section.tables:
            console.print()
            for part in _table(table, console.width):
                console.print(part, crop=False)
    console.print()
    for note in report.notes:
        console.print(_text(note, "dim"))


def _text(content: str, style: str = "") -> Text:
    # Unlike a string, a Text is never read as markup or emoji codes.
    return Text(printable(content), style, overflow="fold")


def _table(table: ReportTable, width: int) -> Iterator[RenderableType]:
    """Each detector heads its own rows, which leaves their width to the numbers."""
    grouped = len(table.label_headings) > 1

    def names(row: Row) -> Sequence[str]:
        return row.labels[1:] if grouped else row.labels

    label_heading = ", ".join(table.label_headings[1:] if grouped else table.label_headings)
    labels = [label_heading, *(", ".join(names(row)) for row in table.rows)]
    label_width = max(cell_len(printable(label)) for label in labels)
    stacked = INDENT + label_width + sum(_widths(table, stacked=False)) > width
    widths = _widths(table, stacked)
    label_width = max(NARROWEST_LABEL, min(label_width, width - INDENT - sum(widths)))

    def grid(rows: Sequence[Sequence[Text]]) -> Padding:
        lines = rich.table.Table.grid(
            rich.table.Column(width=label_width, overflow="fold"),
            *(rich.table.Column(width=size, justify="right", overflow="fold") for size in widths),
        )
        for row in rows:
            lines.add_row(*row)
        return Padding(lines, (0, 0, 0, INDENT), expand=False)

    yield _text(table.title, "bold")
    # One word a line, so that neighbouring headings cannot run together.
    headings = [
        heading.replace(" ", "\n") if stacked else heading for heading in table.cell_headings
    ]
    header = grid([[Text(heading, "italic") for heading in (label_heading, *headings)]])
    yield header
    needs_header = False
    for name, members in groupby(table.rows, key=lambda row: row.labels[0] if grouped else None):
        if needs_header:
            yield header
        rows = list(members)
        # After so many rows, the headings have left the screen.
        needs_header = len(rows) > ROWS_UNDER_ONE_HEADING
        if name is not None:
            yield _text(name, "cyan")
        yield grid(
            [
                [_text(", ".join(names(row))), *(_cell(cell, stacked) for cell in row.cells)]
                for row in rows
            ]
        )
    if table.note:
        yield _text(table.note, "dim")


def _widths(table: ReportTable, stacked: bool) -> list[int]:
    widths = []
    for index, heading in enumerate(table.cell_headings):
        lines = heading.split() if stacked else [heading]
        for cell in (row.cells[index] for row in table.rows):
            lines += [cell.text, cell.detail] if stacked else [str(cell)]
        widths.append(GAP + max(map(cell_len, lines)))
    return widths


def _cell(cell: Cell, stacked: bool) -> Text:
    text = _text(cell.text)
    if cell.detail:
        text.append(f"\n{cell.detail}" if stacked else f" ({cell.detail})", "dim")
    return text
