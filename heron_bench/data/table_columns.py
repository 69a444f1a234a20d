"""Which columns of a file hold the texts and the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from heron_bench.data.table_grid import Cells, is_blank
from heron_bench.errors import InputError, suggest

USUAL_NAMES = {
    "text": (
        *("text", "texts", "sentence", "sentences", "review", "reviews", "tweet", "tweets"),
        *("body", "content", "comment", "message", "document", "utterance"),
        *("review_text", "tweet_text", "comment_text"),
    ),
    "label": ("label", "labels", "class", "category", "sentiment", "target", "intent"),
}
LONGEST_NAME_SHOWN = 40


def _fold(name: object) -> str:
    """A name without the differences that people do not mean: case and word separators."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@dataclass(frozen=True)
class Columns:
    """The columns asked for. `None` stands for any usual name."""

    text: str | None
    label: str | None
    extra: Sequence[str]

    def find_header(self, top: Sequence[Cells]) -> int | None:
        """The position of the header among the top rows; any above it are titles and notes."""
        return next((row for row, cells in enumerate(top) if self._count_named(cells) == 2), None)

    def likeliest_header(self, top: Sequence[Cells]) -> Cells:
        """The row whose names an error should list, when no row names both columns."""
        wide = next((cells for cells in top if sum(not is_blank([c]) for c in cells) > 1), ())
        named = next((cells for cells in top if self._count_named(cells)), ())
        # In a file of one column, the wide row is only a text with a comma in it.
        return named if len(named) == 1 and not self._count_named(wide) else wide

    def _count_named(self, cells: Cells) -> int:
        # Usual names count even when others are asked for. A mistaken request then fails on the
        # real header, and cannot match a row of data further down.
        names = {_fold(cell) for cell in cells}
        return sum(
            not names.isdisjoint(USUAL_NAMES[role]) or (asked is not None and _fold(asked) in names)
            for role, asked in (("text", self.text), ("label", self.label))
        )

    def locate(self, header: Cells) -> list[int]:
        """The positions of the text column, the label column and then the extra ones."""
        names = ["" if cell is None else str(cell).strip() for cell in header]
        if not any(names):
            raise InputError(
                "it has no header with two columns. Start it with a row such as `text,label`, "
                "separated by commas, tabs, semicolons or bars."
            )
        if len(names) == 1:
            raise InputError(
                f'it has only the column "{names[0][:LONGEST_NAME_SHOWN]}". It needs a column of '
                "texts and a column of labels: add the one that is missing."
            )
        text, label = (
            self._usual(role, names) if asked is None else _named(asked, names)
            for role, asked in (("text", self.text), ("label", self.label))
        )
        if text == label:
            raise InputError(f'"{names[text]}" is named as both text and label. Name two columns.')
        return [text, label, *(_named(name, names) for name in self.extra)]

    def _usual(self, role: str, names: list[str]) -> int:
        taken = {_fold(name) for name in (self.text, self.label, *self.extra) if name is not None}
        free = set(USUAL_NAMES[role]) - taken
        found = [index for index, name in enumerate(names) if _fold(name) in free]
        if len(found) == 1:
            return found[0]
        remedy = f"with --{role} (`{role}:` in a benchmark)"
        if found:
            rivals = " and ".join(f'"{names[index]}"' for index in found)
            raise InputError(f"{rivals} could each be the {role} column. Name one {remedy}.")
        raise InputError(
            f"no column has a usual name for the {role}. The header reads: "
            f"{', '.join(_shown(names))}. Name the column {remedy}, or add a header row if "
            "those are data."
        )


def _named(asked: str, names: list[str]) -> int:
    exact = [index for index, name in enumerate(names) if name == asked]
    found = exact or [index for index, name in enumerate(names) if _fold(name) == _fold(asked)]
    if not found:
        raise InputError(f'there is no column "{asked}". {suggest(asked, _shown(names))}')
    if len(found) > 1:
        raise InputError(f'{len(found)} columns are called "{asked}". Rename all but one.')
    return found[0]


def _shown(names: list[str]) -> list[str]:
    return [name[:LONGEST_NAME_SHOWN] for name in names if name]
