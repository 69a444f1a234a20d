"""The paper's meta classifier: a random forest on five statistics of each weight tensor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt
from pydantic import NonNegativeInt

from heron_bench.detectors.forests import tuned_forest
from heron_bench.detectors.interface import Suspect

if TYPE_CHECKING:
    from torch import nn

_CHUNK = 2**16


@dataclass(frozen=True)
class Meta:
    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.5

    seed: NonNegativeInt = 0

    def features(self, suspect: Suspect) -> list[float]:
        return weight_statistics(suspect.model)

    def fit(self, features: npt.NDArray[np.float64], labels: npt.NDArray[np.int64]) -> Any:
        return tuned_forest(features, labels, self.seed)


def weight_statistics(model: "nn.Module") -> list[float]:
    """Each tensor's statistics, in the order of the tensors' names."""
    return [
        statistic
        for _, weight in sorted(model.named_parameters())
        for statistic in tensor_statistics(weight.detach().cpu().numpy().ravel())
    ]


def tensor_statistics(values: npt.NDArray[np.float32]) -> list[float]:
    """Minimum, maximum, median, mean and population standard deviation, in 64-bit arithmetic."""
    half = len(values) // 2
    # Selecting one rank is several times quicker than np.median, which selects two.
    ranked = np.partition(values, half)
    upper = float(ranked[half])
    lower = upper if len(values) % 2 else float(ranked[:half].max())
    mean = float(values.mean(dtype=np.float64))
    squares = 0.0
    for start in range(0, len(values), _CHUNK):
        deviations = np.subtract(values[start : start + _CHUNK], mean, dtype=np.float64)
        squares += float(deviations @ deviations)
    spread = (squares / len(values)) ** 0.5
    return [float(values.min()), float(values.max()), (lower + upper) / 2, mean, spread]
