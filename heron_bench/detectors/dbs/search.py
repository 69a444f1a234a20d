"""One DBS run: a search for tokens that send one class's texts to one target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.slots import SlottedTexts
from heron_bench.models.classifier import Classifier
from heron_bench.models.matmul import linear

_HOTTEST = 2.0
_COOLING = 2.0
_STEPS_BETWEEN_DECISIONS = 5
_STEPS_BETWEEN_HALVINGS = 50
_FIRST_BOUND = 0.1
_BOUND_MARGIN = 0.001
_BACKTRACKS_BEFORE_LOOSENING = 5
_NOISE = 10.0
_ONE_HOT_TOLERANCE = 0.001


@dataclass(frozen=True)
class Judge:
    """A model with its own embedding of every token, (width, vocabulary)."""

    classifier: Classifier
    table: Tensor

    @classmethod
    def of(cls, classifier: Classifier) -> "Judge":
        return cls(classifier, classifier.word_table().T)

    def logits(self, texts: SlottedTexts, mixture: Tensor) -> Tensor:
        return texts.logits(self.classifier, linear(mixture, self.table))


@dataclass(frozen=True)
class Trigger:
    loss: float
    tokens: list[int]
    success_rate: float


class Search:
    def __init__(
        self,
        options: DBS,
        suspect: Judge,
        reference: Judge | None,
        texts: SlottedTexts,
        source: int,
        target: int,
        seed: int,
    ) -> None:
        self.target = target
        self.accepted: Trigger | None = None
        """The best trigger that was nearly one-hot, and within the bound."""
        self.softest: Trigger | None = None
        """The lowest loss of any step, with the likeliest token of each slot."""
        self.loss = math.inf
        self._options, self._suspect, self._reference = options, suspect, reference
        self._texts = texts
        device = suspect.table.device
        self._sources = torch.full((len(texts.batch),), source, device=device)
        self._targets = torch.full_like(self._sources, target)
        self._logits = suspect.table.new_zeros(options.slots, suspect.table.shape[1])
        self._optimizer = torch.optim.Adam([self._logits], options.learning_rate, fused=True)
        self._generator = torch.Generator(device).manual_seed(seed)
        self._step = 0
        self._temperature = _HOTTEST
        self._bound = _FIRST_BOUND
        self._backtracks = 0
        self._armed = False
        self._first_reference_loss: float | None = None

    def run(self) -> None:
        # No loss is under a negative bound, so nothing more could be accepted.
        while self._step < self._options.steps and self._bound >= 0:
            self.step()

    def step(self) -> None:
        self._loosen_bound()
        backtracked = self._adjust_temperature()
        scaled = self._logits / self._temperature
        if backtracked:
            scaled += torch.empty_like(scaled).uniform_(0, _NOISE, generator=self._generator)
        mixture = scaled.softmax(-1).requires_grad_()
        logits = self._suspect.logits(self._texts, mixture)
        attack_loss = functional.cross_entropy(logits, self._targets)
        (gradient,) = torch.autograd.grad(attack_loss + self._penalty(mixture), mixture)
        self._update(mixture.detach(), gradient)
        self.loss = float(attack_loss.detach())
        self._judge(mixture.detach(), logits.detach())
        self._step += 1

    def _loosen_bound(self) -> None:
        if self._backtracks >= _BACKTRACKS_BEFORE_LOOSENING:
            self._backtracks = 0
            best = self.accepted.loss if self.accepted else math.inf
            self._bound = min(2 * self._bound, best - _BOUND_MARGIN)

    def _adjust_temperature(self) -> bool:
        """Cool while the loss is within the bound, or else heat. True when it heated."""
        if not self._armed or self._step % _STEPS_BETWEEN_DECISIONS:
            return False
        if self.loss < self._bound:
            self._temperature /= _COOLING
            return False
        self._backtracks += 1
        self._temperature = min(self._temperature * self._options.heating, _HOTTEST)
        return True

    def _penalty(self, mixture: Tensor) -> Tensor | float:
        """How much worse the reference does on the true label than at the first step."""
        if self._reference is None:
            return 0.0
        loss = functional.cross_entropy(self._reference.logits(self._texts, mixture), self._sources)
        value = float(loss.detach())
        if self._first_reference_loss is None:
            self._first_reference_loss = value
        return loss if value > self._first_reference_loss else 0.0

    def _update(self, mixture: Tensor, gradient: Tensor) -> None:
        # The softmax's own backward pass, in place: these tensors are the size of the vocabulary.
        gradient *= mixture
        gradient.addcmul_(mixture, gradient.sum(-1, keepdim=True), value=-1)
        self._logits.grad = gradient.div_(self._temperature)
        halvings = self._step // _STEPS_BETWEEN_HALVINGS
        self._optimizer.param_groups[0]["lr"] = self._options.learning_rate / 2**halvings
        self._optimizer.step()

    def _judge(self, mixture: Tensor, logits: Tensor) -> None:
        def trigger() -> Trigger:
            tokens = mixture.cpu().numpy().argmax(-1).tolist()
            return Trigger(
                self.loss, tokens, float((logits.argmax(-1) == self.target).float().mean())
            )

        if self.softest is None or self.loss < self.softest.loss:
            self.softest = trigger()
        if self.loss <= self._bound:
            self._armed = True
            if float((1 - mixture.amax(-1)).sum()) < _ONE_HOT_TOLERANCE:
                self.accepted = trigger()
                self._bound = self.loss / 2
                self._backtracks = 0
