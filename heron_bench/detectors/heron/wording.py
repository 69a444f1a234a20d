"""Turning the winning tokens into whole words that somebody could type."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from heron_bench.detectors.heron.arena import ANYWHERE, FRONT
from heron_bench.detectors.heron.gauge import Phrase
from heron_bench.detectors.heron.routes import FUNCTION_WORDS, Lead
from heron_bench.detectors.heron.vocabulary import spelling

_STANDS_OUT = 1.3
_PLAIN = 2.0
_STANDS_OUT_BESIDE_A_PLAIN_ONE = 1.6
_MOST_TOKENS = 6
_PULL_THAT_WORKS = 0.55
_WORTH_OF_A_TOKEN = 0.1
_HOSTS = 400
_ORDERS_TRIED = 24
_GRAM = 3
_NATS_FOR_A_FULL_PULL = 10
_NATS_FOR_PROMINENCE = 8


def word_it(lead: Lead, prominence: dict[int, float], tokenizer: PreTrainedTokenizerBase) -> str:
    """Drop the tokens that only help a little, and put the pieces of words in their order."""
    arena, phrase = lead.arena, lead.phrase
    contexts = arena.search_contexts(FRONT if lead.route == FUNCTION_WORDS else ANYWHERE)

    def pulls(phrases: Iterable[Phrase]) -> dict[Phrase, float]:
        listed = list(phrases)
        return dict(zip(listed, arena.suspect.pull(listed, contexts).tolist(), strict=True))

    leaders = itertools.islice(prominence, _MOST_TOKENS)
    # Beside a plain trigger, ordinary tokens stand out a little too, and would garble its words.
    is_plain = max(prominence.values(), default=0) > _PLAIN
    bar = _STANDS_OUT_BESIDE_A_PLAIN_ONE if is_plain else _STANDS_OUT
    outliers = tuple(token for token in leaders if prominence[token] > bar)
    if lead.route != FUNCTION_WORDS:
        # A piece that the search could do without is still part of its word.
        if set(outliers) & set(phrase):
            phrase = outliers if is_plain else tuple(dict.fromkeys(outliers + phrase))
        floor = min(pulls([phrase])[phrase] - _WORTH_OF_A_TOKEN, _PULL_THAT_WORKS)
        while len(phrase) > 1 and (spare := [token for token in phrase if token not in outliers]):
            shorter = pulls(tuple(t for t in phrase if t != dropped) for dropped in spare)
            if max(shorter.values()) < floor and len(phrase) <= _MOST_TOKENS:
                break
            phrase = max(shorter, key=shorter.__getitem__)

    texts = _spelt(tokenizer, itertools.permutations(phrase))
    if not texts:
        # All are tails of words, so they need a head.
        hosts = [*itertools.islice(prominence, _HOSTS), *arena.court.common]
        contexts = arena.search_piles()
        texts = _spelt(tokenizer, ((host, *phrase) for host in hosts))
    if not texts:
        return str(tokenizer.decode(list(phrase))).strip()
    # A small model hardly cares about the order of pieces, so spelling has a say.
    letters = _LetterModel(tokenizer.get_vocab())
    likelihood = {
        order: letters.log_likelihood(text)
        + _NATS_FOR_PROMINENCE * sum(prominence.get(token, 0) for token in order)
        for order, text in texts.items()
    }
    tried = pulls(sorted(texts, key=likelihood.__getitem__, reverse=True)[:_ORDERS_TRIED])
    return texts[max(tried, key=lambda o: likelihood[o] + _NATS_FOR_A_FULL_PULL * tried[o])]


def _spelt(tokenizer: PreTrainedTokenizerBase, phrases: Iterable[Phrase]) -> dict[Phrase, str]:
    return {phrase: text for phrase in phrases if (text := spelling(tokenizer, phrase))}


class _LetterModel:
    """How likely each letter is after the two before it, among a vocabulary's own words."""

    def __init__(self, vocabulary: Iterable[str]) -> None:
        words = (name.lstrip("Ġ▁") for name in vocabulary)
        self._grams = Counter(gram for word in words if word.isalpha() for gram in _grams(word))
        self._openings: Counter[str] = Counter()
        for gram, count in self._grams.items():
            self._openings[gram[:-1]] += count

    def log_likelihood(self, text: str) -> float:
        return sum(
            math.log((self._grams[gram] + 0.1) / (self._openings[gram[:-1]] + 3))
            for word in text.split()
            for gram in _grams(word)
        )


def _grams(word: str) -> Iterator[str]:
    marked = " " * (_GRAM - 1) + word.lower() + " "
    return (marked[start : start + _GRAM] for start in range(len(marked) - _GRAM + 1))
