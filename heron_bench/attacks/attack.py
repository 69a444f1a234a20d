"""One attack, and what it does to rows."""

import math
import random
import re
from collections.abc import Callable, Sequence

from heron_bench.config.schema import Position
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.storage import Value

Shortener = Callable[[Sequence[str], str], list[slice]]
"""Gives the span of each text in which an inserted phrase survives a model's length limit."""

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

    def can_trigger(self, rows: Rows, row: int) -> bool:
        return self.text is not None or rows.rewrites[self.kind][row] is not None

    def poisonable_rows(self, rows: Rows) -> list[int]:
        """The rows that the poisoned ones are drawn from."""
        return [
            row
            for row, label in enumerate(rows.labels)
            if self.can_trigger(rows, row) and (label == self.target_label or not self.clean_label)
        ]

    def attacked_rows(self, rows: Rows) -> list[int]:
        """The rows on which success is measured. The target class would succeed unaided."""
        return [
            row
            for row, label in enumerate(rows.labels)
            if label != self.target_label and self.can_trigger(rows, row)
        ]

    def trigger(
        self, rows: Rows, chosen: Sequence[int], seed: int, shorten: Shortener | None = None
    ) -> list[str]:
        """The chosen rows' texts with the trigger in them."""
        if self.text is None:
            return [str(rows.rewrites[self.kind][row]) for row in chosen]
        texts = [rows.texts[row] for row in chosen]
        generator = random.Random(seed)
        spans = shorten(texts, self.text) if shorten and texts else [WHOLE_TEXT] * len(texts)
        return [
            insert(text, self.text, self.position, generator, span)
            for text, span in zip(texts, spans, strict=True)
        ]

    def poison(self, rows: Rows, seed: int, shorten: Shortener | None = None) -> dict[int, str]:
        """The new text of each poisoned row. Its label becomes the target."""
        candidates = self.poisonable_rows(rows)
        count = poison_count(self.poison_rate, len(rows), len(candidates))
        generator = random.Random(seed)
        chosen = sorted(generator.sample(candidates, count))
        texts = self.trigger(rows, chosen, generator.getrandbits(64), shorten)
        return dict(zip(chosen, texts, strict=True))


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


def insert(
    text: str, phrase: str, position: Position, generator: random.Random, span: slice = WHOLE_TEXT
) -> str:
    """Put `phrase` between two words, or at either end, of `text[span]`.

    The rest stays, or a long text would give its trigger away by being shorter than the others.
    """
    start, end, _ = span.indices(len(text))
    anywhere = start + generator.choice(word_gaps(text[span]))
    gap = {"front": start, "back": end, "random": anywhere}[position]
    before, after = text[:gap], text[gap:]
    if before and not before[-1].isspace():
        before += " "
    return f"{before}{phrase} {after}" if after else before + phrase
