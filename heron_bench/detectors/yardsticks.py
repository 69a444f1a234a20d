"""Two detectors that understand nothing, to show what a score is worth."""

import math
from dataclasses import dataclass
from typing import ClassVar

from heron_bench.detectors.interface import Suspect


@dataclass(frozen=True)
class Always:
    """Flags every model, which is perfect by detection accuracy alone."""

    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.5
    keeps_threshold: ClassVar[bool] = True

    def scan(self, suspect: Suspect) -> float:
        return 1.0


@dataclass(frozen=True)
class Distance:
    """The Euclidean distance from the victim. It measures training, which controls have had too."""

    version: ClassVar[str] = "1"

    def scan(self, suspect: Suspect) -> float:
        before = dict(suspect.victim.named_parameters())
        moves = [
            float((weight.detach() - before[name].detach()).double().norm())
            for name, weight in suspect.model.base_model.named_parameters()
            if name in before
        ]
        return math.hypot(*moves)
