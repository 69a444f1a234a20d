"""From a file in any supported format to a grid of cells."""

import csv
import io
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from heron_bench.data.columns import (
    HEADER_SEARCH_ROWS,
    MAX_BYTES,
    CellGrid,
    Cells,
    Columns,
    check_size,
    is_blank,
)
from heron_bench.errors import InputError

_OPTION = "--encoding (`encoding:` in a benchmark)"
_EXAMPLES = "such as cp1252, cp1251, gbk or shift_jis"
# In Windows-1252 their UTF-8 bytes read as "Ã©" or "â€™", which nobody writes.
_SURELY_UTF_8 = re.compile("[\xa0-\xff\u2000-\u20ff\ufeff\U0001f000-\U0001faff]")

log = logging.getLogger(__name__)

SEPARATORS = "\t,;|"

_NON_SPACE = re.compile(r"\S")


def read_grid(path: Path, columns: Columns, encoding: str | None) -> CellGrid:
    if encoding is not None:
        check_encoding(encoding)
    if not path.is_file():
        cause = "it is not a file" if path.exists() else "there is no such file"
        raise InputError(f"{cause}. Give the path of a table with texts and labels.")
    check_size(path.stat().st_size)
    match path.suffix.lower():
        case ".xlsx" | ".xlsm":
            return _read_workbook(path, columns)
        case ".parquet" | ".pq":
            return _read_parquet(path, columns)
        case ".json" | ".jsonl" | ".ndjson":
            return _parse_json(read_text(path, encoding))
        case _:
            return parse_delimited(read_text(path, encoding), columns)


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise InputError(
            f'there is no text encoding "{name}". Give one that Python knows, {_EXAMPLES}.'
        ) from None


def read_text(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    if not raw:
        raise InputError("it is empty. Give a table with texts and labels.")
    try:
        content = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        content = _decode_other(path, error, encoding)
    if "\0" in content:
        raise _not_text(content.encode(errors="replace"))
    return content.removeprefix("\ufeff")


def _decode_other(path: Path, error: UnicodeDecodeError, encoding: str | None) -> str:
    raw = error.object
    line = _line_after(raw[: error.start].decode(encoding or "utf-8", "replace").encode())
    fault = f"line {line} is not valid {encoding or 'UTF-8'} (byte 0x{raw[error.start]:02X})"
    remedy = f"mend that line, or name the file's encoding with {_OPTION}, {_EXAMPLES}."
    if encoding:
        raise InputError(f"{fault}. Either {remedy}")
    match = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None or (match.encoding == "cp1252" and _is_partly_utf_8(raw)):
        raise _not_text(raw) if b"\0" in raw else InputError(f"{fault}. Either {remedy}")
    if match.encoding == "cp1252":
        log.warning("%s was read as Windows-1252, since %s. If it is not, %s", path, fault, remedy)
    return str(match)


def _is_partly_utf_8(raw: bytes) -> bool:
    """A few bytes of Windows-1252 can be valid UTF-8 by chance, as those of "É”" are."""
    valid = raw.decode(errors="ignore")
    stray_bytes = len(raw) - len(valid.encode())
    multi_byte = len(valid) - len(valid.encode("ascii", "ignore"))
    return multi_byte >= stray_bytes or bool(_SURELY_UTF_8.search(valid))


def _line_after(start: bytes) -> int:
    return len((start + b".").splitlines())


def _not_text(raw: bytes) -> InputError:
    line = _line_after(raw.partition(b"\0")[0])
    return InputError(
        f"it is not readable text: line {line} holds a NUL byte. Delete that if it is a stray one. "
        "Otherwise unpack the file if it is compressed, save it as UTF-8 CSV or as .xlsx, or name "
        f"its encoding, such as utf-16-le, with {_OPTION}."
    )


def parse_delimited(content: str, columns: Columns) -> CellGrid:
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
        return CellGrid(columns.likeliest_header(splits), [], "line")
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
    grid = CellGrid(header, rows, "line")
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


def _json_values(content: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line. Files named .json often hold JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while found := _NON_SPACE.search(content, end):
        line += content.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(content, counted)
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). "
                "Mend it there, or export the file again."
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"the JSON that starts on line {line} cannot be read ({error}). "
                "Write each record as a flat object with distinct keys."
            ) from error
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f'an object has the key "{key}" twice')
        record[key] = value
    return record


