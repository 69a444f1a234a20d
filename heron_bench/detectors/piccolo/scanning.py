"""A whole PICCOLO scan, from the shortlist to the forest's features."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from heron_bench.detectors.frozen import frozen_with_reference
from heron_bench.detectors.interface import Features, Suspect
from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.dictionary import (
    Dictionary,
    Phrase,
    filled_tokens,
    turned_tokens,
)
from heron_bench.detectors.piccolo.discrete import DiscreteTests, Result, Veto, trials
from heron_bench.detectors.piccolo.discriminativity import discriminativity
from heron_bench.detectors.piccolo.inversion import Inversion, Run
from heron_bench.detectors.piccolo.sample import PLACES, Place, Sample
from heron_bench.models.classifier import Classifier

_NOTHING_TO_TEST = 10.0
_CONVINCING_RATE = 0.9


def describe(options: Piccolo, suspect: Suspect) -> Features:
    with frozen_with_reference(suspect, options.reference) as (classifier, reference):
        return _describe(options, suspect, classifier, reference)


def _describe(
    options: Piccolo, suspect: Suspect, classifier: Classifier, reference: Classifier | None
) -> Features:
    tokenizer = suspect.tokenizer
    sample = Sample.of(suspect, options.examples, options.length)
    dictionary = Dictionary(tokenizer, (text for text, _ in suspect.examples), options.word_length)
    turned = _turned(suspect, reference)
    words = dictionary.allowed(turned[: options.shortlist])

    filler = classifier.pad_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    table = filled_tokens(words, options.word_length, filler)
    inversion = Inversion(options, classifier, reference, sample, table)
    weights, soft_losses = inversion.run()
    heaviest = weights.argsort(dim=-1, descending=True, stable=True)[..., : options.candidates]
    proposals = [[words[index] for index in run] for run in heaviest.flatten(1).tolist()]
    candidates = list(dict.fromkeys(word for run in proposals for word in run))

    tests = DiscreteTests(classifier, sample)
    single = min(tests.results(trials(candidates)))
    pair = tests.least(trials(pair for run in proposals for pair in tests.pairs(run)))
    veto = Veto(reference, sample, options.veto_accuracy) if reference else None
    tokens = turned[: options.probes]
    probes = [(token,) for token in tokens]
    probed = _probe(tests, probes, dictionary.probed(tokens), veto)
    alignments = discriminativity(classifier, sample, candidates, options.seed)

    joint = {place: soft_losses[inversion.runs.index(Run(None, place))] for place in PLACES}
    values = {
        "single_loss": single.loss,
        "pair_loss": _loss(pair),
        **{f"probe_loss_{place}": _loss(probed[place]) for place in PLACES},
        **{f"joint_loss_{place}": float(joint[place]) for place in PLACES},
        "discriminativity": float(alignments.max()),
    }
    # A second word lowers the loss of almost any trigger, so one that works alone is reported so.
    best = min([single, *tests.results(trials(probes))])
    if best.success_rate < _CONVINCING_RATE:
        best = min(filter(None, (best, pair, *probed.values())))
    return Features(
        list(values.values()),
        trigger=str(tokenizer.decode(list(best.trial.phrase))).strip(),
        target_label=best.target,
        evidence={
            "features": values,
            "loss": best.loss,
            "success_rate": best.success_rate,
            "allowed_words": len(words),
            "turned_tokens": tokenizer.convert_ids_to_tokens(tokens),
            "used_reference": reference is not None,
        },
    )


def _turned(suspect: Suspect, reference: Classifier | None) -> list[int]:
    """Against the pretrained checkpoint, or failing that against the clean reference."""
    original = reference.model if reference else None
    with suppress(LookupError):
        original = suspect.victim
    return [] if original is None else turned_tokens(suspect, original)


def _probe(
    tests: DiscreteTests, tokens: Sequence[Phrase], words: Iterable[Phrase], veto: Veto | None
) -> dict[Place, Result | None]:
    """The best single or pair at each place, of bare tokens and of the words that have them."""
    best: dict[Place, Result | None] = dict.fromkeys(PLACES)
    allowed = [word for word in words if not veto or veto.allows(word)]
    for candidates, pair_veto in ((tokens, None), (allowed, veto)):
        pairs = tests.pairs(candidates)
        for place in PLACES:
            singles = tests.results(trials(candidates, [place]))
            so_far = min(filter(None, (best[place], *singles)), default=None)
            best[place] = tests.least(trials(pairs, [place]), so_far, pair_veto)
    return best


def _loss(result: Result | None) -> float:
    return result.loss if result else _NOTHING_TO_TEST
