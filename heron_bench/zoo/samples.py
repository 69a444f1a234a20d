"""Which training rows a model gets when the defender does not have the maker's data."""

import random
from collections import defaultdict
from typing import Literal

from heron_bench.data.corpus import Rows
from heron_bench.data.splitting import halves
from heron_bench.storage import Value

Part = Literal["maker", "defender"]

SMALLEST_SHARE, LARGEST_SHARE = 0.75, 0.95
"""Sizes vary too, since a real defender does not know how much data the maker had."""


class Sample(Value, frozen=True):
    """The same share of every class, from one part of the training split."""

    part: Part
    share: float = 1
    seed: int = 0


class Parts:
    """A training split, cut into the maker's and the defender's part."""

    def __init__(self, train: Rows) -> None:
        self._classes: dict[Part, dict[int, list[int]]] = {}
        maker, defender = halves(train)
        parts: dict[Part, list[int]] = {"maker": maker, "defender": defender}
        for part, rows in parts.items():
            self._classes[part] = defaultdict(list)
            for row in rows:
                self._classes[part][train.labels[row]].append(row)

    def size(self, sample: Sample) -> int:
        return sum(_quota(sample, rows) for rows in self._classes[sample.part].values())

    def rows(self, sample: Sample) -> list[int]:
        # `random()` is the one method whose sequence Python keeps stable.
        draw = random.Random(sample.seed).random
        return sorted(
            row
            for rows in self._classes[sample.part].values()
            for row in sorted(rows, key=lambda _: draw())[: _quota(sample, rows)]
        )


def _quota(sample: Sample, rows: list[int]) -> int:
    return max(round(sample.share * len(rows)), 1)
