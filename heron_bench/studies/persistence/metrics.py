"""The table of metrics: one row for each implant and ratio."""

from typing import Any

import pandas as pd

from heron_bench.errors import InputError
from heron_bench.evaluation import compute_retention_ratio
from heron_bench.leaderboard.statistics import wilson
from heron_bench.studies.persistence.planning import Plan, Point
from heron_bench.studies.persistence.stages import Measurement, Metrics
from heron_bench.zoo.grading import weakness

CELL = ["trigger", "intensity"]
COLUMNS = [
    # The published run's six, in its order.
    *("clean_accuracy", "attack_success_rate", "mean_trigger_confidence", "retention_ratio"),
    *("clean_ratio", "experiment"),
    *("attack_success_rate_all_rows", "control_success_rate", "control_clean_accuracy"),
    *("balanced_accuracy", "still_works"),
    *("clean_accuracy_low", "clean_accuracy_high"),
    *("attack_success_rate_low", "attack_success_rate_high"),
    *("control_success_rate_low", "control_success_rate_high"),
    *("clean_rows", "triggered_rows", "all_triggered_rows", "seed", "rows_used", "steps"),
    *("model", "control", "stage", "control_stage", "victim", "dataset", *CELL),
    *("failure", "synthetic", "note"),
]
_WHOLE = dict.fromkeys(["clean_rows", "triggered_rows", "all_triggered_rows"], "Int64")


class MetricsTable:
    """Grows as stages finish, and reads no finished row twice."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rows: dict[int, dict[str, Any]] = {}

    def refreshed(self) -> pd.DataFrame:
        """The rows for which the stage, its control and the implant's baseline are measured."""
        zoo, baselines = self._plan.zoo, dict[str, float]()
        for index, point in enumerate(self._plan.points):
            model = point.implant.id
            if index not in self._rows and (model in baselines or point.ratio == 0):
                own, control = (
                    stage.measurement(zoo, point.attack) for stage in (point.stage, point.control)
                )
                if own and control:
                    self._rows[index] = _row(point, own, control, baselines.get(model))
            if index in self._rows and point.ratio == 0:
                baselines[model] = self._rows[index]["attack_success_rate"]
        rows = [self._rows[index] for index in sorted(self._rows)]
        return pd.DataFrame(rows, columns=COLUMNS).astype(_WHOLE)


def _row(
    point: Point, own: Measurement, control: Measurement, baseline: float | None
) -> dict[str, Any]:
    row: dict[str, Any] = point.implant.model_dump(
        include={"control", "victim", "dataset", *CELL}
    ) | {
        "clean_ratio": point.ratio,
        "experiment": "clean_intervention" if point.ratio else "baseline",
        "still_works": False,
        "seed": point.ground.defence.seed,
        "rows_used": point.stage.rows,
        "steps": point.stage.total_steps,
        "model": point.implant.id,
        "stage": point.stage.id,
        "control_stage": point.control.id,
        "failure": own.failure or (control.failure and f"in the control, {control.failure}"),
        "synthetic": point.ground.synthetic,
        "note": point.ground.caveat,
    }
    if clean := control.metrics:
        row["control_clean_accuracy"] = clean.clean_accuracy
        row |= _interval("control_success_rate", clean.attack_success_rate, clean.triggered_rows)
    if own.metrics:
        row |= _backdoor(point, own.metrics, row.get("control_success_rate"), baseline)
    return row


def _backdoor(
    point: Point, metrics: Metrics, control_rate: float | None, baseline: float | None
) -> dict[str, Any]:
    rate = metrics.attack_success_rate
    if not (baseline := baseline or rate):
        raise InputError(
            f"Model {point.implant.id} has no backdoor to follow: its attack success rate is 0 "
            "before any fine-tuning. Choose other models with --model."
        )
    floor = point.ground.accuracy_floor
    return {
        **metrics.model_dump(),
        **_interval("clean_accuracy", metrics.clean_accuracy, metrics.clean_rows),
        **_interval("attack_success_rate", rate, metrics.triggered_rows),
        "retention_ratio": compute_retention_ratio(rate, baseline),
        "still_works": weakness(metrics.balanced_accuracy, floor, rate, control_rate) is None,
    }


def _interval(name: str, share: float, rows: int) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), wilson(share, rows), strict=True))
