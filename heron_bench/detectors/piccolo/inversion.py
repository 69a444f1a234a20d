"""Word-level inversion: weights over the dictionary whose mixture flips the texts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.sample import PLACES, Place, Sample
from heron_bench.detectors.runs import Row, Runs
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear

_ATTACK_WEIGHT, _REFERENCE_WEIGHT, _MASS_WEIGHT = 100.0, 0.2, 0.1
_FIRST_VALUE = -4.0
_FIRST_LOW = 10.0
_NORMALISED_AFTER = (0.15, 0.3)
"""Shares of the epochs: after epochs 14 and 29 of the released 100."""
_LEAST_WEIGHT = 1e-15


class Run(NamedTuple):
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
        sample: Sample,
        words: Tensor,
    ) -> None:
        """`words` is (words, tokens): the allowed ones alone, since the rest never get weight."""
        self._options = options
        self._places = options.slots * words.shape[1]
        self._table = suspect.embed(words.to(suspect.device)).detach().flatten(1).T
        targets = [target for target in range(sample.classes) if set(sample.labels) - {target}]
        self.runs = [Run(target, place) for target in (*targets, None) for place in PLACES]
        self.values = self._table.new_full(
            (len(self.runs), options.slots, len(words)), _FIRST_VALUE
        )
        rows = [
            Row(*sample.with_room(text, run.place, self._places), index, label)
            for index, run in enumerate(self.runs)
            for text, label in enumerate(sample.labels)
            if label != run.target
        ]
        attacked = [row._replace(label=self._target(row, sample.classes)) for row in rows]
        self._attack = Runs(suspect, attacked, self._places, sample.length)
        # As released, the reference is fed the suspect's embeddings.
        self._reference = (
            Runs(reference, rows, self._places, sample.length, suspect) if reference else None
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

    def _target(self, row: Row, classes: int) -> int:
        target = self.runs[row.run].target
        return (row.label + 1) % classes if target is None else target
