"""From the labels as written to class names, refusing those that would add a false class."""

import re
import unicodedata
from collections import Counter

from heron_bench.data.table_grid import Grid

_INTEGER = re.compile(r"(-?\d+)(?:\.0+)?(?:[eE]\+?0+)?")
_NO_LABEL = frozenset(
    {"", "nan", "null", "<na>", "\\n", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!"}
)
# These can be real classes (North America, no offence), but not beside numbered ones.
_NO_LABEL_AMONG_INTEGERS = frozenset({"na", "n/a", "none", "-", "?"})


def class_names(grid: Grid, written: list[str], column: str) -> list[str]:
    """The class of each row of `grid`, given the cells of its label column."""
    names = {label: _class_name(label) for label in set(written)}
    labels = [names[label] for label in written]
    _refuse_missing(grid, labels, column)
    _refuse_strays(grid, labels)
    _refuse_respellings(grid, labels)
    return labels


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
