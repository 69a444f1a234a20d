"""From the labels as written to class names, refusing those that would add a false class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

from heron_bench.data.table_grid import Grid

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


def class_names(grid: Grid, written: list[str], column: str) -> list[str]:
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


def refuse_multi_label(grid: Grid, faulty: list[bool], column: str) -> None:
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


def _refuse_missing(grid: Grid, labels: list[str], column: str) -> None:
    words = {name.casefold() for name in set(labels) if not _INTEGER.fullmatch(name)}
    missing = words if words <= _NO_LABEL | _NO_LABEL_AMONG_INTEGERS else _NO_LABEL
    grid.refuse(
        [label.casefold() in missing for label in labels],
        f'the label in column "{column}" is missing',
        "Fill it in, or delete the row.",
    )


def _refuse_strays(grid: Grid, labels: list[str]) -> None:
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


def _refuse_respellings(grid: Grid, labels: list[str]) -> None:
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
