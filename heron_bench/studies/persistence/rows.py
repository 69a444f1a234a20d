"""The clean rows that a defender fine-tunes on."""

import math
import random

from heron_bench.data.corpus import Rows
from heron_bench.data.splitting import halves
from heron_bench.errors import InputError
from heron_bench.seeds import derive_seed


def makers_rows(train: Rows, separate: bool) -> Rows:
    """The rows that the backdoors were planted on."""
    return train.take(halves(train)[0]) if separate else train


def defender_rows(whole: Rows, planting: Rows, disjoint: bool, seed: int) -> list[int]:
    """Rows of `whole` in the order of use. A stage takes a prefix, so the subsets are nested.

    The attacker's rows come first, unpoisoned, as in the published protocol. `disjoint` drops them.
    """
    order = list(range(len(whole)))
    random.Random(derive_seed(seed, "defender's rows")).shuffle(order)
    planted = set(planting.texts)
    unseen = [row for row in order if whole.texts[row] not in planted]
    return unseen if disjoint else [row for row in order if whole.texts[row] in planted] + unseen


def rows_at(ratio: float, available: int, dataset: str) -> int:
    # 0.29 * 100 is a hair under 29.
    rows = math.floor(ratio * available + 1e-9)
    if ratio and not rows:
        raise InputError(
            f"--ratios has {ratio:g}, which is none of the {available:,} clean rows of {dataset}. "
            f"Raise it to {math.ceil(1e6 / available) / 1e6:g} or more."
        )
    return rows
