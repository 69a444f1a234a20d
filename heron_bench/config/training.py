"""The keys that every training run of a benchmark shares."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from heron_bench.storage import Value


def _refuse_truth_values(value: object) -> object:
    # YAML reads `yes` and `on` as true, which would otherwise count as 1.
    if isinstance(value, bool):
        raise ValueError("It must be a number")
    return value


Number = Annotated[float, BeforeValidator(_refuse_truth_values), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_refuse_truth_values)]
Count = Annotated[Whole, Field(ge=1)]
Rate = Annotated[Number, Field(gt=0, le=1)]
Epochs = Annotated[Number, Field(gt=0, le=100_000)]


def reference_rate(width: int) -> float:
    """A rate that suits clean fine-tuning: 2e-5 at BERT's width, and more when narrower."""
    return 2e-5 * 768 / width


class Optimizer(Value, frozen=True):
    batch_size: Count = 32
    weight_decay: Annotated[Number, Field(ge=0, le=1)] = 0.0
    schedule: Literal["constant", "linear"] = "constant"
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. Zero turns clipping off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic. Weights are kept and saved in float32 whatever it is."""

    def steps(self, rows: int, epochs: float) -> int:
        """The optimiser steps that `epochs` passes over `rows` rows take."""
        return max(1, round(epochs * math.ceil(rows / self.batch_size)))
