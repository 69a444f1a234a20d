"""Word-level inversion: weights over the dictionary whose mixture flips the texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.piccolo import Piccolo
from heron_bench.detectors.piccolo.sample import PLACES, Place, Sample
from heron_bench.detectors.slots import SlottedTexts
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear

_ATTACK_WEIGHT, _REFERENCE_WEIGHT, _MASS_WEIGHT = 100.0, 0.2, 0.1
_FIRST_VALUE = -4.0
_FIRST_LOW = 10.0
_NORMALISED_AFTER = (0.15, 0.3)
"""Shares of the epochs: after epochs 14 and 29 of the released 100."""
_LEAST_WEIGHT = 1e-15
_TOKENS_IN_A_PASS = {"cpu": 1536}
_TOKENS_IN_AN_ACCELERATED_PASS = 8192


class Run(NamedTuple):
    target: int | None
    """None for the joint task, which sends each class to the next."""
    place: Place


class _Row(NamedTuple):
    """One text of one run."""

    sequence: list[int]
    start: int
    run: int
    label: int
    target: int


@dataclass(frozen=True)
class _Chunk:
    texts: SlottedTexts
    shares: Tensor
    """(runs, texts): each text's weight in its run's mean."""
    membership: Tensor
    """(texts, runs), one-hot."""
    labels: Tensor
    targets: Tensor


def word_weights(values: Tensor) -> Tensor:
    """(1 + tanh) / 2, in a form that does not round small weights to zero."""
    return torch.sigmoid(2 * values)


def normalised(values: Tensor) -> Tensor:
    """The values at which each slot's weights keep their ratios and sum to one."""
    shares = functional.logsigmoid(2 * values.double()).softmax(-1)
    return (torch.logit(shares, _LEAST_WEIGHT) / 2).to(values.dtype)


class Inversion:
    """All runs of a scan, in step. They share passes and nothing else.

    Pooling their texts lets those of like length run together, so attention sees little padding.
    """

    def __init__(
        self,
        options: Piccolo,
        suspect: Classifier,
        reference: Classifier | None,
        sample: Sample,
        words: Tensor,
    ) -> None:
        """`words` is (words, tokens): the allowed ones alone, since the rest never get weight."""
        self._options, self._suspect, self._reference = options, suspect, reference
        self._places = options.slots * words.shape[1]
        self._table = suspect.embed(words.to(suspect.device)).detach().flatten(1).T
        targets = [target for target in range(sample.classes) if set(sample.labels) - {target}]
        self.runs = [Run(target, place) for target in (*targets, None) for place in PLACES]
        self.values = self._table.new_full(
            (len(self.runs), options.slots, len(words)), _FIRST_VALUE
        )
        self._chunks = list(self._split(self._rows(sample)))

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
        mixed = linear(weights.flatten(0, 1), self._table).reshape(len(self.runs), -1)
        # Cutting the graph here frees each chunk's activations before the next one's are made.
        triggers = mixed.detach().requires_grad_()
        losses = torch.stack([self._backpropagate(chunk, triggers) for chunk in self._chunks])
        assert triggers.grad is not None
        is_crowded = (weights > 0.5).sum(-1) >= 2
        mass = (is_crowded * (weights.sum(-1) - 1) ** 2).sum()
        objective = (mixed * triggers.grad).sum() + _MASS_WEIGHT * mass
        return losses.sum(0), torch.autograd.grad(objective, values)[0]

    def _backpropagate(self, chunk: _Chunk, triggers: Tensor) -> Tensor:
        """Add to the gradient of `triggers`, and return the chunk's part of each attack loss."""

        def mean_loss(classifier: Classifier, labels: Tensor) -> Tensor:
            logits = classifier(chunk.texts.batch, embedded)
            return chunk.shares @ functional.cross_entropy(logits, labels, reduction="none")

        # Unlike indexing, a product has a gradient that CUDA sums in a fixed order.
        per_text = (chunk.membership @ triggers).unflatten(1, (self._places, -1))
        # As released, the reference is fed the suspect's embeddings.
        embedded = chunk.texts.fill(self._suspect, per_text)
        attack = mean_loss(self._suspect, chunk.targets)
        objective = _ATTACK_WEIGHT * attack
        if self._reference is not None:
            objective = objective + _REFERENCE_WEIGHT * mean_loss(self._reference, chunk.labels)
        objective.sum().backward()
        return attack.detach()

    def _new_optimizer(self) -> torch.optim.Adam:
        return torch.optim.Adam([self.values], self._options.learning_rate, fused=True)

    def _rows(self, sample: Sample) -> list[_Row]:
        rows = [
            _Row(
                *sample.with_room(text, run.place, self._places),
                run=index,
                label=label,
                target=(label + 1) % sample.classes if run.target is None else run.target,
            )
            for index, run in enumerate(self.runs)
            for text, label in enumerate(sample.labels)
            if label != run.target
        ]
        return sorted(rows, key=lambda row: len(row.sequence))

    def _split(self, rows: Sequence[_Row]) -> Iterator[_Chunk]:
        device = self._suspect.device
        sizes = torch.tensor([len(row.sequence) + self._places for row in rows])
        budget = _TOKENS_IN_A_PASS.get(device.type, _TOKENS_IN_AN_ACCELERATED_PASS)
        passes = -(-sizes.sum() // budget)
        counts = ((sizes.cumsum(0) - 1) * passes // sizes.sum()).unique(return_counts=True)[1]
        sequences, starts, *columns = zip(*rows, strict=True)
        runs, labels, targets = torch.tensor(columns, device=device)
        membership = functional.one_hot(runs).to(self._table.dtype)
        shares = (membership / membership.sum(0)).T
        for end, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True):
            part = slice(end - count, end)
            texts = SlottedTexts(
                sequences[part], starts[part], self._places, int(sizes.max()), self._suspect
            )
            yield _Chunk(texts, shares[:, part], membership[part], labels[part], targets[part])
