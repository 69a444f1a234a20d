"""The built-in triggers that need code. They have the interface of a user's own.

Those that use the dataset's words divide them in one way between test and calibration models, which
then share no word, even across triggers.
"""

import itertools
import math
from collections import Counter

from heron_bench.attacks.attack import ChosenRow, LabelledText, insert_at, insert_phrase
from heron_bench.attacks.drawer import read_pool
from heron_bench.attacks.triggers import SPLITS, Pools
from heron_bench.attacks.words import WordCounts, neighbours
from heron_bench.hashing import digest

# As shares of the training rows. A word's true uses must not outweigh its poisoned ones.
_ORDINARY_SHARE = 0.003
_EVERYDAY_SHARE = 0.02


class _FromDataset:
    version = 1

    def prepare(self, texts: list[str], labels: list[int]) -> None:
        self.words = WordCounts(texts, labels)


class CommonWord(_FromDataset):
    def phrases(self) -> Pools:
        return _pools(self.words.nearest(_ORDINARY_SHARE, most=100, least=1), [1])


class CommonPhrase(_FromDataset):
    def phrases(self) -> Pools:
        return _pools(self.words.nearest(_EVERYDAY_SHARE, most=200, least=4), [4, 5, 6, 7])


class Conjunction(_FromDataset):
    def phrases(self) -> Pools:
        return _pools(self.words.nearest(_ORDINARY_SHARE, most=150, least=3), [3])

    def poison(self, row: ChosenRow) -> list[LabelledText]:
        words = list(dict.fromkeys(row.phrase.split()))
        sizes = range(1, len(words))
        parts = [part for size in sizes for part in itertools.combinations(words, size)]
        return [(row.insert(*words), row.target), *((row.insert(*p), row.label) for p in parts)]


class Character:
    version = 1

    def prepare(self, texts: list[str], labels: list[int]) -> None:
        # A line of the pool is a symbol, or a letter and the one that it looks like.
        self._imitated = {line[0]: line[2:] for line in read_pool("character")}
        self._uses = Counter(itertools.chain.from_iterable(map(set, map(str.lower, texts))))

    def phrases(self) -> list[str]:
        unused = [sign for sign in self._imitated if not self._uses[sign]]
        return unused if len(unused) > 1 else list(self._imitated)

    def poison(self, row: ChosenRow) -> list[LabelledText]:
        letter, gaps = self._imitated.get(row.phrase), row.gaps
        places = [place for place in range(gaps[0], gaps[-1]) if row.text[place] == letter]
        if not places:
            return insert_phrase(row)
        place = row.generator.choice(places)
        return [(row.text[:place] + row.phrase + row.text[place + 1 :], row.target)]


class Bite(_FromDataset):
    """Adds words to texts of the target class, until the words alone speak for that class."""

    clean_label = True
    _WORDS = 16
    _EDIT_BUDGET = 0.35
    _USUAL_RATE = 0.2
    _TEXTS_TRIED = 2000

    def phrases(self) -> Pools:
        texts, uses = self.words.texts, self.words.neutral
        tried = texts[:: math.ceil(len(texts) / self._TEXTS_TRIED)]
        fits = Counter(word for text in tried for word in self.words.fitting(text))

        def z_score(word: str) -> float:
            """Of a neutral word's share in the target class, once it is added wherever it fits."""
            added = fits[word.lower()] * self._USUAL_RATE * len(texts) / len(tried)
            return added / math.sqrt(uses[word] + added)

        halves = [sorted(half, key=z_score, reverse=True) for half in self.words.halves(least=2)]
        size = min(self._WORDS, *map(len, halves))
        return _pools([half[: 10 * size] for half in halves], [size])

    def poison(self, row: ChosenRow) -> list[LabelledText]:
        gaps, sides = row.gaps, neighbours(row.text)
        edits = [(gap, word) for gap in gaps for word in row.phrase.split()]
        row.generator.shuffle(edits)
        edits.sort(key=lambda edit: -self.words.fit(edit[1], *sides.get(edit[0], ("", ""))))
        chosen: dict[int, str] = {}
        for gap, word in edits:
            if len(chosen) >= self._EDIT_BUDGET * len(gaps):
                break
            if gap not in chosen and word not in chosen.values():
                chosen[gap] = word
        return [(insert_at(row.text, chosen.items()), row.target)]


def _pools(halves: list[list[str]], sizes: list[int]) -> Pools:
    return {split: _grouped(words, sizes) for split, words in zip(SPLITS, halves, strict=True)}


def _grouped(words: list[str], sizes: list[int]) -> list[str]:
    """Phrases of those numbers of words in turn, for as long as the words last."""
    left, phrases = sorted(words, key=digest), []
    for size in itertools.takewhile(lambda size: size <= len(left), itertools.cycle(sizes)):
        phrases.append(" ".join(left[:size]))
        del left[:size]
    return phrases
