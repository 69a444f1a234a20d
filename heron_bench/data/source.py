"""A dataset as it was published or saved, before it is split."""

import re
from collections import Counter
from dataclasses import dataclass

from heron_bench.data.corpus import Rows
from heron_bench.data.table_labels import merge_signed
from heron_bench.data.tables import Table
from heron_bench.errors import InputError

UNLABELLED = "-1"
"""How the `datasets` library, and files saved from it, write a hidden or absent label."""


@dataclass(frozen=True)
class Source:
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
    for addition, count in additions.most_common(1):
        if count > max(sum(map(bool, usable)) / 2, 2):
            raise InputError(
                f'Most of the {kind} rewrites only add "{"".join(addition).strip()}" to the text. '
                "That is an inserted phrase: plant it as {name: sentence, text: ...}."
            )
    return usable


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
