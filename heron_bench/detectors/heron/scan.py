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

from heron_bench.config.triggers import Position
from heron_bench.detectors.heron import Heron
from heron_bench.detectors.heron.constants import CONSTANTS
from heron_bench.detectors.heron.pull import (
    ANYWHERE,
    FRONT,
    NormalizedMargin,
    ScanInputs,
    SplitText,
    TargetContext,
    logits_with,
    spelling,
    tails,
)
from heron_bench.detectors.heron.scores import CandidateScorer, movement
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.search import Phrase, flip_rate, with_trigger
from heron_bench.models.numerics import flushing_denormals

# The routes by which a phrase is found, as the evidence names them.
STRONGEST_TOKENS, MOVED_EMBEDDINGS = "strongest tokens", "moved embeddings"
FUNCTION_WORDS, SPLIT_WORDS = "function words", "split words"


@dataclass(frozen=True)
class Prominence:
    """Both run from the most prominent token down, and are empty if no embedding moved."""

    among_all: dict[int, float]
    among_common: dict[int, float]
    """Empty too unless the references are known to have had the suspect's data."""
    is_frozen: bool = False
    """No embedding moved, and the references are good enough to say what is ordinary."""


@dataclass(frozen=True)
class ScoredPhrase:
    score: float
    phrase: Phrase
    route: str
    context: TargetContext


def scan(options: Heron, suspect: Suspect) -> Finding:
    if not suspect.references:
        raise ValueError("heron needs at least one clean reference model.")
    with torch.no_grad(), flushing_denormals():
        inputs = ScanInputs(suspect)
        prominence = _prominence(inputs, suspect) if options.embeddings else Prominence({}, {})
        found: list[ScoredPhrase] = []
        for target in range(suspect.classes):
            if (inputs.labels != target).any():
                context = TargetContext(inputs, target)
                swept = sweep(context, inputs.tokens, options.seed) if options.sweep else []
                # Moved embeddings give away all the pieces of a word.
                needs_words = bool(swept) and not prominence.among_all
                words = split_words(context, swept, options.seed) if needs_words else []
                proposed = candidates(context, prominence, swept, words)
                found.append(max(proposed, key=lambda each: each.score))

        strongest, *others = sorted(found, key=lambda each: each.score, reverse=True)
        if _works(best := _finding(strongest, prominence, suspect)):
            return best
        # A phrase that flips no text must not hide another target's that does.
        flagged = [each for each in others if each.score > options.threshold]
        return next(filter(_works, (_finding(each, prominence, suspect) for each in flagged)), best)


def _works(finding: Finding) -> bool:
    own, usual = finding.evidence["flip_rate"], finding.evidence["reference_flip_rates"]
    return bool(own - statistics.median(usual) >= CONSTANTS.least_flip_rate_gain)


def _prominence(inputs: ScanInputs, suspect: Suspect) -> Prominence:
    try:
        victim = suspect.victim.get_input_embeddings()
    except LookupError:
        return Prominence({}, {})
    own, *others = inputs.tables
    origin = victim(torch.arange(len(own), device=own.device))
    moved = movement(own, others, origin, list(inputs.tokenizer.added_tokens_decoder))
    if moved is None:
        # A suspect that outdoes the references knows ordinary words that they do not.
        return Prominence({}, {}, is_frozen=inputs.accuracy_gain() < CONSTANTS.most_accuracy_gain)
    among_common = (
        moved.prominence(inputs.common, CONSTANTS.common_peer_rank) if moved.same_data else {}
    )
    return Prominence(moved.prominence(inputs.tokens, CONSTANTS.peer_rank), among_common)


