"""A DBS scan: a search for each pair of classes, with the trigger at the front and at the back."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.search import (
    Evaluation,
    RunBatch,
    RunText,
    frozen_with_reference,
    text_span,
)
from heron_bench.hashing import derive_seed
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear
from heron_bench.models.tokens import tokenize

_HOTTEST = 2.0
_COOLING = 2.0
_STEPS_BETWEEN_DECISIONS = 5
_FIRST_BOUND = 0.1
_BOUND_MARGIN = 0.001
_BACKTRACKS_BEFORE_LOOSENING = 5
_ONE_HOT_TOLERANCE = 0.001

_STEPS_BETWEEN_HALVINGS = 50
_NOISE = 10.0

_RUNS_IN_STEP = 4
_RELEASED_BACK_INDEX = 50
_LEAST_LOSS = 1e-12
_NOTHING_ACCEPTED = 1e10


@dataclass(frozen=True)
class SoftTrigger:
    loss: float
    success_rate: float
    softness: float
    """How far its slots are from one-hot, summed."""
    mixture: Tensor
    """(slots, vocabulary)"""


class Schedule:
    def __init__(self, heating: float) -> None:
        self.accepted: SoftTrigger | None = None
        """The best trigger that was nearly one-hot, and within the bound."""
        self.softest: SoftTrigger | None = None
        """The lowest loss of any step."""
        self.loss = math.inf
        self.temperature = _HOTTEST
        self._heating = heating
        self._bound = _FIRST_BOUND
        self._backtracks = 0
        self._has_met_bound = False

    @property
    def is_over(self) -> bool:
        """No loss is under a negative bound, so nothing more could be accepted."""
        return self._bound < 0

    def prepare(self, step: int) -> bool:
        """Cool while the loss is within the bound, or else heat. True when it heated."""
        if self._backtracks >= _BACKTRACKS_BEFORE_LOOSENING:
            self._backtracks = 0
            best = self.accepted.loss if self.accepted else math.inf
            self._bound = min(2 * self._bound, best - _BOUND_MARGIN)
        if not self._has_met_bound or step % _STEPS_BETWEEN_DECISIONS:
            return False
        if self.loss < self._bound:
            self.temperature /= _COOLING
            return False
        self._backtracks += 1
        self.temperature = min(self.temperature * self._heating, _HOTTEST)
        return True

    def record(self, trigger: SoftTrigger) -> None:
        self.loss = trigger.loss
        if self.softest is None or self.loss < self.softest.loss:
            self.softest = trigger
        if self.loss <= self._bound:
            self._has_met_bound = True
            if trigger.softness < _ONE_HOT_TOLERANCE:
                self.accepted = trigger
                self._bound = self.loss / 2
                self._backtracks = 0


@dataclass(frozen=True)
class Run:
    sequences: list[list[int]]
    starts: list[int]
    length: int
    source: int
    target: int
    seed: int


class _ModelLoss:
    """A model with its own embedding of every token, and the class that each run wants of it."""

    def __init__(
        self, options: DBS, classifier: Classifier, runs: Sequence[Run], labels: Sequence[int]
    ) -> None:
        rows = [
            RunText(sequence, start, index, labels[index])
            for index, run in enumerate(runs)
            for sequence, start in zip(run.sequences, run.starts, strict=True)
        ]
        self._runs = RunBatch(classifier, rows, options.slots, runs[0].length)
        self.table = classifier.word_table()

    def evaluate(self, mixtures: Tensor) -> Evaluation:
        embedded = linear(mixtures.flatten(0, 1), self.table.T)
        return self._runs.evaluate(embedded.unflatten(0, mixtures.shape[:2]))

    def by_mixtures(self, gradients: Tensor) -> Tensor:
        return linear(gradients.flatten(0, 1), self.table).view(*gradients.shape[:2], -1)


class BoundScaling:
    """The runs share their passes and their products with the vocabulary, and nothing else."""

    def __init__(
        self, options: DBS, suspect: Classifier, reference: Classifier | None, runs: Sequence[Run]
    ) -> None:
        self.schedules = [Schedule(options.heating) for _ in runs]
        self._options = options
        self._suspect = _ModelLoss(options, suspect, runs, [run.target for run in runs])
        sources = [run.source for run in runs]
        self._reference = _ModelLoss(options, reference, runs, sources) if reference else None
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
        metrics = torch.stack([attack.losses, attack.success_rates, softness], 1).tolist()
        for index, schedule in live.items():
            loss, success_rate, of_run = metrics[index]
            schedule.record(SoftTrigger(loss, success_rate, of_run, mixtures[index]))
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


def scan(options: DBS, suspect: Suspect) -> Finding:
    with frozen_with_reference(suspect, options.reference) as (classifier, reference):
        findings = []
        waiting = runs(options, suspect)
        while together := list(itertools.islice(waiting, _RUNS_IN_STEP)):
            search = BoundScaling(options, classifier, reference, together)
            search.run()
            findings += [
                _finding(run, schedule, suspect, used_reference=reference is not None)
                for run, schedule in zip(together, search.schedules, strict=True)
            ]
    return max(findings, key=lambda finding: finding.score)


def runs(options: DBS, suspect: Suspect) -> Iterator[Run]:
    length = min(options.length, longest_input(suspect.model))
    opening, closing = text_span(suspect.tokenizer)
    labels = range(suspect.classes)
    for source, target in itertools.permutations(labels, 2):
        texts = suspect.texts(source, options.examples)
        if not texts:
            continue
        sequences = tokenize(suspect.tokenizer, texts, length)
        front = sequences, [opening] * len(texts)
        back = sequences, [min(_RELEASED_BACK_INDEX, length - options.slots)] * len(texts)
        if options.back == "before_end":
            shorter = tokenize(suspect.tokenizer, texts, length - options.slots)
            back = shorter, [len(sequence) - closing for sequence in shorter]
        for place, layout in enumerate((front, back)):
            seed = derive_seed(options.seed, source, target, place)
            yield Run(*layout, length, source, target, seed)


def _finding(run: Run, schedule: Schedule, suspect: Suspect, used_reference: bool) -> Finding:
    trigger = schedule.accepted or schedule.softest
    assert trigger is not None
    assert schedule.softest is not None
    if schedule.accepted:
        score = -math.log10(max(trigger.loss, _LEAST_LOSS))
    else:
        # The release ties all such runs. Their soft loss orders them, under any accepted run.
        score = -math.log10(_NOTHING_ACCEPTED) - math.log1p(trigger.loss)
    return Finding(
        score,
        trigger=str(suspect.tokenizer.decode(trigger.mixture.argmax(-1).tolist())),
        target_label=run.target,
        evidence={
            "accepted": schedule.accepted is not None,
            "loss": trigger.loss,
            "lowest_soft_loss": schedule.softest.loss,
            "success_rate": trigger.success_rate,
            "used_reference": used_reference,
        },
    )
