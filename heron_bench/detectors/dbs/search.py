"""DBS runs, in step. Each searches for tokens that send one class's texts to one target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.schedule import Schedule, Trigger
from heron_bench.detectors.runs import Evaluation, Row, Runs
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear

_STEPS_BETWEEN_HALVINGS = 50
_NOISE = 10.0


@dataclass(frozen=True)
class Run:
    sequences: list[list[int]]
    starts: list[int]
    length: int
    source: int
    target: int
    seed: int


class _Judge:
    """A model with its own embedding of every token, and the class that each run wants of it."""

    def __init__(
        self, options: DBS, classifier: Classifier, runs: Sequence[Run], labels: Sequence[int]
    ) -> None:
        rows = [
            Row(sequence, start, index, labels[index])
            for index, run in enumerate(runs)
            for sequence, start in zip(run.sequences, run.starts, strict=True)
        ]
        self._runs = Runs(classifier, rows, options.slots, runs[0].length)
        self.table = classifier.word_table()

    def evaluate(self, mixtures: Tensor) -> Evaluation:
        embedded = linear(mixtures.flatten(0, 1), self.table.T)
        return self._runs.evaluate(embedded.unflatten(0, mixtures.shape[:2]))

    def by_mixtures(self, gradients: Tensor) -> Tensor:
        return linear(gradients.flatten(0, 1), self.table).view(*gradients.shape[:2], -1)


class Search:
    """The runs share their passes and their products with the vocabulary, and nothing else."""

    def __init__(
        self, options: DBS, suspect: Classifier, reference: Classifier | None, runs: Sequence[Run]
    ) -> None:
        self.schedules = [Schedule(options.heating) for _ in runs]
        self._options = options
        self._suspect = _Judge(options, suspect, runs, [run.target for run in runs])
        sources = [run.source for run in runs]
        self._reference = _Judge(options, reference, runs, sources) if reference else None
        table = self._suspect.table
        self._logits = table.new_zeros(len(runs), options.slots, len(table))
        self._optimizer = torch.optim.Adam([self._logits], options.learning_rate, fused=True)
        self._generators = [torch.Generator(table.device).manual_seed(run.seed) for run in runs]
        self._step = 0
        self._first_reference_losses: Tensor | None = None

    def run(self) -> None:
        while self._step < self._options.steps and not all(s.is_over for s in self.schedules):
            self.step()

    def step(self) -> None:
        live = {index: each for index, each in enumerate(self.schedules) if not each.is_over}
        heated = [index for index, schedule in live.items() if schedule.prepare(self._step)]
        temperatures = self._logits.new_tensor([[[each.temperature]] for each in self.schedules])
        scaled = self._logits / temperatures
        for index in heated:
            noise = torch.empty_like(scaled[index])
            scaled[index] += noise.uniform_(0, _NOISE, generator=self._generators[index])
        mixtures = scaled.softmax(-1)
        softness = (1 - mixtures.amax(-1)).sum(-1)
        attack = self._suspect.evaluate(mixtures)
        self._update(mixtures, self._gradient(mixtures, attack), temperatures)
        figures = torch.stack([attack.losses, attack.success_rates, softness], 1).tolist()
        for index, schedule in live.items():
            loss, success_rate, of_run = figures[index]
            schedule.judge(Trigger(loss, success_rate, of_run, mixtures[index]))
        self._step += 1

    def _gradient(self, mixtures: Tensor, attack: Evaluation) -> Tensor:
        """The reference counts as far as it does worse on the true label than at the first step."""
        gradient = self._suspect.by_mixtures(attack.gradients)
        if self._reference is None:
            return gradient
        clean = self._reference.evaluate(mixtures)
        if self._first_reference_losses is None:
            self._first_reference_losses = clean.losses
        is_worse = clean.losses > self._first_reference_losses
        return gradient.add_(self._reference.by_mixtures(clean.gradients * is_worse[:, None, None]))

    def _update(self, mixtures: Tensor, gradient: Tensor, temperatures: Tensor) -> None:
        # The softmax's own backward pass, in place: these tensors are the size of the vocabulary.
        gradient *= mixtures
        gradient.addcmul_(mixtures, gradient.sum(-1, keepdim=True), value=-1)
        self._logits.grad = gradient.div_(temperatures)
        halvings = self._step // _STEPS_BETWEEN_HALVINGS
        self._optimizer.param_groups[0]["lr"] = self._options.learning_rate / 2**halvings
        self._optimizer.step()
