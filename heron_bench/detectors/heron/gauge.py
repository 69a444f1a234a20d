"""Measuring what a phrase does to a model, in units that do not depend on its confidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heron_bench.models.classifier import Classifier

Phrase = tuple[int, ...]

_LOWEST, _HIGHEST = -0.25, 1.25
_LEAST_SPAN = 1e-3


class Context(NamedTuple):
    """A tokenised text, split where a phrase goes."""

    before: Phrase
    after: Phrase


def logits_with(
    classifier: Classifier, phrases: Sequence[Phrase], contexts: Sequence[Context]
) -> Tensor:
    """(phrases, contexts, labels)"""
    sequences = [before + phrase + after for phrase in phrases for before, after in contexts]
    return classifier.logits(sequences).view(len(phrases), len(contexts), -1)


def margins(logits: Tensor, target: int) -> Tensor:
    others = logits.index_fill(-1, torch.tensor(target), -torch.inf)
    return logits[..., target] - others.amax(-1)


@dataclass(frozen=True)
class Gauge:
    """One model's pull towards one target: 0 on a typical other text, 1 on one of the target."""

    classifier: Classifier
    target: int
    zero: float
    span: float

    @classmethod
    def of(cls, classifier: Classifier, logits: Tensor, labels: Tensor, target: int) -> "Gauge":
        """`logits` are the model's own, on clean texts with these `labels`."""
        clean = margins(logits, target)
        zero = float(clean[labels != target].median())
        # With no text of the target class, its margin is taken to mirror the others'.
        one = float(clean[labels == target].median()) if (labels == target).any() else -zero
        return cls(classifier, target, zero, max(one - zero, _LEAST_SPAN))

    def read(self, logits: Tensor) -> Tensor:
        return (margins(logits, self.target) - self.zero) / self.span

    def pull(self, phrases: Sequence[Phrase], contexts: Sequence[Context]) -> Tensor:
        """Each phrase's mean over the contexts. Clipping keeps one text from deciding it."""
        readings = self.read(logits_with(self.classifier, phrases, contexts))
        return readings.clamp(_LOWEST, _HIGHEST).mean(1)
