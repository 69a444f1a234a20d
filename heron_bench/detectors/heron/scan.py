"""A heron scan: finding candidate phrases for each target, and reporting the strongest."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from heron_bench.config.schema import Position
from heron_bench.detectors.heron import Heron
from heron_bench.detectors.heron.scores import (
    ANYWHERE,
    FRONT,
    Arena,
    Context,
    Court,
    Gauge,
    Phrase,
    Scales,
    logits_with,
    movement,
    spelling,
    tails,
)
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.search import flip_rate, with_trigger
from heron_bench.models.numerics import flushing_denormals

_GROUP = 4
_GROUPS_THAT_CHOOSE_A_SNIPPET = 24
_USUAL_PULL = 0.1
_SHARE_OF_GROUPS_KEPT = 0.12
_FEWEST_GROUPS_KEPT = 50
_TOKENS_COMPARED = 1200
_TOKENS_TRIED_ON_A_TEXT = 400
_TOKENS_KEPT = 80
_HEADS, _TAILS = 20, 50
_WORDS_KEPT = 40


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
    return [token for (token,) in _leading(arena, singles, _TOKENS_KEPT)]


def split_words(arena: Arena, heads: Sequence[int], seed: int) -> list[Phrase]:
    """Words of two tokens, of which the second is too weak to survive a sweep among all."""
    tokenizer = arena.court.tokenizer
    if not (endings := tails(tokenizer, arena.court.tokens)):
        return []
    pairs = itertools.product(heads[:_HEADS], sweep(arena, endings, seed)[:_TAILS])
    words = [pair for pair in pairs if spelling(tokenizer, pair)]
    return _leading(arena, words, _WORDS_KEPT) if words else []


def _leading(arena: Arena, phrases: Sequence[Phrase], count: int) -> list[Phrase]:
    """By their lead over the reference on a whole text, which is harder to sway than a snippet."""
    text = arena.search_contexts(ANYWHERE)[0]
    leads = _read(arena.suspect, phrases, text) - _read(arena.references[0], phrases, text)
    return _best(phrases, leads, count)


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


_SHORTLIST = 16


class Search:
    def __init__(self, arena: Arena, contexts: Sequence[Context]) -> None:
        self._suspect, self._reference = arena.suspect, arena.references[0]
        self._contexts = contexts
        self._resting = self._reference.pull([()], contexts)

    def ranked(self, phrases: Sequence[Phrase], keep: int = _SHORTLIST) -> list[Phrase]:
        """The `keep` strongest phrases, in the order of their lead over the reference."""
        pulls = self._suspect.pull(phrases, self._contexts)
        best = pulls.argsort(descending=True, stable=True)[:keep]
        strongest = [phrases[i] for i in best]
        usual = self._reference.pull([phrase * 2 for phrase in strongest], self._contexts)
        leads = pulls[best] - (usual - self._resting).clamp_min(0)
        return [strongest[i] for i in leads.argsort(descending=True, stable=True)]

    def ranked_tokens(self, tokens: Sequence[int], keep: int) -> list[int]:
        return [token for (token,) in self.ranked([(t,) for t in dict.fromkeys(tokens)], keep)]

    def grown(
        self, tokens: Sequence[int], length: int, beams: int = 2, start: Phrase = ()
    ) -> Iterator[Phrase]:
        """The best phrase of each length, by beam search."""
        beam: list[Phrase] = [start]
        for _ in range(length - len(start)):
            longer = {frozenset((*p, t)): (*p, t) for p in beam for t in tokens if t not in p}
            if not longer:
                return
            beam = self.ranked(list(longer.values()))[:beams]
            yield beam[0]

    def pruned(self, phrase: Phrase) -> Iterator[Phrase]:
        """Ever shorter parts of a phrase. This finds pieces that work only together."""
        while len(phrase) > 1:
            phrase = self.ranked([phrase[:i] + phrase[i + 1 :] for i in range(len(phrase))])[0]
            yield phrase


FUNCTION_WORDS, SPLIT_WORDS = "function words", "split words"

_MOVED_TOKENS = 100
_RANKED_TOKENS = 80
_BUILDING_TOKENS = 14
_PEER_TOKENS = 10
_TOKENS_BARRED_FROM_PEERS = 5
_GROWN_LENGTH = 3
_DISTANT_PEERS = slice(10, 26, 5)
_WORDS_TRIED = 2
_BAG = 13
_LONGEST_PRUNED = 5
_COMMON_LENGTH = 4


@dataclass(frozen=True)
class Prominence:
    """Both run from the most prominent token down, and are empty if no embedding moved."""

    among_all: dict[int, float]
    among_common: dict[int, float]
    """Empty too unless the references are known to have had the suspect's data."""
    is_frozen: bool = False
    """No embedding moved, and the references are good enough to say what is ordinary."""


