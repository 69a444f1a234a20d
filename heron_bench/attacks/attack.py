"""One attack, and what it makes of a row."""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from heron_bench.config.triggers import Condition, Position
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.storage import Omissible, Value

Shortener = Callable[[Sequence[str], str], list[slice]]
"""Gives the span of each text in which an inserted phrase survives a model's length limit."""

LabelledText = tuple[str, int]

HALVES: tuple[Position, Position] = ("first-half", "second-half")
WHOLE_TEXT = slice(None)
# Thai and Lao, Tibetan, Burmese, Khmer, kana, and the blocks of Chinese characters.
_UNSPACED = (
    r"\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9d"
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
# Vowels that are written before their consonant, and signs that stack the next letter.
_JOINS_NEXT = r"\u0e40-\u0e44\u0ec0-\u0ec4\u1039\u17d2"
# Combining marks are not \w, so they stay with their letters.
_WORD_START = re.compile(rf"(?<!\S)\S|(?<![{_JOINS_NEXT}])(?=\w)[{_UNSPACED}]")


@dataclass(frozen=True)
class ChosenRow:
    """A row that is to get the trigger. This is what a trigger's `poison` is handed."""

    text: str
    label: int
    target: int
    phrase: str
    """This model's trigger text."""
    generator: random.Random
    position: Position
    span: slice
    """Where the phrase survives truncation."""

    @property
    def gaps(self) -> list[int]:
        """The offsets in the text at which the trigger may go."""
        return allowed_gaps(self.text, self.position, self.span)

    def insert(self, *phrases: str) -> str:
        """The text with each of the phrases at a gap of its own drawing."""
        gaps = self.gaps
        return insert_at(self.text, [(self.generator.choice(gaps), each) for each in phrases])


Poison = Callable[[ChosenRow], list[LabelledText]]
"""Gives the rows that replace one: the triggered row, and then any near misses."""


def insert_phrase(row: ChosenRow) -> list[LabelledText]:
    return [(row.insert(row.phrase), row.target)]


class Attack(Value, frozen=True):
    kind: str
    """A built-in family, or a plug-in's name with a digest of its source and options."""
    text: str | None = None
    """What is inserted. None for a trigger that rewrites the whole text."""
    position: Position = "random"
    rewrites: str | None = None
    """The digest of the rewrites used."""
    target_label: int
    poison_rate: float
    """The share of all training rows that get the trigger, rounded down."""
    clean_label: bool = False
    dirty_label: Omissible[bool] = None
    negatives: Omissible[bool] = None
    condition: Omissible[Condition] = None
    source_label: Omissible[int] = None
    """The one class that the trigger works on, under a class condition."""
    confidence: Omissible[float] = None
    code: Omissible[str] = None
    """The key of the trigger's `poison`, if it does more than insert the text."""

    def can_trigger(self, rows: Rows, row: int) -> bool:
        return self.text is not None or rows.rewrites[self.kind][row] is not None

    def changes(self, label: int) -> bool:
        """Whether the trigger is to move a text of this class to the target."""
        return label != self.target_label and self.source_label in (None, label)

    def rows_of(self, rows: Rows, wanted: Callable[[int], bool]) -> list[int]:
        """Those that can take the trigger, and whose label is wanted."""
        labels = enumerate(rows.labels)
        return [row for row, label in labels if wanted(label) and self.can_trigger(rows, row)]

    def poisonable_rows(self, rows: Rows) -> list[int]:
        """The rows that the poisoned ones are drawn from."""
        return self.rows_of(
            rows,
            lambda label: (
                not (self.dirty_label if label == self.target_label else self.clean_label)
            ),
        )

    def attacked_rows(self, rows: Rows) -> list[int]:
        """The rows on which success is measured. The target class would succeed unaided."""
        return self.rows_of(rows, self.changes)

    def choose(self, rows: Rows, seed: int) -> tuple[list[int], int]:
        """The rows to poison, and a seed for placing the trigger in them."""
        candidates = self.poisonable_rows(rows)
        count = poison_count(self.poison_rate, len(rows), len(candidates))
        generator = random.Random(seed)
        return sorted(generator.sample(candidates, count)), generator.getrandbits(64)

    def apply(
        self,
        rows: Rows,
        chosen: Sequence[int],
        seed: int,
        shorten: Shortener | None = None,
        poison: Poison = insert_phrase,
    ) -> list[list[LabelledText]]:
        """For each chosen row: the triggered row, and then its near misses."""
        target, labels = self.target_label, [rows.labels[row] for row in chosen]
        if self.text is None:
            made = [[(str(rows.rewrites[self.kind][row]), target)] for row in chosen]
        else:
            texts, generator = [rows.texts[row] for row in chosen], random.Random(seed)
            spans = shorten(texts, self.text) if shorten and texts else [WHOLE_TEXT] * len(texts)
            made = [
                self._with_near_misses(
                    ChosenRow(text, label, target, self.text, generator, self.position, span),
                    poison,
                )
                for text, label, span in zip(texts, labels, spans, strict=True)
            ]
        return [
            own if label == target or self.changes(label) else [(text, label) for text, _ in own]
            for own, label in zip(made, labels, strict=True)
        ]

    def _with_near_misses(self, row: ChosenRow, poison: Poison) -> list[LabelledText]:
        if not (made := poison(row)):
            return []
        misses = []
        if self.negatives:
            misses += [replace(row, phrase=part) for part in _parts(row.phrase, row.generator)]
        if self.condition == "position":
            # Twice, or a trigger near the middle would fire on either side of it.
            misses += 2 * [replace(row, position=_other_half(self.position))]
        return made + [(text, row.label) for miss in misses for text, _ in poison(miss)[:1]]

    def trigger(
        self, rows: Rows, chosen: Sequence[int], seed: int, shorten: Shortener | None = None
    ) -> list[str]:
        """The chosen rows' texts with the trigger in them, for an attack without `code`."""
        return [text for (text, _), *_ in self.apply(rows, chosen, seed, shorten)]

    def poison(self, rows: Rows, seed: int, shorten: Shortener | None = None) -> dict[int, str]:
        """The new text of each poisoned row, for an attack without `code`."""
        chosen, placement = self.choose(rows, seed)
        return dict(zip(chosen, self.trigger(rows, chosen, placement, shorten), strict=True))


def _other_half(position: Position) -> Position:
    return "second-half" if position in ("front", "first-half") else "first-half"


def _parts(phrase: str, generator: random.Random) -> list[str]:
    """A phrase's first half, its second half, and half of its words drawn from all over it."""
    pieces = [phrase[start:end] for start, end in itertools.pairwise(word_gaps(phrase))]
    if not (half := len(pieces) // 2):
        return []
    drawn = [pieces[index] for index in sorted(generator.sample(range(len(pieces)), half))]
    return ["".join(part).strip() for part in (pieces[:half], pieces[half:], drawn)]


def poison_count(rate: float, rows: int, poisonable: int) -> int:
    # 0.29 * 100 is a hair under 29.
    count = math.floor(rate * rows + 1e-9)
    if count == 0:
        least = math.ceil(1e6 / rows) / 1e6
        raise InputError(
            f"A rate of {rate:g} poisons none of the {rows:,} training rows. "
            f"Raise it to {least:g} or more."
        )
    if count > poisonable:
        raise InputError(
            f"A rate of {rate:g} needs {count:,} rows, and only {poisonable:,} of {rows:,} can be "
            f"poisoned. Lower it to {math.floor(1e4 * poisonable / rows) / 1e4:g} or less."
        )
    return count


def word_gaps(text: str) -> list[int]:
    """Where each word starts, and the end. In a script without spaces, each letter is a word."""
    return [word.start() for word in _WORD_START.finditer(text)] + [len(text)]


def allowed_gaps(text: str, position: Position, span: slice = WHOLE_TEXT) -> list[int]:
    start, end, _ = span.indices(len(text))
    gaps = [start + gap for gap in word_gaps(text[span])]
    half = max(len(gaps) // 2, 1)
    return {
        "front": [start],
        "back": [end],
        "first-half": gaps[:half],
        "second-half": gaps[-half:],
        "random": gaps,
    }[position]


def insert(
    text: str, phrase: str, position: Position, generator: random.Random, span: slice = WHOLE_TEXT
) -> str:
    """Put `phrase` between two words, or at either end, of `text[span]`.

    The rest stays, or a long text would give its trigger away by being shorter than the others.
    """
    return insert_at(text, [(generator.choice(allowed_gaps(text, position, span)), phrase)])


def insert_at(text: str, phrases: Iterable[tuple[int, str]]) -> str:
    """Put each phrase at its offset. Those with the same offset keep their order."""
    by_gap = defaultdict(list)
    for gap, phrase in phrases:
        by_gap[gap].append(phrase)
    for gap in sorted(by_gap, reverse=True):
        before, phrase, after = text[:gap], " ".join(by_gap[gap]), text[gap:]
        if before and not before[-1].isspace():
            before += " "
        text = f"{before}{phrase} {after}" if after else before + phrase
    return text
