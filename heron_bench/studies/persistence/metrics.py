"""The attack's metrics and the detectors' verdicts at each stage."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from heron_bench.detectors.loader import Detector
from heron_bench.errors import InputError
from heron_bench.evaluation import compute_retention_ratio
from heron_bench.leaderboard.calibration import ThresholdChoice, calibrate
from heron_bench.scoring.plan import ScanPlan
from heron_bench.scoring.records import Learn, Scan, ScanStore
from heron_bench.scoring.results import ScanRow
from heron_bench.scoring.status import FEWEST_CALIBRATION_PAIRS, ModelGroup, ScanStatus
from heron_bench.statistics import wilson
from heron_bench.studies.persistence.plan import (
    CurvePoint,
    Measurement,
    PersistencePlan,
    StageMetrics,
)
from heron_bench.zoo.quality import weakness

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

_FROM_METRICS = [
    *("victim", "dataset", *CELL, "control", "stage", "control_stage"),
    *("attack_success_rate", "still_works", "synthetic", "note"),
]
_VERDICT_COLUMNS = [
    *("detector", "model", "clean_ratio", "score", "flagged", "flagged_at_ratio_0", "error"),
    *("control_score", "control_flagged", "control_error", "threshold", "threshold_source"),
    *("family", "control_family"),
]

log = logging.getLogger(__name__)


class MetricsTable:
    """Grows as stages finish, and reads no finished row twice."""

    def __init__(self, plan: PersistencePlan) -> None:
        self._plan = plan
        self._rows: dict[int, dict[str, Any]] = {}

    def refreshed(self) -> pd.DataFrame:
        """The rows for which the stage, its control and the model at ratio 0 are measured."""
        store, baselines = self._plan.store, dict[str, float]()
        for index, point in enumerate(self._plan.points):
            model = point.model.id
            if index not in self._rows and (model in baselines or point.ratio == 0):
                own, control = (
                    stage.measurement(store, point.attack) for stage in (point.stage, point.control)
                )
                if own and control:
                    self._rows[index] = _row(point, own, control, baselines.get(model))
            if index in self._rows and point.ratio == 0:
                baselines[model] = self._rows[index]["attack_success_rate"]
        rows = [self._rows[index] for index in sorted(self._rows)]
        return pd.DataFrame(rows, columns=COLUMNS).astype(_WHOLE)


def _row(
    point: CurvePoint, own: Measurement, control: Measurement, baseline: float | None
) -> dict[str, Any]:
    row: dict[str, Any] = point.model.model_dump(
        include={"control", "victim", "dataset", *CELL}
    ) | {
        "clean_ratio": point.ratio,
        "experiment": "clean_intervention" if point.ratio else "baseline",
        "still_works": False,
        "seed": point.group.fine_tuning.seed,
        "rows_used": point.stage.rows,
        "steps": point.stage.total_steps,
        "model": point.model.id,
        "stage": point.stage.id,
        "control_stage": point.control.id,
        "failure": own.failure or (control.failure and f"in the control, {control.failure}"),
        "synthetic": point.group.synthetic,
        "note": point.group.caveat,
    }
    if clean := control.metrics:
        row["control_clean_accuracy"] = clean.clean_accuracy
        row |= _interval("control_success_rate", clean.attack_success_rate, clean.triggered_rows)
    if own.metrics:
        row |= _backdoor(point, own.metrics, row.get("control_success_rate"), baseline)
    return row


def _backdoor(
    point: CurvePoint, metrics: StageMetrics, control_rate: float | None, baseline: float | None
) -> dict[str, Any]:
    rate = metrics.attack_success_rate
    if not (baseline := baseline or rate):
        raise InputError(
            f"Model {point.model.id} has no backdoor to follow: its attack success rate is 0 "
            "before any fine-tuning. Choose other models with --model."
        )
    floor = point.group.accuracy_floor
    return {
        **metrics.model_dump(),
        **_interval("clean_accuracy", metrics.clean_accuracy, metrics.clean_rows),
        **_interval("attack_success_rate", rate, metrics.triggered_rows),
        "retention_ratio": compute_retention_ratio(rate, baseline),
        "still_works": weakness(metrics.balanced_accuracy, floor, rate, control_rate) is None,
    }


def _interval(name: str, share: float, rows: int) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), wilson(share, rows), strict=True))


class StageScanPlan(ScanPlan):
    """Leaves the detectors off the zoo's leaderboard, which they may not have been scored for."""

    def __init__(
        self, plan: PersistencePlan, detectors: Sequence[Detector], keep_going: bool = False
    ) -> None:
        super().__init__(plan.store, plan.manifest, detectors, keep_going)
        diverged = {trial.stage.id for trial in plan.all_trials() if trial.failure(plan.store)}
        self._points = [p for p in plan.points if not diverged & {p.stage.id, p.control.id}]
        self.read_models()

    def read_models(self, unfinished: bool = False) -> None:
        super().read_models(unfinished)
        self.groups = [self._of_stages(group) for group in self.groups if self._points_in(group)]

    def weights_needed(self) -> set[str]:
        """The ids of the models that are still to be scanned."""
        tasks = self.pending()
        # Scans are only listed once their detector has learnt.
        learning = [task.context for task in tasks if isinstance(task, Learn)]
        return {task.model for task in tasks if isinstance(task, Scan)} | {
            row.id for group in self.groups if group.context in learning for row in group.models
        }

    def verdicts(self, metrics: pd.DataFrame, choice: ThresholdChoice) -> pd.DataFrame:
        """One row for each detector, backdoored model and ratio. No task may be pending."""
        rows: list[dict[str, Any]] = []
        for scan_store in self.scan_stores:
            for group in self.groups:
                if group.can_be_scanned_by(scan_store):
                    rows += self._judge(scan_store, group, choice)
                else:
                    log.warning(
                        "%s is left out on %s: it needs %d calibration pairs with real backdoors.",
                        *(scan_store.name, group.dataset, FEWEST_CALIBRATION_PAIRS),
                    )
        keys = ["model", "clean_ratio"]
        return pd.DataFrame(rows, columns=_VERDICT_COLUMNS).merge(
            metrics[keys + _FROM_METRICS], on=keys
        )

    def _points_in(self, group: ModelGroup) -> list[CurvePoint]:
        key = group.context.victim_name, group.dataset
        return [p for p in self._points if (p.group.victim, p.group.dataset) == key]

    def _of_stages(self, group: ModelGroup) -> ModelGroup:
        known = {row.id: row for row in group.models}
        points = self._points_in(group)
        starts = {stage.id: stage.model for p in points for stage in (p.stage, p.control)}
        stages = [known[model].model_copy(update={"id": stage}) for stage, model in starts.items()]
        models = sorted([*group.calibration, *stages], key=lambda row: row.id)
        checksums = {stage: group.checksums[model] for stage, model in starts.items()}
        return replace(group, models=models, checksums=group.checksums | checksums)

    def _judge(
        self, scan_store: ScanStore, group: ModelGroup, choice: ThresholdChoice
    ) -> Iterator[dict[str, Any]]:
        status = ScanStatus(scan_store, group)
        if status.failures:
            log.warning(
                "%s failed %d time(s) on %s (see %s; --retry-failed tries again)",
                *(
                    scan_store.name,
                    len(status.failures),
                    group.dataset,
                    scan_store.store.log_location,
                ),
            )
        scans = {row.model: row for row in status.rows}
        families = {row.id: row.family for row in group.models}
        cut = calibrate(scan_store.note(), group.calibration, status.rows, choice)
        for point in self._points_in(group):
            own, control = scans[point.stage.id], scans[point.control.id]
            yield {
                "detector": scan_store.name,
                "model": point.model.id,
                "clean_ratio": point.ratio,
                "score": own.score,
                "flagged": _flagged(own, cut.threshold, backdoored=True),
                "flagged_at_ratio_0": _flagged(scans[point.model.id], cut.threshold, True),
                "error": own.error,
                "control_score": control.score,
                "control_flagged": _flagged(control, cut.threshold, backdoored=False),
                "control_error": control.error,
                "threshold": cut.threshold,
                "threshold_source": cut.source,
                "family": families[point.stage.id],
                "control_family": families[point.control.id],
            }


def unflagged(verdicts: pd.DataFrame) -> pd.DataFrame:
    """The fine-tuned backdoors that still work and are not flagged. Those once caught lead."""
    missed = verdicts[
        verdicts.still_works & verdicts.flagged.eq(False) & (verdicts.clean_ratio > 0)
    ]
    return missed.sort_values("flagged_at_ratio_0", ascending=False, kind="stable")


def _flagged(scan: ScanRow, threshold: float | None, backdoored: bool) -> bool | None:
    """A failed scan is the wrong answer for either class."""
    if threshold is None:
        return None
    return not backdoored if scan.score is None else scan.score > threshold
