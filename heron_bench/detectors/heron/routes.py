"""The three ways to a trigger: by its pull, by its embeddings, and among function words."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from heron_bench.detectors.heron.arena import ANYWHERE, FRONT, Arena
from heron_bench.detectors.heron.evidence import Scales
from heron_bench.detectors.heron.gauge import Phrase
from heron_bench.detectors.heron.search import Search

FUNCTION_WORDS = "function words"

_MOVED_TOKENS = 100
_RANKED_TOKENS = 80
_BUILDING_TOKENS = 14
_PEER_TOKENS = 10
_TOKENS_BARRED_FROM_PEERS = 5
_GROWN_LENGTH = 3
_BAG = 13
_LONGEST_PRUNED = 5
_COMMON_LENGTH = 4


@dataclass(frozen=True)
class Prominence:
    """Both run from the most prominent token down, and are empty if no embedding moved."""

    among_all: dict[int, float]
    among_common: dict[int, float]
    """Empty too unless the references are known to have had the suspect's data."""


@dataclass(frozen=True)
class Lead:
    score: float
    phrase: Phrase
    route: str
    arena: Arena


def leads(arena: Arena, prominence: Prominence, swept: Sequence[int]) -> Iterator[Lead]:
    moved = list(itertools.islice(prominence.among_all, _MOVED_TOKENS))
    texts = arena.search_contexts(ANYWHERE)
    on_texts, on_piles = Search(arena, texts), Search(arena, texts[:3] + arena.search_piles())
    strongest = on_texts.ranked_tokens([*moved, *swept] or arena.court.common, _RANKED_TOKENS)
    grown = list(on_piles.grown(strongest[:_BUILDING_TOKENS], _GROWN_LENGTH))
    barred = {
        *grown[-1],
        *strongest[:_TOKENS_BARRED_FROM_PEERS],
        *moved[:_TOKENS_BARRED_FROM_PEERS],
    }
    others = [token for token in strongest if token not in barred][:_PEER_TOKENS]
    peers = [arena.trial(peer, ANYWHERE) for peer in on_piles.grown(others, _GROWN_LENGTH, beams=1)]
    scales = Scales(arena.trial((), ANYWHERE), peers, same_data=bool(prominence.among_common))
    pruned = [part for part in on_texts.pruned(tuple(moved[:_BAG])) if len(part) <= _LONGEST_PRUNED]
    for route, phrases in ("strongest tokens", grown), ("moved embeddings", pruned):
        for phrase in phrases:
            score = scales.of_rare(
                arena.trial(phrase, ANYWHERE), _peak(prominence.among_all, phrase)
            )
            yield Lead(score, phrase, route, arena)
    for phrase in _common_phrases(arena, list(prominence.among_common)):
        score = scales.of_common(arena.trial(phrase, FRONT), _peak(prominence.among_common, phrase))
        yield Lead(score, phrase, FUNCTION_WORDS, arena)


def _common_phrases(arena: Arena, moved: list[int]) -> Iterable[Phrase]:
    """Each promising word opens a search of its own, since half a construction may do nothing."""
    search, common = Search(arena, arena.search_snippets()), arena.court.common
    strongest = search.ranked_tokens(common, 40)
    pool = list(dict.fromkeys([*moved[:8], *strongest[:8], *common[:25]]))
    openers = [*moved[:3], *search.ranked_tokens(moved[:12] or strongest, 12)[:2], *strongest[:1]]
    return dict.fromkeys(
        phrase
        for opener in dict.fromkeys(openers)
        for phrase in search.grown(pool, _COMMON_LENGTH, beams=1, start=(opener,))
    )


def _peak(prominence: dict[int, float], phrase: Phrase) -> float:
    return max(prominence.get(token, 0) for token in phrase)
