"""The paper's meta classifier: a random forest on five statistics of each weight tensor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt
from pydantic import NonNegativeInt

from heron_bench.detectors.interface import Suspect

if TYPE_CHECKING:
    from torch import nn


TREE_COUNTS = (50, 100, 200)
DEPTHS = (1, 2, 3, 5)
VALIDATION_SHARE = 0.2

_CHUNK = 2**15
_ONES = np.ones(_CHUNK)
_SAMPLE = 2**15
_AROUND_THE_MEDIAN = (0.49, 0.5, 0.51)


@dataclass(frozen=True)
class Meta:
    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.5

    seed: NonNegativeInt = 0

    def features(self, suspect: Suspect) -> list[float]:
        return weight_statistics(suspect.model)

    def fit(self, features: npt.NDArray[np.float64], labels: npt.NDArray[np.int64]) -> Any:
        return tuned_forest(features, labels, self.seed)


def tuned_forest(
    features: npt.NDArray[np.float64], labels: npt.NDArray[np.int64], seed: int
) -> Any:
    """Pick the smallest forest with the best accuracy on an 80/20 split, and refit it on all."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit

    forest = RandomForestClassifier(TREE_COUNTS[0], max_depth=DEPTHS[0], random_state=seed)
    if np.bincount(labels).min() < 2:
        return forest.fit(features, labels)
    held_out = max(2, round(VALIDATION_SHARE * len(labels)))
    search = GridSearchCV(
        forest,
        {"max_depth": DEPTHS, "n_estimators": TREE_COUNTS},
        # Judged by the probability, as a scan is. `predict` may round a tie the other way.
        scoring=lambda fitted, x, y: np.mean((fitted.predict_proba(x)[:, 1] > 0.5) == y),
        cv=StratifiedShuffleSplit(1, test_size=held_out, random_state=seed),
        error_score="raise",
    )
    return search.fit(features, labels).best_estimator_


def weight_statistics(model: "nn.Module") -> list[float]:
    """Each tensor's statistics, in the order of the tensors' names."""
    return [
        statistic
        for _, weight in sorted(model.named_parameters())
        for statistic in tensor_statistics(weight.detach().cpu().numpy().ravel())
    ]


def tensor_statistics(values: npt.NDArray[np.float32]) -> list[float]:
    """Minimum, maximum, median, mean and population standard deviation, in 64-bit arithmetic.

    Each chunk is read from memory once. A sample says between which values the median should lie.
    """
    sample = np.sort(values[:: len(values) // _SAMPLE | 1])
    low, centre, high = (sample[int(share * len(sample))] for share in _AROUND_THE_MEDIAN)
    # Squares lose digits only where the mean dwarfs the spread, so most tensors skip a pass.
    origin = float(centre) if abs(centre) > sample[-1] - sample[0] else 0.0
    extremes, middle = [], []
    below, total, squares = 0, 0.0, 0.0
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        extremes += [chunk.min(), chunk.max()]
        is_below = chunk < low
        below += int(np.count_nonzero(is_below))
        middle.append(chunk[np.flatnonzero((chunk <= high) > is_below)])
        deviations = chunk.astype(np.float64)
        if origin:
            deviations -= origin
        total += float(deviations @ _ONES[: len(chunk)])
        squares += float(deviations @ deviations)
    ranks = np.array([(len(values) - 1) // 2, len(values) // 2])
    near = np.concatenate(middle)
    is_near = below <= ranks[0] and ranks[1] < below + len(near)
    pair = np.sort(near)[ranks - below] if is_near else np.sort(values)[ranks]
    median = float(pair.mean(dtype=np.float64))
    shift = total / len(values)
    spread = max(squares / len(values) - shift**2, 0) ** 0.5
    return [float(np.min(extremes)), float(np.max(extremes)), median, origin + shift, spread]