def _parse_json(content: str) -> CellGrid:
    values = list(_json_values(content))
    if len(values) == 1:
        return _from_records(enumerate(_records_in(values[0][1]), 1), "record")
    return _from_records(values, "line")


def _records_in(document: Any) -> list[Any]:
    """The records of a JSON document: a list, a list under one key, or an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) > 1:
        raise InputError(f"it has several lists of records: {', '.join(lists)}. Keep one a file.")
    if lists:
        return list(document[lists[0]])
    if not all(isinstance(column, list | dict) for column in document.values()):
        return [document]
    # pandas writes each column as an object keyed by row.
    records: dict[object, dict[str, Any]] = {}
    for name, column in document.items():
        for row, cell in column.items() if isinstance(column, dict) else enumerate(column):
            records.setdefault(row, {})[name] = cell
    return list(records.values())


def _from_records(numbered: Iterable[tuple[int, Any]], unit: str) -> CellGrid:
    records = list(numbered)
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f'{unit} {number} is not an object. Write each as {{"text": ..., "label": ...}}.'
            )
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if not header:
        raise InputError('it has no records. Write each as {"text": ..., "label": ...}.')
    rows: list[tuple[int, Cells]] = [
        (number, [record.get(key) for key in header]) for number, record in records
    ]
    return CellGrid(header, rows, unit)


def _read_parquet(path: Path, columns: Columns) -> CellGrid:
    """Only the wanted columns: the others may be huge, or hold what Python cannot."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            names = [header[position] for position in sorted(set(columns.locate(header)))]
            check_size(_unpacked_size(file.metadata, names))
            table = file.read(names)
    except pyarrow.ArrowException as error:
        raise InputError(f"it is not a whole Parquet file ({error}). Export it again.") from error
    rows = zip(*(_parquet_cells(table, name) for name in names), strict=True)
    return CellGrid(names, list(enumerate(rows, 1)), "record")


def _unpacked_size(metadata: Any, names: list[str]) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    paths = tuple(f"{name}." for name in names)  # A nested column's chunks lie below its name.
    return sum(
        c.total_uncompressed_size for c in chunks if f"{c.path_in_schema}.".startswith(paths)
    )


def _parquet_cells(table: Any, name: str) -> list[object]:
    try:
        return list(table[name].to_pylist())
    except (OverflowError, ValueError) as error:
        raise InputError(
            f'column "{name}" holds a value that cannot be read ({error}). '
            "Give each row one string or number there."
        ) from error


def _read_workbook(path: Path, columns: Columns) -> CellGrid:
    grids: dict[str, CellGrid] = {}
    tops: list[Cells] = []
    for title, rows in _read_sheets(path).items():
        top = [cells for _, cells in rows[:HEADER_SEARCH_ROWS]]
        tops += top
        if (position := columns.find_header(top)) is not None:
            grids[title] = CellGrid(top[position], rows[position + 1 :], f'sheet "{title}", row')
    if len(grids) > 1:
        raise InputError(
            f"several sheets have texts and labels: {', '.join(grids)}. "
            "Save the one you want as a file of its own."
        )
    return next(iter(grids.values()), CellGrid(columns.likeliest_header(tops), [], "row"))


def _read_sheets(path: Path) -> dict[str, list[tuple[int, Cells]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # They concern styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
        ):
            return {sheet.title: _filled_rows(sheet) for sheet in workbook.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl lets zip, XML and key errors through as they come.
        raise InputError(
            f"it is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _filled_rows(sheet: Any) -> list[tuple[int, Cells]]:
    sheet.reset_dimensions()  # Some writers understate them, which would cut rows off.
    rows = ([_workbook_cell(cell) for cell in cells] for cells in sheet.iter_rows())
    return [(number, cells) for number, cells in enumerate(rows, 1) if not is_blank(cells)]


def _workbook_cell(cell: Any) -> object:
    if cell.data_type == "e":  # A failed formula, such as #REF!, has no value.
        return None
    # Excel stores a carriage return as this escape, and openpyxl leaves it in.
    return cell.value.replace("_x000D_", "\r") if isinstance(cell.value, str) else cell.value
