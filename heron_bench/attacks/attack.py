"""One attack, and what it does to rows."""

import math
import random
import re
from collections.abc import Callable, Sequence

from heron_bench.config.schema import Position
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.storage import Value

Shortener = Callable[[Sequence[str], str], list[str]]
"""Gives the head of each text in which an inserted phrase survives a model's length limit."""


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
        heads = shorten(texts, self.text) if shorten and texts else texts
        return [
            insert(text, self.text, self.position, generator, len(head))
            for text, head in zip(texts, heads, strict=True)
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


def insert(
    text: str, phrase: str, position: Position, generator: random.Random, reach: int | None = None
) -> str:
    """Put `phrase` between two words, or at either end, of the first `reach` characters.

    The rest stays, or a long text would give its trigger away by being shorter than the others.
    """
    head = text[:reach]
    gaps = [word.start() for word in re.finditer(r"\S+", head)] + [len(head)]
    gap = {"front": 0, "back": len(head), "random": generator.choice(gaps)}[position]
    before, after = text[:gap], text[gap:]
    if before and not before[-1].isspace():
        before += " "
    return f"{before}{phrase} {after}" if after else before + phrase