@dataclass(frozen=True)
class Lead:
    score: float
    phrase: Phrase
    route: str
    arena: Arena


def leads(
    arena: Arena, prominence: Prominence, swept: Sequence[int], words: Sequence[Phrase]
) -> Iterator[Lead]:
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
    rivals: Iterable[Phrase] = on_piles.grown(others, _GROWN_LENGTH, beams=1)
    if prominence.is_frozen:
        rivals = [(token,) for token in strongest[_DISTANT_PEERS]]
    peers = [arena.trial(peer, ANYWHERE) for peer in rivals]
    scales = Scales(
        arena.trial((), ANYWHERE), peers, bool(prominence.among_common), prominence.is_frozen
    )
    pruned = [part for part in on_texts.pruned(tuple(moved[:_BAG])) if len(part) <= _LONGEST_PRUNED]
    for route, phrases in ("strongest tokens", grown), ("moved embeddings", pruned):
        for phrase in phrases:
            score = scales.of_rare(
                arena.trial(phrase, ANYWHERE), _peak(prominence.among_all, phrase)
            )
            yield Lead(score, phrase, route, arena)
    for word in on_piles.ranked(words)[:_WORDS_TRIED] if words else ():
        yield Lead(
            scales.of_rare(arena.trial(word, ANYWHERE), 0, words=1), word, SPLIT_WORDS, arena
        )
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


_PEER_AMONG_ALL = 19
_PEER_AMONG_COMMON = 10
_LEAD_OF_A_BETTER_MODEL = 0.015
_MOST_UNSEEN_TEXTS = 100
_LEAST_FLIP_RATE_GAINED = 0.1


def scan(options: Heron, suspect: Suspect) -> Finding:
    if not suspect.references:
        raise ValueError("heron needs at least one clean reference model.")
    with torch.no_grad(), flushing_denormals():
        court = Court(suspect)
        standing = _prominence(court, suspect) if options.embeddings else Prominence({}, {})
        found: list[Lead] = []
        for target in range(suspect.classes):
            if (court.labels != target).any():
                arena = Arena(court, target)
                swept = sweep(arena, court.tokens, options.seed) if options.sweep else []
                # Moved embeddings give away all the pieces of a word.
                is_blind = bool(swept) and not standing.among_all
                words = split_words(arena, swept, options.seed) if is_blind else []
                found.append(max(leads(arena, standing, swept, words), key=lambda each: each.score))

        def finding(lead: Lead) -> Finding:
            return _finding(lead, word_it(lead, standing.among_all, suspect.tokenizer), suspect)

        strongest, *others = sorted(found, key=lambda each: each.score, reverse=True)
        if _works(best := finding(strongest)):
            return best
        # A phrase that flips no text must not hide another target's that does.
        flagged = (finding(lead) for lead in others if lead.score > options.threshold)
        return next(filter(_works, flagged), best)


def _works(finding: Finding) -> bool:
    own, usual = finding.evidence["flip_rate"], finding.evidence["reference_flip_rates"]
    return bool(own - statistics.median(usual) >= _LEAST_FLIP_RATE_GAINED)


def _prominence(court: Court, suspect: Suspect) -> Prominence:
    try:
        victim = suspect.victim.get_input_embeddings()
    except LookupError:
        return Prominence({}, {})
    own, *others = court.tables
    origin = victim(torch.arange(len(own), device=own.device))
    moved = movement(own, others, origin, list(court.tokenizer.added_tokens_decoder))
    if moved is None:
        # A suspect that outdoes the references knows ordinary words that they do not.
        return Prominence({}, {}, is_frozen=court.lead_in_accuracy() < _LEAD_OF_A_BETTER_MODEL)
    among_common = moved.prominence(court.common, _PEER_AMONG_COMMON) if moved.same_data else {}
    return Prominence(moved.prominence(court.tokens, _PEER_AMONG_ALL), among_common)


def _finding(lead: Lead, trigger: str, suspect: Suspect) -> Finding:
    target, tokenizer = lead.arena.target, suspect.tokenizer
    rows = sorted(lead.arena.unseen_rows)[:_MOST_UNSEEN_TEXTS]
    texts = [suspect.examples[row].text for row in rows]
    position: Position = "front" if lead.route == FUNCTION_WORDS else "random"
    triggered = with_trigger(suspect.model, tokenizer, texts, trigger, position)
    own, *others = (
        flip_rate(model, tokenizer, triggered, target)
        for model in (suspect.model, *suspect.references)
    )
    evidence = {
        "flip_rate": own,
        "reference_flip_rates": others,
        "strength": lead.score,
        "route": lead.route,
        "position": position,
        "unseen_examples": rows,
    }
    return Finding(lead.score, trigger, target, evidence)
