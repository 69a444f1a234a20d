"""Detectors that know nothing of backdoors, which a real one has to beat."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from heron_bench.detectors.interface import Suspect

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

# Weight decay shrinks every row by one factor, which is exact only up to rounding.
_ROUNDING = 1e-5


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


@dataclass(frozen=True)
class FreshRows:
    """Counts the word embeddings that changed in the suspect and in no known clean model."""

    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.5
    calibration_optional: ClassVar[bool] = True

    def learn(self, suspects: Sequence[Suspect], labels: Iterable[int]) -> dict[str, Tensor]:
        import torch

        changed = [
            _changed((suspect := suspects[index]).model, suspect.victim)
            for index, backdoored in enumerate(labels)
            if not backdoored
        ]
        return {"rows": torch.cat([rows.nonzero()[:, 0] for rows in changed]).unique()}

    def scan(self, suspect: Suspect, learned: dict[str, Tensor] | None = None) -> float:
        fresh = _changed(suspect.model, suspect.victim)
        for reference in suspect.references:
            fresh &= ~_changed(reference, suspect.victim)
        if learned:
            fresh[learned["rows"][learned["rows"] < len(fresh)]] = False
        return float(fresh.sum())


def _changed(model: PreTrainedModel, victim: PreTrainedModel) -> Tensor:
    """Whether each row moved by more than the decay that all of them share."""
    from heron_bench.models.checkpoint import word_embeddings

    after, before = word_embeddings(model).detach(), word_embeddings(victim).detach()
    decay = ((after * before).sum(1) / before.square().sum(1)).nanmedian()
    changed: Tensor = (after - decay * before).norm(dim=1) > _ROUNDING * before.norm(dim=1)
    return changed
