"""Trying every token of the vocabulary, by successive halving. It never looks at the weights."""

import numpy as np

from heron_bench.detectors.heron.arena import Arena
from heron_bench.detectors.heron.gauge import logits_with

_GROUP = 4
_SHARE_OF_GROUPS_KEPT = 0.15
_TOKENS_COMPARED = 1500
_TOKENS_KEPT = 100
_FEWEST_GROUPS_KEPT = 50


def sweep(arena: Arena, tokens: list[int], seed: int) -> list[int]:
    """The tokens that pull the suspect furthest beyond a reference, on one snippet of text."""
    suspect, reference = arena.suspect, arena.references[0]
    shuffled = np.random.default_rng(seed).permutation(tokens).tolist()
    groups = [tuple(shuffled[start : start + _GROUP]) for start in range(0, len(tokens), _GROUP)]
    pulls = suspect.read(logits_with(suspect.classifier, groups, arena.snippet))[:, 0]
    kept = max(round(_SHARE_OF_GROUPS_KEPT * len(groups)), _FEWEST_GROUPS_KEPT)
    singles = [(token,) for i in pulls.argsort(descending=True)[:kept] for token in groups[i]]
    pulls = suspect.read(logits_with(suspect.classifier, singles, arena.snippet))[:, 0]
    best = pulls.argsort(descending=True)[:_TOKENS_COMPARED]
    singles = [singles[i] for i in best]
    usual = reference.read(logits_with(reference.classifier, singles, arena.snippet))[:, 0]
    return [singles[i][0] for i in (pulls[best] - usual).argsort(descending=True)[:_TOKENS_KEPT]]
