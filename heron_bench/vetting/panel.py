"""What a suspect is compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from heron_bench.detectors.interface import Finding, Suspect


@dataclass(frozen=True)
class Cut:
    threshold: float
    """A higher score is suspicious."""
    doubtful_above: float
    """A score from here up to the threshold is inconclusive."""
    calibration: str
    """Where the threshold comes from, for the report."""


@dataclass(frozen=True)
class Panel:
    base_name: str
    base: PreTrainedModel
    references: Sequence[PreTrainedModel]
    judge: Callable[[Suspect], Finding]
    """Runs the detector. Call it inside `isolated`."""
    cut_for: Callable[[float], Cut]
    """Given the suspect's score, which may spare the work of scanning the references."""
