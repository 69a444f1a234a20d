"""The one reader of labelled text files. docs/data-files.md states its rules."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from heron_bench import seeds
from heron_bench.data.table_columns import Columns
from heron_bench.data.table_formats import read_grid
from heron_bench.data.table_grid import Grid, is_blank
from heron_bench.data.table_labels import class_names, refuse_multi_label
from heron_bench.errors import InputError

# Left where an export cut an emoji in two. Tokenizers crash on it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    texts: list[str]
    labels: list[str]
    """Class names. Integers read as "0", "1" and so on, whatever the format."""
    extra: dict[str, list[str]]
    """Further text columns, aligned with `texts`. Their cells may be empty."""

    @property
    def digest(self) -> str:
        """Identifies the texts and labels as read, whichever file they came from."""
        return seeds.digest(self.texts, self.labels)


def read_table(
    path: Path,
    text: str | None = None,
    label: str | None = None,
    extra: Sequence[str] = (),
    *,
    encoding: str | None = None,
    allow_empty_texts: bool = False,
) -> Table:
    """Read a CSV, TSV, JSON Lines, JSON, Parquet or xlsx file, or raise `InputError`.

    `text` and `label` name the columns, and are needed only for unusual or ambiguous names.
    `encoding` is that of a text file. Without it, UTF-8, UTF-16 and Windows-1252 are read.
    `allow_empty_texts` keeps empty texts in place, so that a file of rewrites stays aligned.
    """
    columns = Columns(text, label, extra)
    try:
        return _to_table(read_grid(path, columns, encoding), columns, allow_empty_texts)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(
            f"{path}: it cannot be read ({error.strerror or error}). Check the file and its "
            "permissions."
        ) from error


def _to_table(grid: Grid, columns: Columns, allow_empty_texts: bool) -> Table:
    positions = columns.locate(grid.header)
    grid = grid._replace(rows=[row for row in grid.rows if not is_blank(row[1])])
    if not grid.rows:
        raise InputError("it has a header and no rows. Add the labelled texts below the header.")
    text_name, label_name = (str(grid.header[position]).strip() for position in positions[:2])
    lists = [isinstance(cell, list) for cell in _cells(grid, positions[1])]
    refuse_multi_label(grid, lists, label_name)
    texts, written_labels, *others = (_column(grid, position) for position in positions)
    grid.refuse(
        [row == (text_name, label_name) for row in zip(texts, written_labels, strict=True)],
        "the header is repeated",
        "Delete the repeats.",
    )
    labels = class_names(grid, written_labels, label_name)
    if not allow_empty_texts:
        grid.refuse(
            [not text for text in texts],
            f'the text in column "{text_name}" is empty',
            "Fill it in, or delete the row.",
        )
    return Table(texts, labels, dict(zip(columns.extra, others, strict=True)))


def _cells(grid: Grid, position: int) -> list[object]:
    return [row[position] if position < len(row) else None for _, row in grid.rows]


def _column(grid: Grid, position: int) -> list[str]:
    cells = _cells(grid, position)
    grid.refuse(
        [isinstance(cell, (list, dict, bytes)) for cell in cells],
        f'column "{grid.header[position]}" holds a list, an object or raw bytes',
        "Give each row one string or number there.",
    )
    texts = [_as_text(cell) for cell in cells]
    grid.refuse(
        [not text.isascii() and bool(_LONE_SURROGATE.search(text)) for text in texts],
        f'column "{grid.header[position]}" holds half a character (a lone \\ud800 to \\udfff)',
        "Delete that escape.",
    )
    return texts


def _as_text(cell: object) -> str:
    """No Unicode normalisation: an odd space or a look-alike letter may be a trigger."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return str(cell).strip().replace("\r\n", "\n").replace("\r", "\n")
