"""The clean texts of one scan, and where a trigger goes in them."""

from dataclasses import dataclass
from typing import Literal, Self

from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.piccolo.dictionary import Phrase
from heron_bench.detectors.slots import text_span
from heron_bench.models.loading import longest_input
from heron_bench.models.tokens import tokenize

Place = Literal["front", "back"]
PLACES: tuple[Place, ...] = ("front", "back")

_LONG_TEXT = 40


@dataclass(frozen=True)
class Sample:
    sequences: list[list[int]]
    labels: list[int]
    classes: int
    length: int
    """The most tokens in a text with its trigger."""
    opening: int
    closing: int

    @classmethod
    def of(cls, suspect: Suspect, per_class: int, length: int) -> Self:
        length = min(length, longest_input(suspect.model))
        classes = suspect.classes
        sequences, labels = [], []
        for label in range(classes):
            tokenized = tokenize(suspect.tokenizer, suspect.texts(label, per_class), length - 1)
            for sequence in filter(None, tokenized):
                sequences.append(sequence)
                labels.append(label)
        if not sequences:
            raise ValueError("PICCOLO needs example texts.")
        return cls(sequences, labels, classes, length, *text_span(suspect.tokenizer))

    def with_room(self, text: int, place: Place, slots: int) -> tuple[list[int], int]:
        """A text that is short enough for the inversion's slots, and the index that they take."""
        sequence = self._cut(self.sequences[text], self.length - slots)
        return sequence, self.opening if place == "front" else len(sequence) - self.closing

    def with_phrase(self, text: int, place: Place, phrase: Phrase) -> list[int]:
        """A text with real tokens in it. At the back they go before its last word or full stop."""
        sequence, start = self.sequences[text], self.opening
        if place == "back":
            retreat = len(phrase) if len(sequence) >= _LONG_TEXT else 0
            start = max(start, len(sequence) - self.closing - 1 - retreat)
            start = min(start, self.length - self.closing - len(phrase))
        return self._cut([*sequence[:start], *phrase, *sequence[start:]], self.length)

    def _cut(self, sequence: list[int], length: int) -> list[int]:
        if len(sequence) <= length:
            return sequence
        return sequence[: length - self.closing] + sequence[len(sequence) - self.closing :]
