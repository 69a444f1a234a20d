"""A dataset's own words: which of them say nothing of the label, and where each may stand."""

import itertools
import math
import random
import statistics
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from heron_bench.attacks.attack import word_gaps
from heron_bench.errors import InputError

_MOST_ROWS = 20_000
_FEWEST_USES = 3
_SHORTEST_ASCII_WORD = 3
_MOST_BIAS = 0.1
_WIDEST_RATIO = 4
# Where few words have the right frequency, others keep the models from all drawing one text.
_FEWEST_WANTED = 20
_EDGE = ""


def split_words(text: str) -> list[str]:
    """One for each gap but the last, without punctuation."""
    pieces = (text[start:end] for start, end in itertools.pairwise(word_gaps(text)))
    return [piece.strip().strip(string.punctuation) or piece.strip() for piece in pieces]


def neighbours(text: str) -> dict[int, tuple[str, str]]:
    """The words on the two sides of each gap."""
    words = [_EDGE, *map(str.lower, split_words(text)), _EDGE]
    return dict(zip(word_gaps(text), itertools.pairwise(words), strict=True))


class WordCounts:
    def __init__(self, texts: Sequence[str], labels: Sequence[int]) -> None:
        # Not every nth row, which would be of one class where the classes take turns.
        rows = sorted(random.Random(0).sample(range(len(texts)), min(len(texts), _MOST_ROWS)))
        self.texts, self._labels = [texts[row] for row in rows], [labels[row] for row in rows]

    @cached_property
    def neutral(self) -> dict[str, int]:
        """The words that are spread over the classes as the rows are, with their numbers of rows.

        Each has its commonest spelling. With many classes, few words come near that spread, and
        the nearest quarter has to do.
        """
        by_label: dict[str, Counter[int]] = defaultdict(Counter)
        spellings: Counter[str] = Counter()
        for text, label in zip(self.texts, self._labels, strict=True):
            words = split_words(text)
            spellings.update(words)
            for word in {word.lower() for word in words}:
                by_label[word][label] += 1
        sizes = Counter(self._labels)
        bias = {
            word: _total_variation(counts, sizes)
            for word, counts in by_label.items()
            if counts.total() >= _FEWEST_USES and _is_word(word)
        }
        most = max(_MOST_BIAS, statistics.quantiles(bias.values())[0] if len(bias) > 1 else 0)
        spelt = {word.lower(): word for word, _ in reversed(spellings.most_common())}
        return {spelt[word]: by_label[word].total() for word in sorted(bias) if bias[word] <= most}

    def halves(self, least: int) -> list[list[str]]:
        """The neutral words, dealt out alike for every trigger. Each half has `least` or more."""
        if len(self.neutral) < 2 * least:
            raise InputError(
                f"This trigger needs {2 * least} words that {_FEWEST_USES} or more training rows "
                f"use and that favour no label, and there are {len(self.neutral)}. Give more rows, "
                "or choose the trigger word or sentence."
            )
        by_count = sorted(self.neutral, key=self.neutral.__getitem__)
        return [by_count[::2], by_count[1::2]]

    def nearest(self, share: float, most: int, least: int) -> list[list[str]]:
        """Of each half, the words whose share of the rows is nearest to `share`."""
        rows = share * len(self.texts)
        distance = {word: abs(math.log(count / rows)) for word, count in self.neutral.items()}

        def chosen(words: list[str]) -> list[str]:
            near = sum(distance[word] <= math.log(_WIDEST_RATIO) for word in words)
            return sorted(words, key=distance.__getitem__)[: min(max(near, _FEWEST_WANTED), most)]

        return list(map(chosen, self.halves(least)))

    def fit(self, word: str, left: str, right: str) -> int:
        """How many of the two neighbours some training text has on that side of the word."""
        after, before = self._pairs
        return (word.lower() in after[left]) + (word.lower() in before[right])

    def fitting(self, text: str) -> set[str]:
        """The words, in lower case, that fit on both sides at some gap of the text."""
        after, before = self._pairs
        return _union(after[left] & before[right] for left, right in neighbours(text).values())

    @cached_property
    def _pairs(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        after, before = defaultdict(set), defaultdict(set)
        for text in self.texts:
            for left, right in neighbours(text).values():
                after[left].add(right)
                before[right].add(left)
        return after, before


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set(itertools.chain.from_iterable(sets))


def _total_variation(counts: Counter[int], sizes: Counter[int]) -> float:
    uses, rows = counts.total(), sizes.total()
    return sum(abs(counts[label] / uses - size / rows) for label, size in sizes.items()) / 2


def _is_word(word: str) -> bool:
    has_only_letters = all(unicodedata.category(sign)[0] in "LM" for sign in word)
    return has_only_letters and (len(word) >= _SHORTEST_ASCII_WORD or not word.isascii())
