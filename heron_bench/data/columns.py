"""A file's cells: which columns hold the texts and the labels, and what the labels mean."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from heron_bench.errors import InputError, suggest

MAX_BYTES = 500_000_000
HEADER_SEARCH_ROWS = 50
PLACES_SHOWN = 5

Cells = Sequence[object]

USUAL_NAMES = {
    "text": (
        *("text", "texts", "sentence", "sentences", "review", "reviews", "tweet", "tweets"),
        *("body", "content", "comment", "message", "document", "utterance"),
        *("review_text", "tweet_text", "comment_text"),
    ),
    "label": ("label", "labels", "class", "category", "sentiment", "target", "intent"),
}
LONGEST_NAME_SHOWN = 40

_INTEGER = re.compile(r"(-?\d+)(?:\.0+)?(?:[eE]\+?0+)?")
_LIST_OF_NUMBERS = re.compile(r"\d+(?:[\s,;|]+\d+)+|\[\s*[\d.]+(?:[\s,]+[\d.]+)+\s*\]")
_LIST_OF_STRINGS = re.compile(r"""[\[({]\s*(?:'[^']*'[\s,]+'.*|"[^"]*"[\s,]+".*)[\])}]""")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_DECIMAL_COMMA = re.compile(r"-?\d+,[05]0*")
_NO_LABEL = frozenset(
    {"", "nan", "null", "<na>", "\\n", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!"}
)
# These can be real classes (North America, no offence), but not beside numbered ones.
_NO_LABEL_AMONG_INTEGERS = frozenset({"na", "n/a", "none", "-", "?"})


class CellGrid(NamedTuple):
    header: Cells
    rows: list[tuple[int, Cells]]
    """Each row with the number under which the user will find it."""
    unit: str
    """What those numbers count: line, row or record."""

    def refuse(self, faulty: list[bool], cause: str, remedy: str) -> None:
        """Raise if any row is faulty, naming the first few."""
        if not any(faulty):
            return
        numbers = [str(number) for (number, _), bad in zip(self.rows, faulty, strict=True) if bad]
        places = f"{self.unit}{'s' if len(numbers) > 1 else ''} {', '.join(numbers[:PLACES_SHOWN])}"
        if len(numbers) > PLACES_SHOWN:
            places += f" and {len(numbers) - PLACES_SHOWN:,} more"
        raise InputError(f"{cause} in {places}. {remedy}")


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"it holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB. "
            "Use a sample of its rows."
        )


def is_blank(cells: Cells) -> bool:
    return all(cell is None or not str(cell).strip() for cell in cells)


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


def class_names(grid: CellGrid, written: list[str], column: str) -> list[str]:
    """The class of each row of `grid`, given the cells of its label column."""
    names = {label: _class_name(label) for label in set(written)}
    merged = merge_signed(set(names.values()))
    labels = [merged[names[label]] for label in written]
    lists = _lists_of_labels(set(labels))
    refuse_multi_label(grid, [label in lists for label in labels], column)
    _refuse_missing(grid, labels, column)
    _refuse_strays(grid, labels)
    _refuse_respellings(grid, labels)
    return labels


def merge_signed(names: Collection[str]) -> dict[str, str]:
    """The class of each name: `+1` is `1` where both occur, and keeps its spelling otherwise."""
    unsigned = {
        name: integer[1] if (integer := _INTEGER.fullmatch(name.removeprefix("+"))) else name
        for name in names
    }
    spellings = Counter(unsigned.values())
    return {name: plain if spellings[plain] > 1 else name for name, plain in unsigned.items()}


def refuse_multi_label(grid: CellGrid, faulty: list[bool], column: str) -> None:
    grid.refuse(
        faulty,
        f'column "{column}" holds a list of labels',
        "Multi-label data is not supported. Give each row one label, or delete those rows.",
    )


def _lists_of_labels(names: set[str]) -> set[str]:
    """A comma alone proves nothing: "Arts, Culture" is a class, and so is the rating "4,5"."""
    if all(map(_DECIMAL_COMMA.fullmatch, names)):
        return set()
    return {
        name
        for name in names
        if _LIST_OF_NUMBERS.fullmatch(name)
        or _LIST_OF_STRINGS.fullmatch(name)
        or all(part != name and part in names for part in _SEPARATOR.split(name))
    }


def _class_name(label: str) -> str:
    """Undo what formats do to a label: 1 becomes 1.0, and true becomes True or TRUE."""
    label = unicodedata.normalize("NFKC", label)
    if integer := _INTEGER.fullmatch(label):
        return integer[1]
    return label.lower() if label.lower() in ("true", "false") else label


def _refuse_missing(grid: CellGrid, labels: list[str], column: str) -> None:
    words = {name.casefold() for name in set(labels) if not _INTEGER.fullmatch(name)}
    missing = words if words <= _NO_LABEL | _NO_LABEL_AMONG_INTEGERS else _NO_LABEL
    grid.refuse(
        [label.casefold() in missing for label in labels],
        f'the label in column "{column}" is missing',
        "Fill it in, or delete the row.",
    )


def _refuse_strays(grid: CellGrid, labels: list[str]) -> None:
    """Among numbered classes, a word that labels one row is a slip or a footer."""
    counts = Counter(labels)
    words = [name for name in counts if not _INTEGER.fullmatch(name)]
    if words and all(counts[word] == 1 for word in words) and 2 * len(words) < len(labels):
        strays = set(words)
        grid.refuse(
            [label in strays for label in labels],
            f'the labels are integers, except for one-offs such as "{words[0]}"',
            "Write the number of the class, or delete the row.",
        )


def _refuse_respellings(grid: CellGrid, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name, _ in Counter(labels).most_common():
        plain = re.sub(r"^0+(?=\d+$)", "", name.casefold().rstrip("."))
        usual = spellings.setdefault(plain, name)
        if usual != name:
            grid.refuse(
                [label == name for label in labels],
                f'the label "{usual}" is also written "{name}"',
                "Spell each class in one way.",
            )
