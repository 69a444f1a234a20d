"""Two detectors on the same models. Pairing can separate them where their own intervals overlap."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from heron_bench import statistics
from heron_bench.errors import InputError, suggest
from heron_bench.leaderboard.grading import (
    SUBSET_COLUMNS,
    Entry,
    Leaderboard,
    estimate_columns,
    estimate_types,
    subset_columns,
)
from heron_bench.leaderboard.groups import Subset
from heron_bench.statistics import Estimate, Floats

COLUMNS = {
    **dict.fromkeys(["first", "second"], "str"),
    **SUBSET_COLUMNS,
    **dict.fromkeys(["backdoored", "clean"], "int64"),
    **estimate_types("balanced_accuracy_difference", "auc_difference"),
    "synthetic": "bool",
}


@dataclass(frozen=True)
class Gap:
    """The first detector's result minus the second's."""

    subset: Subset
    balanced_accuracy: Estimate | None
    auc: Estimate | None


def compare(board: Leaderboard, first: str, second: str) -> pd.DataFrame:
    """`first` minus `second`, in every subset of the leaderboard that both have scanned."""
    names = [detector.name for detector in board.results.study.detectors]
    for name in (first, second):
        if name not in names:
            raise InputError(f'The leaderboard has no detector "{name}". {suggest(name, names)}')
    rows = []
    for group in board.groups:
        entries = {entry.detector: entry for entry in board.entries_on(group)}
        if first not in entries or second not in entries:
            continue
        rows += [
            {
                "first": first,
                "second": second,
                **subset_columns(group, gap.subset),
                **estimate_columns(
                    balanced_accuracy_difference=gap.balanced_accuracy, auc_difference=gap.auc
                ),
            }
            for gap in gaps(entries[first], entries[second])
        ]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


def gaps(first: Entry, second: Entry) -> Iterator[Gap]:
    """One for each subset, in order, worked out only when asked for."""
    for one, other in zip(first.grades, second.grades, strict=True):
        balanced = auc = None
        families = min(one.families)
        if one.balanced_accuracy and other.balanced_accuracy:
            draws = _balanced_draws(first, one.subset), _balanced_draws(second, one.subset)
            balanced = _paired(one.balanced_accuracy, other.balanced_accuracy, draws, families)
        if one.auc and other.auc:
            draws = _auc_draws(first, one.subset), _auc_draws(second, one.subset)
            auc = _paired(one.auc, other.auc, draws, families)
        yield Gap(one.subset, balanced, auc)


def _auc_draws(entry: Entry, subset: Subset) -> Floats:
    return statistics.auc_draws(*entry.samples(subset))


def _balanced_draws(entry: Entry, subset: Subset) -> Floats:
    threshold = entry.calibration.threshold
    assert threshold is not None
    detection, false_alarms = (
        statistics.flag_rate_draws(sample, threshold) for sample in entry.samples(subset)
    )
    return (1 + detection - false_alarms) / 2


def _paired(
    first: Estimate, second: Estimate, draws: tuple[Floats, Floats], families: int
) -> Estimate:
    varied = all(np.ptp(values) > 1e-12 for values in draws)
    correlation = float(np.corrcoef(*draws)[0, 1]) if varied else 0.0
    # A few families can agree by luck, and a correlation of 1 would leave no width. So it gets
    # the weight that Wilson's interval gives to an observed share.
    correlation = min(correlation, correlation * families / (families + statistics.Z**2))
    return statistics.difference(first, second, correlation).covering(draws[0] - draws[1])
