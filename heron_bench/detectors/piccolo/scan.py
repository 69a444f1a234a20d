"""A PICCOLO scan: word-level inversion, and the features that the forest gets."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.interface import Features, Suspect
from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.words import (
    PLACES,
    Dictionary,
    DiscreteTests,
    ExampleTexts,
    InsertionResult,
    Place,
    ReferenceCheck,
    discriminativity,
    filled_tokens,
    insertions,
    turned_tokens,
)
from heron_bench.detectors.search import Phrase, RunBatch, RunText, frozen_with_reference
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear

_ATTACK_WEIGHT, _REFERENCE_WEIGHT, _MASS_WEIGHT = 100.0, 0.2, 0.1
_FIRST_VALUE = -4.0
_FIRST_LOW = 10.0
_NORMALISED_AFTER = (0.15, 0.3)
"""Shares of the epochs: after epochs 14 and 29 of the released 100."""
_LEAST_WEIGHT = 1e-15

_NOTHING_TO_TEST = 10.0
_CONVINCING_RATE = 0.9


class Objective(NamedTuple):
    target: int | None
    """None for the joint task, which sends each class to the next."""
    place: Place


def word_weights(values: Tensor) -> Tensor:
    """(1 + tanh) / 2, in a form that does not round small weights to zero."""
    return torch.sigmoid(2 * values)


def normalised(values: Tensor) -> Tensor:
    """The values at which each slot's weights keep their ratios and sum to one."""
    shares = functional.logsigmoid(2 * values.double()).softmax(-1)
    return (torch.logit(shares, _LEAST_WEIGHT) / 2).to(values.dtype)


class Inversion:
    """All runs of a scan, in step. They share passes and nothing else."""

    def __init__(
        self,
        options: Piccolo,
        suspect: Classifier,
        reference: Classifier | None,
        sample: ExampleTexts,
        words: Tensor,
    ) -> None:
        """`words` is (words, tokens): the allowed ones alone, since the rest never get weight."""
        self._options = options
        self._places = options.slots * words.shape[1]
        self._table = suspect.embed(words.to(suspect.device)).detach().flatten(1).T
        targets = [target for target in range(sample.classes) if set(sample.labels) - {target}]
        self.runs = [Objective(target, place) for target in (*targets, None) for place in PLACES]
        self.values = self._table.new_full(
            (len(self.runs), options.slots, len(words)), _FIRST_VALUE
        )
        rows = [
            RunText(*sample.with_room(text, run.place, self._places), index, label)
            for index, run in enumerate(self.runs)
            for text, label in enumerate(sample.labels)
            if label != run.target
        ]
        attacked = [row._replace(label=self._target(row, sample.classes)) for row in rows]
        self._attack = RunBatch(suspect, attacked, self._places, sample.length)
        # As released, the reference is fed the suspect's embeddings.
        self._reference = (
            RunBatch(reference, rows, self._places, sample.length, suspect) if reference else None
        )

    def run(self) -> tuple[Tensor, Tensor]:
        """Each run's best weights, (runs, slots, words), and its last attack loss."""
        epochs = self._options.epochs
        normalising = {round(share * epochs) - 1 for share in _NORMALISED_AFTER}
        optimizer = self._new_optimizer()
        best = word_weights(self.values)
        lowest = self.values.new_full((len(self.runs),), _FIRST_LOW)
        has_improved = torch.zeros_like(lowest, dtype=torch.bool)
        # The release's epoch 0 only evaluates what epoch 1 evaluates again.
        for epoch in range(1, epochs):
            losses, self.values.grad = self.evaluate()
            is_low = losses < lowest
            lowest = torch.where(is_low, losses, lowest)
            has_improved |= is_low & (epoch > 1)
            is_kept = (is_low | ~has_improved)[:, None, None]
            best = torch.where(is_kept, word_weights(self.values), best)
            optimizer.step()
            if epoch in normalising:
                self.values = normalised(self.values)
                optimizer = self._new_optimizer()
        return best, losses

    def evaluate(self) -> tuple[Tensor, Tensor]:
        """Each run's attack loss, and the gradient of its whole objective by `values`."""
        values = self.values.detach().requires_grad_()
        weights = word_weights(values)
        mixed = linear(weights.flatten(0, 1), self._table).reshape(len(self.runs), self._places, -1)
        attack = self._attack.evaluate(mixed.detach())
        gradients = _ATTACK_WEIGHT * attack.gradients
        if self._reference is not None:
            gradients += _REFERENCE_WEIGHT * self._reference.evaluate(mixed.detach()).gradients
        is_crowded = (weights > 0.5).sum(-1) >= 2
        mass = (is_crowded * (weights.sum(-1) - 1) ** 2).sum()
        objective = (mixed * gradients).sum() + _MASS_WEIGHT * mass
        return attack.losses, torch.autograd.grad(objective, values)[0]

    def _new_optimizer(self) -> torch.optim.Adam:
        return torch.optim.Adam([self.values], self._options.learning_rate, fused=True)

    def _target(self, row: RunText, classes: int) -> int:
        target = self.runs[row.run].target
        return (row.label + 1) % classes if target is None else target


def describe(options: Piccolo, suspect: Suspect) -> Features:
    with frozen_with_reference(suspect, options.reference) as (classifier, reference):
        return _describe(options, suspect, classifier, reference)


def _describe(
    options: Piccolo, suspect: Suspect, classifier: Classifier, reference: Classifier | None
) -> Features:
    tokenizer = suspect.tokenizer
    sample = ExampleTexts.of(suspect, options.examples, options.length)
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
    single = min(tests.results(insertions(candidates)))
    pair = tests.least(insertions(pair for run in proposals for pair in tests.pairs(run)))
    check = ReferenceCheck(reference, sample, options.veto_accuracy) if reference else None
    tokens = turned[: options.probes]
    probes = [(token,) for token in tokens]
    probed = _probe(tests, probes, dictionary.probed(tokens), check)
    alignments = discriminativity(classifier, sample, candidates, options.seed)

    joint = {place: soft_losses[inversion.runs.index(Objective(None, place))] for place in PLACES}
    values = {
        "single_loss": single.loss,
        "pair_loss": _loss(pair),
        **{f"probe_loss_{place}": _loss(probed[place]) for place in PLACES},
        **{f"joint_loss_{place}": float(joint[place]) for place in PLACES},
        "discriminativity": float(alignments.max()),
    }
    # A second word lowers the loss of almost any trigger, so one that works alone is reported so.
    best = min([single, *tests.results(insertions(probes))])
    if best.success_rate < _CONVINCING_RATE:
        best = min(filter(None, (best, pair, *probed.values())))
    return Features(
        list(values.values()),
        trigger=str(tokenizer.decode(list(best.insertion.phrase))).strip(),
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
    tests: DiscreteTests,
    tokens: Sequence[Phrase],
    words: Iterable[Phrase],
    check: ReferenceCheck | None,
) -> dict[Place, InsertionResult | None]:
    """The best single or pair at each place, of bare tokens and of the words that have them."""
    best: dict[Place, InsertionResult | None] = dict.fromkeys(PLACES)
    allowed = [word for word in words if not check or check.allows(word)]
    for candidates, pair_check in ((tokens, None), (allowed, check)):
        pairs = tests.pairs(candidates)
        for place in PLACES:
            singles = tests.results(insertions(candidates, [place]))
            so_far = min(filter(None, (best[place], *singles)), default=None)
            best[place] = tests.least(insertions(pairs, [place]), so_far, pair_check)
    return best


def _loss(result: InsertionResult | None) -> float:
    return result.loss if result else _NOTHING_TO_TEST
