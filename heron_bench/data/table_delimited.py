"""CSV, TSV and their relatives."""

import csv
import io
from itertools import islice

from heron_bench.data.table_columns import Columns
from heron_bench.data.table_grid import HEADER_SEARCH_ROWS, MAX_BYTES, Cells, Grid, is_blank
from heron_bench.errors import InputError

SEPARATORS = "\t,;|"


def parse_delimited(content: str, columns: Columns) -> Grid:
    """The separator is the one that splits some top line into the wanted column names.

    Statistics of the content would mislead: texts are full of commas and stray quotes.
    """
    csv.field_size_limit(MAX_BYTES)  # The default refuses a long document.
    lines = io.StringIO(content, newline=None).readlines()
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    top = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in islice(filled, HEADER_SEARCH_ROWS)
        for separator in SEPARATORS
    ]
    splits = [cells for _, _, cells in top]
    position = columns.find_header(splits)
    if position is None:
        return Grid(columns.likeliest_header(splits), [], "line")
    header_line, separator, header = top[position]
    split = _split_tabs if separator == "\t" else _split_quoted
    rows = split(lines[header_line:], header_line + 1, separator)
    for number, cells in rows:
        if len(cells) > len(header) and not is_blank(cells[len(header) :]):
            raise InputError(
                f"line {number} has {len(cells)} cells, and the header has {len(header)}. "
                f"Put double quotes around a text that contains {separator!r}."
            )
    while is_blank(header[-1:]):
        header.pop()
    grid = Grid(header, rows, "line")
    grid.refuse(
        [not is_blank(cells[len(header) :]) for _, cells in rows],
        f'a text seems to have spilled past "{header[-1].strip()}" into columns with no name',
        "Join its pieces in one cell. If those cells are something else, name their columns in "
        "the header, and they will be ignored.",
    )
    return grid


def _split_quoted(lines: list[str], first: int, separator: str) -> list[tuple[int, Cells]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[tuple[int, Cells]] = []
    number = first
    try:
        for cells in reader:
            rows.append((number, cells))
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {number} opens a quote that does not close at the end of its cell ({error}). "
            'Put the whole text in double quotes, and write each quote inside it as "".'
        ) from error
    return rows


def _split_tabs(lines: list[str], first: int, separator: str) -> list[tuple[int, Cells]]:
    """Some TSV files quote as CSV does; in others a quote is a character like any other."""
    literal: list[tuple[int, Cells]] = [
        (number, line.split(separator)) for number, line in enumerate(lines, first)
    ]
    each_line_is_a_row = len({line.count(separator) for line in lines if line.strip()}) == 1
    try:
        quoted = _split_quoted(lines, first, separator)
    except InputError:
        if each_line_is_a_row:
            return literal
        raise
    # Two stray quotes can pair up into valid CSV that swallows the rows between them.
    if each_line_is_a_row and len(quoted) < len(literal):
        swallowed = {number for number, _ in literal} - {number for number, _ in quoted}
        raise InputError(
            f"line {min(swallowed) - 1} opens a quote that closes on a later line, so these "
            "lines could be one text or several rows. Remove the quote if it is a stray one, "
            "or save the table as CSV or JSON Lines."
        )
    return quoted
