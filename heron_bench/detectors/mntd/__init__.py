"""MNTD, meta neural Trojan detection (Xu et al., IEEE S&P 2021), re-implemented."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from heron_bench.detectors.interface import Suspect

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class MNTD:
    """The defaults are the released detector's for text."""

    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.0
    """The cut that was fixed on validation models is already subtracted from each score."""

    queries: PositiveInt = 10
    query_length: PositiveInt = 10
    """Embeddings in each query."""
    hidden: PositiveInt = 20
    """Units of the network that reads the logits."""
    epochs: PositiveInt = 10
    learning_rate: PositiveFloat = 0.001
    tune_queries: bool = True
    """False leaves the queries as they were drawn."""
    memory: NonNegativeInt = 2048
    """Mebibytes of models to keep loaded while learning. The rest are read at every step."""
    seed: NonNegativeInt = 0

    def learn(self, suspects: Sequence[Suspect], labels: ArrayLike) -> dict[str, "Tensor"]:
        # Naming the detector should not cost an import of torch.
        from heron_bench.detectors.mntd.network import learn

        return learn(self, suspects, labels)

    def scan(self, suspect: Suspect, learned: Mapping[str, "Tensor"]) -> float:
        from heron_bench.detectors.mntd.network import score

        return score(learned, suspect)
