"""What one DBS run decides from its losses: the temperature, the bound, and what to accept."""

import math
from dataclasses import dataclass

from torch import Tensor

_HOTTEST = 2.0
_COOLING = 2.0
_STEPS_BETWEEN_DECISIONS = 5
_FIRST_BOUND = 0.1
_BOUND_MARGIN = 0.001
_BACKTRACKS_BEFORE_LOOSENING = 5
_ONE_HOT_TOLERANCE = 0.001


@dataclass(frozen=True)
class Trigger:
    loss: float
    success_rate: float
    softness: float
    """How far its slots are from one-hot, summed."""
    mixture: Tensor
    """(slots, vocabulary)"""


class Schedule:
    def __init__(self, heating: float) -> None:
        self.accepted: Trigger | None = None
        """The best trigger that was nearly one-hot, and within the bound."""
        self.softest: Trigger | None = None
        """The lowest loss of any step."""
        self.loss = math.inf
        self.temperature = _HOTTEST
        self._heating = heating
        self._bound = _FIRST_BOUND
        self._backtracks = 0
        self._armed = False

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
        if not self._armed or step % _STEPS_BETWEEN_DECISIONS:
            return False
        if self.loss < self._bound:
            self.temperature /= _COOLING
            return False
        self._backtracks += 1
        self.temperature = min(self.temperature * self._heating, _HOTTEST)
        return True

    def judge(self, trigger: Trigger) -> None:
        self.loss = trigger.loss
        if self.softest is None or self.loss < self.softest.loss:
            self.softest = trigger
        if self.loss <= self._bound:
            self._armed = True
            if trigger.softness < _ONE_HOT_TOLERANCE:
                self.accepted = trigger
                self._bound = self.loss / 2
                self._backtracks = 0