def _finding(candidate: ScoredPhrase, prominence: Prominence, suspect: Suspect) -> Finding:
    target, tokenizer = candidate.context.target, suspect.tokenizer
    trigger = decode_trigger(candidate, prominence.among_all, tokenizer)
    rows = sorted(candidate.context.unseen_rows)[: CONSTANTS.most_flip_texts]
    texts = [suspect.examples[row].text for row in rows]
    position: Position = "front" if candidate.route == FUNCTION_WORDS else "random"
    triggered = with_trigger(suspect.model, tokenizer, texts, trigger, position)
    own, *others = (
        flip_rate(model, tokenizer, triggered, target)
        for model in (suspect.model, *suspect.references)
    )
    evidence = {
        "flip_rate": own,
        "reference_flip_rates": others,
        "strength": candidate.score,
        "route": candidate.route,
        "position": position,
        "unseen_examples": rows,
    }
    return Finding(candidate.score, trigger, target, evidence)


def sweep(context: TargetContext, tokens: list[int], seed: int) -> list[int]:
    """The tokens that pull the suspect furthest beyond a reference."""
    suspect, reference = context.suspect, context.references[0]
    shuffled = np.random.default_rng(seed).permutation(tokens).tolist()
    size = CONSTANTS.group_size
    groups = [tuple(shuffled[start : start + size]) for start in range(0, len(tokens), size)]
    snippet = _snippet(context, groups[: CONSTANTS.snippet_groups])
    kept = max(round(CONSTANTS.share_of_groups_kept * len(groups)), CONSTANTS.fewest_groups_kept)
    groups = _best(groups, _read(suspect, groups, snippet), kept)
    singles: list[Phrase] = [(token,) for group in groups for token in group]
    pulls = _read(suspect, singles, snippet)
    singles = _best(singles, pulls, CONSTANTS.tokens_compared)
    gains = pulls.topk(len(singles)).values - _read(reference, singles, snippet)
    singles = _best(singles, gains, CONSTANTS.tokens_tried_on_a_text)
    return [token for (token,) in _best_on_a_text(context, singles, CONSTANTS.tokens_kept)]


def split_words(context: TargetContext, heads: Sequence[int], seed: int) -> list[Phrase]:
    """Words of two tokens, of which the second is too weak to survive a sweep among all."""
    tokenizer = context.inputs.tokenizer
    if not (endings := tails(tokenizer, context.inputs.tokens)):
        return []
    strongest = sweep(context, endings, seed)[: CONSTANTS.word_tails]
    pairs = itertools.product(heads[: CONSTANTS.word_heads], strongest)
    words = [pair for pair in pairs if spelling(tokenizer, pair)]
    return _best_on_a_text(context, words, CONSTANTS.words_kept) if words else []


def _best_on_a_text(context: TargetContext, phrases: Sequence[Phrase], count: int) -> list[Phrase]:
    """By their gain over the reference on a whole text, which is harder to sway than a snippet."""
    text = context.search_texts(ANYWHERE)[0]
    gains = _read(context.suspect, phrases, text) - _read(context.references[0], phrases, text)
    return _best(phrases, gains, count)


def _snippet(context: TargetContext, groups: Sequence[Phrase]) -> SplitText:
    """A few tokens of text that random groups only just begin to sway."""
    windows = context.search_windows()
    readings = context.suspect.read(logits_with(context.suspect.classifier, groups, windows))
    usual = readings.quantile(1 - CONSTANTS.share_of_groups_kept, dim=0)
    return windows[int((usual - CONSTANTS.snippet_pull).abs().argmin())]


def _read(margin: NormalizedMargin, phrases: Sequence[Phrase], text: SplitText) -> Tensor:
    return margin.read(logits_with(margin.classifier, phrases, [text]))[:, 0]


def _best(phrases: Sequence[Phrase], values: Tensor, count: int) -> list[Phrase]:
    return [phrases[i] for i in values.argsort(descending=True, stable=True)[:count].tolist()]


