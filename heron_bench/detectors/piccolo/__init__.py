"""PICCOLO (Liu et al., IEEE S&P 2022), re-implemented."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import numpy.typing as npt
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from heron_bench.detectors.interface import Features, Suspect

Numbers = npt.NDArray[np.float64]

_PROBABILITY_RANGE = (0.025, 0.975)


@dataclass(frozen=True)
class Piccolo:
    """The defaults are the released scanner's for TrojAI round 9."""

    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 0.5

    epochs: Annotated[int, Field(ge=2)] = 100
    """Of the inversion. The first makes no update."""
    slots: PositiveInt = 3
    """Words that are inverted together."""
    word_length: PositiveInt = 4
    """The most tokens in a word, and the places that each slot takes up."""
    examples: PositiveInt = 20
    """Texts of each class."""
    length: Annotated[int, Field(ge=16)] = 78
    """Tokens in a text, trigger included."""
    learning_rate: PositiveFloat = 0.5
    shortlist: NonNegativeInt = 500
    """A word must have one of this many tokens that training turned furthest. 0 allows all."""
    candidates: PositiveInt = 10
    """Words that each slot proposes for the discrete tests."""
    probes: NonNegativeInt = 10
    """Tokens that turned furthest, and are tested without any inversion."""
    reference: bool = True
    """Discourage words that also flip a clean reference model."""
    veto_accuracy: Annotated[float, Field(ge=0, le=1)] = 0.85
    """A probed word is dropped if it leaves the reference less accurate than this."""
    trees: PositiveInt = 2000
    seed: NonNegativeInt = 333

    def __post_init__(self) -> None:
        if 2 * max(self.slots, 2) * self.word_length > self.length:
            raise ValueError("slots, or a pair of words, may take up half of length at most")

    def features(self, suspect: Suspect) -> Features:
        # Naming the detector should not cost an import of torch.
        from heron_bench.detectors.piccolo.scan import describe

        return describe(self, suspect)

    def fit(self, features: Numbers, labels: npt.NDArray[np.int64]) -> Callable[[Numbers], Numbers]:
        from sklearn import config_context
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(
            self.trees, criterion="entropy", bootstrap=False, random_state=self.seed
        )
        # On so few rows, checking each tree's arguments takes longer than growing it.
        with config_context(skip_parameter_validation=True):
            forest.fit(features, labels)
        return lambda rows: np.clip(forest.predict_proba(rows)[:, 1], *_PROBABILITY_RANGE)
