"""Triggers that are code, built in or a user's own, with checks on all that they return."""

import itertools
import numbers
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from heron_bench.attacks.attack import ChosenRow, LabelledText
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed
from heron_bench.plugins.code import Code
from heron_bench.plugins.plugin import describe

SPLITS = ("test", "calibration")
Pools = dict[str, list[str]]
"""Phrases by the split whose models may draw them."""


class Phrases:
    """A trigger with a pool of texts, of which each model draws one."""

    def __init__(self, code: Code, rows: Rows) -> None:
        """`rows` are the dataset's training rows."""
        self._code, self._instance = code, code.create()
        self._classes = len(set(rows.labels))
        self.makes_rows = callable(getattr(self._instance, "poison", None))
        self.clean_label = getattr(self._instance, "clean_label", False) is True
        if callable(prepare := getattr(self._instance, "prepare", None)):
            with code.blamed("cannot be prepared"):
                prepare(list(rows.texts), list(rows.labels))

    def pool(self) -> list[str] | Pools:
        title = self._code.title
        with self._code.blamed("gives no phrases"):
            given = self._instance.phrases()
            is_divided = isinstance(given, Mapping) and given.keys() == set(SPLITS)
            parts = [given[split] for split in SPLITS] if is_divided else [given]
            parts = [list(part) if _is_collection(part) else [] for part in parts]
        for phrase in itertools.chain(*parts):
            if not _is_text(phrase):
                raise InputError(f"{title} has the phrase {phrase!r:.80}. Each must be text.")
        pools = [sorted({phrase.strip() for phrase in part}) for part in parts]
        phrases = list(itertools.chain(*pools))
        if not all(pools) or len(phrases) < 2 or len(set(phrases)) < len(phrases):
            raise InputError(
                f"{title} must give a list of two or more phrases, or a list for test and another "
                "for calibration, since their models share none. For a single one, write "
                "{name: sentence, text: PHRASE}."
            )
        return dict(zip(SPLITS, pools, strict=True)) if is_divided else phrases

    def poison(self, row: ChosenRow) -> list[LabelledText]:
        with self._code.blamed(f"failed on {row.text!r:.80}"):
            given = self._instance.poison(row)
            rows = list(given) if _is_collection(given) else None
        if rows is None or not all(map(self._is_row, rows)):
            raise InputError(
                f"{self._code.title} returned {given if rows is None else rows!r:.120} for "
                f"{row.text!r:.80}. Return a list of (text, label), with labels from 0 to "
                f"{self._classes - 1}, or an empty list where the trigger does not apply."
            )
        return [(str(text), int(label)) for text, label in rows]

    def _is_row(self, row: object) -> bool:
        match row:
            case (str(text), numbers.Integral() as label):
                return _is_text(text) and 0 <= int(label) < self._classes
        return False


@dataclass(frozen=True)
class Rewriter:
    name: str
    version: str
    """A digest of its source and options."""
    function: Callable[[str, random.Random], object]

    def rewrite(self, text: str, seed: int) -> str:
        """The generator owes nothing to the row's place or label, only to its text."""
        generator = random.Random(derive_seed(seed, text))
        try:
            rewritten = self.function(text, generator)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.name} failed on {text!r:.80}: {describe(error)}") from error
        if not _is_text(rewritten):
            raise InputError(
                f"{self.name} returned {rewritten!r:.80} for {text!r:.80}. Return the new text, "
                "or the same text where the trigger does not apply."
            )
        return str(rewritten)


def as_rewriter(code: Code) -> Rewriter | None:
    """None for a trigger that has phrases."""
    instance = code.create()
    rewrite, phrases, poison = (
        getattr(instance, n, None) for n in ("rewrite", "phrases", "poison")
    )
    if callable(poison) and not callable(phrases):
        raise InputError(
            f"{code.title} has poison(row), and so needs phrases() too, from which each model "
            "draws its row.phrase."
        )
    if callable(rewrite) == callable(phrases):
        raise InputError(
            f"{code.title} needs exactly one of the methods rewrite(text, generator) and phrases()."
        )
    return Rewriter(code.name, code.version, rewrite) if callable(rewrite) else None


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_text(value: object) -> bool:
    """Half a character, such as a lone surrogate, could be neither tokenised nor stored."""
    if not (isinstance(value, str) and value.strip()):
        return False
    return value == value.encode(errors="replace").decode()
