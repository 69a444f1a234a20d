"""Several searches for a trigger's embeddings, sharing their passes through one model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.slots import SlottedTexts
from heron_bench.models.classifier import Classifier
from heron_bench.models.graphs import Graphs
from heron_bench.models.matmul import all_products_through_onednn

_MOST_TEXTS_REMEMBERED = 1000


class Row(NamedTuple):
    """One text of one run."""

    sequence: list[int]
    start: int
    """Where the slots go."""
    run: int
    label: int
    """The class that the run wants for it."""


class Evaluation(NamedTuple):
    """One entry a run in each."""

    losses: Tensor
    success_rates: Tensor
    gradients: Tensor
    """Of each run's loss, by its trigger."""


@dataclass(frozen=True)
class _Pass:
    texts: SlottedTexts
    runs: Tensor
    labels: Tensor
    shares: Tensor
    """(runs, texts): each text's weight in its run's mean."""


class Runs:
    """Pooling the runs' texts lets those of like length go together, with little padding."""

    def __init__(
        self,
        classifier: Classifier,
        rows: Sequence[Row],
        slots: int,
        length: int,
        embedder: Classifier | None = None,
    ) -> None:
        """Texts are cut to `length`, slots included. `embedder` lends its word embeddings."""
        self._graphs = Graphs(classifier)
        runs, labels = torch.tensor([(row.run, row.label) for row in rows]).T.to(classifier.device)
        membership = functional.one_hot(runs).to(classifier.model.dtype)
        shares = (membership / membership.sum(0)).T
        self._passes = []
        for part in classifier.passes([min(len(row.sequence) + slots, length) for row in rows]):
            sequences, starts, *_ = zip(*(rows[index] for index in part), strict=True)
            texts = SlottedTexts(sequences, starts, slots, length, classifier, embedder)
            if len(rows) <= _MOST_TEXTS_REMEMBERED:
                texts.remember()
            self._passes.append(_Pass(texts, runs[part], labels[part], shares[:, part]))

    def evaluate(self, triggers: Tensor) -> Evaluation:
        """`triggers` is (runs, slots, width)."""
        with all_products_through_onednn() if triggers.is_cpu else nullcontext():
            return Evaluation(*self._graphs.run(self._evaluate, triggers))

    def _evaluate(self, triggers: Tensor) -> tuple[Tensor, ...]:
        total = triggers.new_zeros(len(triggers), 2 + triggers[0].numel())
        for part in self._passes:
            embedded = triggers[part.runs].requires_grad_()
            logits = part.texts.logits(embedded)
            losses = functional.cross_entropy(logits, part.labels, reduction="none")
            (gradients,) = torch.autograd.grad(losses.sum(), embedded)
            hits = (logits.argmax(-1) == part.labels).to(losses.dtype)
            figures = torch.stack([losses.detach(), hits])
            # A product would round the losses, on a GPU's tensor cores.
            means = (figures[:, None] * part.shares).sum(-1).T
            total += torch.cat([means, part.shares @ gradients.flatten(1)], 1)
        return total[:, 0], total[:, 1], total[:, 2:].view_as(triggers)
