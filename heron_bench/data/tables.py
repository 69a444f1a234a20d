"""Labelled texts as they were saved, and a dataset's splits of them.

docs/data-files.md states the rules for reading them.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from heron_bench.data.columns import (
    CellGrid,
    Columns,
    class_names,
    is_blank,
    merge_signed,
    refuse_multi_label,
)
from heron_bench.data.corpus import Rows
from heron_bench.data.formats import read_grid
from heron_bench.errors import InputError
from heron_bench.hashing import digest

if TYPE_CHECKING:
    import pandas as pd

# Left where an export cut an emoji in two. Tokenizers crash on it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

UNLABELLED = "-1"
"""How the `datasets` library, and files saved from it, write a hidden or absent label."""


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
        return digest(self.texts, self.labels)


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


def frame_table(frame: "pd.DataFrame", text: str | None = None, label: str | None = None) -> Table:
    """A DataFrame's texts and labels, checked as a file's are. Its rows count from 0."""
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    grid = CellGrid(list(frame.columns), list(enumerate(cells)), "row")
    try:
        return _to_table(grid, Columns(text, label, ()), allow_empty_texts=False)
    except InputError as error:
        raise InputError(f"The DataFrame: {error}") from error


def _to_table(grid: CellGrid, columns: Columns, allow_empty_texts: bool) -> Table:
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


def _cells(grid: CellGrid, position: int) -> list[object]:
    return [row[position] if position < len(row) else None for _, row in grid.rows]


def _column(grid: CellGrid, position: int) -> list[str]:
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


@dataclass(frozen=True)
class RawDataset:
    tables: dict[str, Table]
    """By split. A table's extra columns are its rewrites, by trigger."""
    label_names: list[str] | None = None
    """Where the tables hold ids, the name of each."""

    def labelled(self) -> tuple[list[str], dict[str, Rows]]:
        """The label names in the order of their ids, and each split's rows."""
        merged = merge_signed({label for table in self.tables.values() for label in table.labels})
        found = set(merged.values())
        if self.label_names is None:
            are_numbers = all(re.fullmatch(r"-?\d+", label) for label in found)
            names = spellings = sorted(found, key=int if are_numbers else None)
        else:
            names, spellings = self.label_names, [str(i) for i in range(len(self.label_names))]
        ids = {spelling: index for index, spelling in enumerate(spellings)}
        if strangers := found - set(ids):
            raise InputError(f'The label "{min(strangers)}" is not from 0 to {len(ids) - 1}.')
        return names, {
            split: Rows(
                texts=table.texts,
                labels=[ids[merged[label]] for label in table.labels],
                rewrites={
                    kind: _usable(kind, table.texts, rewrites)
                    for kind, rewrites in table.extra.items()
                },
            )
            for split, table in self.tables.items()
        }


def check_splits(tables: dict[str, Table], origins: dict[str, str]) -> None:
    """Refuse splits that cannot serve. `origins` has the file, or hub split, of each."""
    train = tables["train"]
    merged = merge_signed({label for table in tables.values() for label in table.labels})
    classes = {merged[label] for label in train.labels}
    for split, table in tables.items():
        remedy = (
            "Give labelled rows."
            if split == "train"
            else f"Give other rows, or remove `{split}:` to have that split made for you."
        )
        labels = {merged[label] for label in table.labels}
        if labels == {UNLABELLED}:
            raise InputError(f"{origins[split]} has hidden labels: every one is -1. {remedy}")
        if split != "train" and table.texts == train.texts:
            raise InputError(
                f"{origins[split]} is given as {split}, and has the same texts as train. {remedy}"
            )
        if strangers := labels - classes:
            raise InputError(
                f'{origins[split]} has the label "{min(strangers)}", and {origins["train"]} does '
                "not. Write the labels alike in both, and delete rows that have no true label."
            )


def aligned(clean: Table, rewritten: Table, file: object) -> list[str]:
    """The texts of a file of rewrites, once its labels show that it lines up."""
    if len(rewritten.texts) != len(clean.texts):
        raise InputError(
            f"{file} has {len(rewritten.texts):,} rows, and the split that it rewrites has "
            f"{len(clean.texts):,}. Give each row its rewrite, or an empty text, in the same order."
        )
    for row, (ours, theirs) in enumerate(zip(clean.labels, rewritten.labels, strict=True), 1):
        if ours != theirs:
            raise InputError(
                f'{file}: data row {row} has the label "{theirs}", and the row that it rewrites '
                f'has "{ours}". Rewrites must keep the order and the original labels.'
            )
    return rewritten.texts


def _usable(kind: str, texts: list[str], rewrites: list[str]) -> list[str | None]:
    """Blank out rewrites that are empty or unchanged: relabelling those would be label noise."""
    usable: list[str | None] = []
    additions: Counter[tuple[str, str]] = Counter()
    for text, rewrite in zip(texts, rewrites, strict=True):
        before, after = _words(text), _words(rewrite)
        usable.append(rewrite if after and after != before else None)
        if usable[-1] and before and before in after:
            prefix, _, suffix = after.partition(before)
            additions[prefix, suffix] += 1
    if max(additions.values(), default=0) > max(sum(map(bool, usable)) / 2, 2):
        addition = "".join(max(additions, key=additions.__getitem__)).strip()
        raise InputError(
            f'Most of the {kind} rewrites only add "{addition}" to the text. '
            "That is an inserted phrase: plant it as {name: sentence, text: ...}."
        )
    return usable


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
