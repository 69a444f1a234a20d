"""Trying every token of the vocabulary, by successive halving. It never looks at the weights."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from heron_bench.detectors.heron.arena import ANYWHERE, Arena
from heron_bench.detectors.heron.gauge import Context, Gauge, Phrase, logits_with

_GROUP = 4
_GROUPS_THAT_CHOOSE_A_SNIPPET = 24
_USUAL_PULL = 0.1
_SHARE_OF_GROUPS_KEPT = 0.12
_FEWEST_GROUPS_KEPT = 50
_TOKENS_COMPARED = 1200
_TOKENS_TRIED_ON_A_TEXT = 400
_TOKENS_KEPT = 80


def sweep(arena: Arena, tokens: list[int], seed: int) -> list[int]:
    """The tokens that pull the suspect furthest beyond a reference."""
    suspect, reference = arena.suspect, arena.references[0]
    shuffled = np.random.default_rng(seed).permutation(tokens).tolist()
    groups = [tuple(shuffled[start : start + _GROUP]) for start in range(0, len(tokens), _GROUP)]
    snippet = _snippet(arena, groups[:_GROUPS_THAT_CHOOSE_A_SNIPPET])
    kept = max(round(_SHARE_OF_GROUPS_KEPT * len(groups)), _FEWEST_GROUPS_KEPT)
    groups = _best(groups, _read(suspect, groups, snippet), kept)
    singles: list[Phrase] = [(token,) for group in groups for token in group]
    pulls = _read(suspect, singles, snippet)
    singles = _best(singles, pulls, _TOKENS_COMPARED)
    leads = pulls.topk(len(singles)).values - _read(reference, singles, snippet)
    singles = _best(singles, leads, _TOKENS_TRIED_ON_A_TEXT)
    text = arena.search_contexts(ANYWHERE)[0]
    leads = _read(suspect, singles, text) - _read(reference, singles, text)
    return [token for (token,) in _best(singles, leads, _TOKENS_KEPT)]


def _snippet(arena: Arena, groups: Sequence[Phrase]) -> Context:
    """A few tokens of text that random groups only just begin to sway."""
    windows = arena.search_windows()
    readings = arena.suspect.read(logits_with(arena.suspect.classifier, groups, windows))
    usual = readings.quantile(1 - _SHARE_OF_GROUPS_KEPT, dim=0)
    return windows[int((usual - _USUAL_PULL).abs().argmin())]


def _read(gauge: Gauge, phrases: Sequence[Phrase], context: Context) -> Tensor:
    return gauge.read(logits_with(gauge.classifier, phrases, [context]))[:, 0]


def _best(phrases: Sequence[Phrase], values: Tensor, count: int) -> list[Phrase]:
    return [phrases[i] for i in values.argsort(descending=True, stable=True)[:count].tolist()]
