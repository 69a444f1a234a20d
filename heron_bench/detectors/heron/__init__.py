"""Heron: a detector that measures each model against itself, so that intensity cancels out."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import NonNegativeInt

from heron_bench.detectors.interface import Finding, Suspect


@dataclass(frozen=True)
class Heron:
    version: ClassVar[str] = "2.1"
    threshold: ClassVar[float] = 0.3
    """Clean models show this much by chance."""
    keeps_threshold: ClassVar[bool] = True
    """Lower scores tell how a model was trained, so calibration would set a threshold by that."""

    embeddings: bool = True
    """Try the tokens whose embeddings moved unusually far from the victim's."""
    sweep: bool = True
    """Try the whole vocabulary, by successive halving."""
    seed: NonNegativeInt = 0

    def scan(self, suspect: Suspect) -> Finding:
        # Naming the detector should not cost an import of torch.
        from heron_bench.detectors.heron.scan import scan

        return scan(self, suspect)
