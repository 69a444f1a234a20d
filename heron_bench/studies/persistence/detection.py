"""Scanning stages as if they were the zoo's test models, by the same fits and thresholds."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from heron_bench.detectors.loading import Detector
from heron_bench.leaderboard.calibration import ThresholdChoice, calibrate
from heron_bench.scoring.agenda import Agenda
from heron_bench.scoring.ledger import FEWEST_CALIBRATION_PAIRS, Field, Ledger
from heron_bench.scoring.records import Shelf
from heron_bench.scoring.results import ScanRow
from heron_bench.scoring.tasks import Learn, Scan
from heron_bench.studies.persistence.metrics import CELL
from heron_bench.studies.persistence.planning import Plan, Point

_FROM_METRICS = [
    *("victim", "dataset", *CELL, "control", "stage", "control_stage"),
    *("attack_success_rate", "still_works", "synthetic", "note"),
]
_COLUMNS = [
    *("detector", "model", "clean_ratio", "score", "flagged", "flagged_at_ratio_0", "error"),
    *("control_score", "control_flagged", "control_error", "threshold", "threshold_source"),
    *("family", "control_family"),
]

log = logging.getLogger(__name__)


class StageAgenda(Agenda):
    """Leaves the detectors off the zoo's leaderboard, which they may not have been scored for."""

    def __init__(self, plan: Plan, detectors: Sequence[Detector], keep_going: bool = False) -> None:
        super().__init__(plan.zoo, detectors, keep_going)
        diverged = {trial.stage.id for trial in plan.all_trials() if trial.failure(plan.zoo)}
        self._points = [p for p in plan.points if not diverged & {p.stage.id, p.control.id}]
        self.fields = [self._of_stages(field) for field in self.fields if self._points_in(field)]

    def weights_needed(self) -> set[str]:
        """The ids of the models that are still to be scanned."""
        tasks = self.pending()
        # Scans are only listed once their detector has learnt.
        learning = [task.setting for task in tasks if isinstance(task, Learn)]
        return {task.model for task in tasks if isinstance(task, Scan)} | {
            row.id for field in self.fields if field.setting in learning for row in field.models
        }

    def verdicts(self, metrics: pd.DataFrame, choice: ThresholdChoice) -> pd.DataFrame:
        """One row for each detector, implant and ratio. No task may be pending."""
        rows: list[dict[str, Any]] = []
        for shelf in self.shelves:
            for field in self.fields:
                if field.suits(shelf):
                    rows += self._judge(shelf, field, choice)
                else:
                    log.warning(
                        "%s is left out on %s: it needs %d calibration pairs whose implants took.",
                        *(shelf.name, field.dataset, FEWEST_CALIBRATION_PAIRS),
                    )
        keys = ["model", "clean_ratio"]
        return pd.DataFrame(rows, columns=_COLUMNS).merge(metrics[keys + _FROM_METRICS], on=keys)

    def _points_in(self, field: Field) -> list[Point]:
        group = field.setting.victim_name, field.dataset
        return [p for p in self._points if (p.ground.victim, p.ground.dataset) == group]

    def _of_stages(self, field: Field) -> Field:
        known = {row.id: row for row in field.models}
        points = self._points_in(field)
        starts = {stage.id: stage.model for p in points for stage in (p.stage, p.control)}
        stages = [known[model].model_copy(update={"id": stage}) for stage, model in starts.items()]
        models = sorted([*field.calibration, *stages], key=lambda row: row.id)
        checksums = {stage: field.checksums[model] for stage, model in starts.items()}
        return replace(field, models=models, checksums=field.checksums | checksums)

    def _judge(
        self, shelf: Shelf, field: Field, choice: ThresholdChoice
    ) -> Iterator[dict[str, Any]]:
        ledger = Ledger(shelf, field)
        if ledger.failures:
            log.warning(
                "%s failed %d time(s) on %s (see %s; --retry-failed tries again)",
                *(shelf.name, len(ledger.failures), field.dataset, shelf.zoo.log_path),
            )
        scans = {row.model: row for row in ledger.rows}
        families = {row.id: row.family for row in field.models}
        cut = calibrate(shelf.note(), field.calibration, ledger.rows, choice)
        for point in self._points_in(field):
            own, control = scans[point.stage.id], scans[point.control.id]
            yield {
                "detector": shelf.name,
                "model": point.implant.id,
                "clean_ratio": point.ratio,
                "score": own.score,
                "flagged": _flagged(own, cut.threshold, backdoored=True),
                "flagged_at_ratio_0": _flagged(scans[point.implant.id], cut.threshold, True),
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