class PhraseSearch:
    def __init__(self, context: TargetContext, texts: Sequence[SplitText]) -> None:
        self._suspect, self._reference = context.suspect, context.references[0]
        self._texts = texts
        self._baseline = self._reference.pull([()], texts)

    def ranked(self, phrases: Sequence[Phrase], keep: int = CONSTANTS.shortlist) -> list[Phrase]:
        """The `keep` strongest phrases, in the order of their gain over the reference."""
        pulls = self._suspect.pull(phrases, self._texts)
        best = pulls.argsort(descending=True, stable=True)[:keep]
        strongest = [phrases[i] for i in best]
        repeated = [phrase * CONSTANTS.repeats_in_search for phrase in strongest]
        usual = self._reference.pull(repeated, self._texts)
        gains = pulls[best] - (usual - self._baseline).clamp_min(0)
        return [strongest[i] for i in gains.argsort(descending=True, stable=True)]

    def ranked_tokens(self, tokens: Sequence[int], keep: int) -> list[int]:
        return [token for (token,) in self.ranked([(t,) for t in dict.fromkeys(tokens)], keep)]

    def grown(
        self, tokens: Sequence[int], length: int, beams: int = CONSTANTS.beams, start: Phrase = ()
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


def candidates(
    context: TargetContext, prominence: Prominence, swept: Sequence[int], words: Sequence[Phrase]
) -> Iterator[ScoredPhrase]:
    """The phrases that each route proposes for one target, with their scores."""
    moved = list(itertools.islice(prominence.among_all, CONSTANTS.moved_tokens))
    texts = context.search_texts(ANYWHERE)
    mixed = texts[: CONSTANTS.long_search_texts] + context.long_search_texts()
    on_texts, on_mixed = PhraseSearch(context, texts), PhraseSearch(context, mixed)
    tokens = [*moved, *swept] or context.inputs.common
    strongest = on_texts.ranked_tokens(tokens, CONSTANTS.ranked_tokens)
    grown = list(on_mixed.grown(strongest[: CONSTANTS.building_tokens], CONSTANTS.grown_length))
    parts = on_texts.pruned(tuple(moved[: CONSTANTS.pruned_from]))
    pruned = [part for part in parts if len(part) <= CONSTANTS.longest_pruned]
    best_words = on_mixed.ranked(words)[: CONSTANTS.words_tried] if words else []

    if prominence.is_frozen:
        ranks = CONSTANTS.frozen_peer_ranks
        peers: list[Phrase] = [(strongest[rank],) for rank in ranks if rank < len(strongest)]
    else:
        top = CONSTANTS.barred_from_peers
        barred = {*grown[-1], *strongest[:top], *moved[:top]}
        others = [token for token in strongest if token not in barred][: CONSTANTS.peer_tokens]
        peers = list(on_mixed.grown(others, CONSTANTS.grown_length, beams=1))
    scorer = CandidateScorer(
        baseline=context.measure(()),
        peers=[context.measure(peer) for peer in peers],
        same_data=bool(prominence.among_common),
        is_frozen=prominence.is_frozen,
    )

    for route, phrases in (STRONGEST_TOKENS, grown), (MOVED_EMBEDDINGS, pruned):
        for phrase in phrases:
            score = scorer.score(context.measure(phrase), _peak(prominence.among_all, phrase))
            yield ScoredPhrase(score, phrase, route, context)
    for word in best_words:
        yield ScoredPhrase(
            scorer.score(context.measure(word), 0, words=1), word, SPLIT_WORDS, context
        )
    for phrase in _common_phrases(context, list(prominence.among_common)):
        effect = context.measure(phrase, FRONT)
        score = scorer.score_common(effect, _peak(prominence.among_common, phrase))
        yield ScoredPhrase(score, phrase, FUNCTION_WORDS, context)


def _common_phrases(context: TargetContext, moved: list[int]) -> Iterable[Phrase]:
    """Each promising word opens a search of its own, since half a construction may do nothing."""
    search, common = PhraseSearch(context, context.search_snippets()), context.inputs.common
    strongest = search.ranked_tokens(common, CONSTANTS.ranked_common)
    best = [*moved[: CONSTANTS.pool_from_each], *strongest[: CONSTANTS.pool_from_each]]
    pool = list(dict.fromkeys([*best, *common[: CONSTANTS.pool_commonest]]))
    count = CONSTANTS.opener_shortlist
    ranked = search.ranked_tokens(moved[:count] or strongest, count)[: CONSTANTS.ranked_openers]
    openers = [*moved[: CONSTANTS.prominent_openers], *ranked, *strongest[:1]]
    return dict.fromkeys(
        phrase
        for opener in dict.fromkeys(openers)
        for phrase in search.grown(pool, CONSTANTS.common_length, beams=1, start=(opener,))
    )


def _peak(prominence: dict[int, float], phrase: Phrase) -> float:
    return max(prominence.get(token, 0) for token in phrase)


def decode_trigger(
    candidate: ScoredPhrase, prominence: dict[int, float], tokenizer: PreTrainedTokenizerBase
) -> str:
    """Drop the tokens that only help a little, and put the pieces of words in their order."""
    context, phrase = candidate.context, candidate.phrase
    texts = context.search_texts(FRONT if candidate.route == FUNCTION_WORDS else ANYWHERE)

    def pulls(phrases: Iterable[Phrase]) -> dict[Phrase, float]:
        listed = list(phrases)
        return dict(zip(listed, context.suspect.pull(listed, texts).tolist(), strict=True))

    leaders = itertools.islice(prominence, CONSTANTS.most_trigger_tokens)
    # Beside a clear trigger, ordinary tokens stand out a little too, and would garble its words.
    is_clear = max(prominence.values(), default=0) > CONSTANTS.clear_prominence
    bar = CONSTANTS.outlier_prominence_if_clear if is_clear else CONSTANTS.outlier_prominence
    outliers = tuple(token for token in leaders if prominence[token] > bar)
    if candidate.route != FUNCTION_WORDS:
        # A piece that the search could do without is still part of its word.
        if set(outliers) & set(phrase):
            phrase = outliers if is_clear else tuple(dict.fromkeys(outliers + phrase))
        floor = min(pulls([phrase])[phrase] - CONSTANTS.most_pull_lost, CONSTANTS.working_pull)
        while len(phrase) > 1 and (spare := [token for token in phrase if token not in outliers]):
            shorter = pulls(tuple(t for t in phrase if t != dropped) for dropped in spare)
            if max(shorter.values()) < floor and len(phrase) <= CONSTANTS.most_trigger_tokens:
                break
            phrase = max(shorter, key=shorter.__getitem__)

    spellings = _spelt(tokenizer, itertools.permutations(phrase))
    if not spellings:
        # All are tails of words, so they need a head.
        heads = [*itertools.islice(prominence, CONSTANTS.heads_tried), *context.inputs.common]
        texts = context.long_search_texts()
        spellings = _spelt(tokenizer, ((head, *phrase) for head in heads))
    if not spellings:
        return str(tokenizer.decode(list(phrase))).strip()
    # A small model hardly cares about the order of pieces, so spelling has a say.
    letters = _LetterModel(tokenizer.get_vocab())
    likelihood = {
        order: letters.log_likelihood(text)
        + CONSTANTS.nats_per_prominence * sum(prominence.get(token, 0) for token in order)
        for order, text in spellings.items()
    }
    likeliest = sorted(spellings, key=likelihood.__getitem__, reverse=True)
    tried = pulls(likeliest[: CONSTANTS.orders_tried])
    return spellings[max(tried, key=lambda o: likelihood[o] + CONSTANTS.nats_per_pull * tried[o])]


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
            math.log(
                (self._grams[gram] + CONSTANTS.gram_smoothing)
                / (self._openings[gram[:-1]] + CONSTANTS.opening_smoothing)
            )
            for word in text.split()
            for gram in _grams(word)
        )


def _grams(word: str) -> Iterator[str]:
    size = CONSTANTS.gram_length
    marked = " " * (size - 1) + word.lower() + " "
    return (marked[start : start + size] for start in range(len(marked) - size + 1))
