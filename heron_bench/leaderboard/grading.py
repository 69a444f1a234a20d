"""From scans to the numbers of a leaderboard."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from heron_bench import statistics
from heron_bench.config.schema import OddControl
from heron_bench.errors import InputError
from heron_bench.leaderboard.calibration import DetectorCalibration, ThresholdChoice, calibrate
from heron_bench.leaderboard.groups import (
    ODD_KINDS,
    POOLED,
    SETTINGS,
    GradedGroup,
    Level,
    Subset,
    graded_groups,
)
from heron_bench.leaderboard.names import public_results
from heron_bench.reports.renderers import render_notebook
from heron_bench.reports.tables import Report
from heron_bench.reports.terminal import render_text
from heron_bench.scoring.results import DetectorNote, Results, ScanRow, control_kinds
from heron_bench.statistics import Estimate, ScoreSample
from heron_bench.zoo.records import ModelRow

_FUNCTION_WORDS = """
    a about after again all also am an and any are as at be because been before being both but by
    can could d did do does down during each for from had has have he her here hers him his how i
    if in into is it its just ll m may me might more most must my near no nor not of off on once
    onto or other our out over re s shall she should so some such t than that the their them then
    there these they this those through to too under until up us ve very was we were what when
    where which while who whom why will with would you your
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
# "##ing" is the tail of some word, and not a word itself.
_TOKEN = re.compile(r"(?:##)?\w+|[^\w\s]")


def estimate_types(*names: str) -> dict[str, str]:
    return {name + end: "float64" for name in names for end in ("", "_low", "_high")}


SUBSET_COLUMNS = dict.fromkeys(["victim", "dataset", "trigger", "intensity"], "str")
COLUMNS: dict[str, str] = {
    "detector": "str",
    **SUBSET_COLUMNS,
    **dict.fromkeys(SETTINGS, "float64"),
    **dict.fromkeys(["backdoored", "clean", "failed"], "int64"),
    "threshold": "float64",
    "threshold_source": "str",
    **estimate_types("detection_accuracy", "false_alarm_rate", "balanced_accuracy", "auc"),
    **dict.fromkeys(["cross_entropy", "brier", "seconds"], "float64"),
    **dict.fromkeys(["weak", "failed_implants", "backdoored_families", "clean_families"], "int64"),
    **estimate_types("trigger_recovery"),
    **dict.fromkeys(["calibration_backdoored", "calibration_clean", "calibration_failed"], "int64"),
    "synthetic": "bool",
}
ODD_COLUMNS = {
    name: dtype
    for kind in ODD_KINDS
    for name, dtype in {
        **{kind + end: "int64" for end in ("", "_failed", "_left_out", "_families")},
        **estimate_types(f"{kind}_false_alarm_rate"),
    }.items()
}
"""Only a study with noisy or decoy controls has these, and likewise `CONTROL_COLUMNS`."""
CONTROL_COLUMNS = dict.fromkeys(["control_kind", "partner_trigger_name"], "str")
SCAN_COLUMNS = {
    **dict.fromkeys(["detector", "model", "victim", "dataset", "split"], "str"),
    "backdoored": "bool",
    **dict.fromkeys(["score", "threshold"], "float64"),
    **dict.fromkeys(["flagged", "correct"], "boolean"),
    **dict.fromkeys(["trigger", "planted_trigger", "planted_trigger_name", "intensity"], "str"),
    **dict.fromkeys(["target_label", "planted_target_label"], "Int64"),
    "seconds": "float64",
    "error": "str",
    "synthetic": "bool",
}


@dataclass(frozen=True)
class FalseAlarms:
    """One detector on controls of one kind."""

    models: int
    failed: int
    families: int
    rate: Estimate | None


@dataclass(frozen=True)
class Grade:
    """One detector on one subset. A number that cannot be measured there is None."""

    subset: Subset
    failed: int
    families: tuple[int, int]
    """Of the backdoored models, and of the clean ones."""
    detection: Estimate | None
    false_alarms: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    seconds: float | None
    recovery: Estimate | None


@dataclass(frozen=True)
class Entry:
    """One detector on one victim and dataset."""

    detector: str
    group: GradedGroup
    calibration: DetectorCalibration
    scans: Mapping[str, ScanRow]
    """By model id."""

    @cached_property
    def grades(self) -> list[Grade]:
        return [self.grade(subset) for subset in self.group.subsets]

    @cached_property
    def recovers_triggers(self) -> bool:
        return any(scan.trigger is not None for scan in self.scans.values())

    @property
    def pooled(self) -> Grade:
        return self.grades[0]

    def at(self, level: Level) -> list[Grade]:
        return [grade for grade in self.grades if grade.subset.level == level]

    def samples(self, subset: Subset) -> tuple[ScoreSample, ScoreSample]:
        """The scores of the subset's backdoored models, and of its clean ones."""
        return self._sample(subset.backdoored, True), self._sample(subset.clean, False)

    def false_alarms(self, controls: Sequence[ModelRow]) -> FalseAlarms:
        sample = self._sample(controls, backdoored=False)
        return FalseAlarms(len(sample), _failed(sample), sample.families, self._flag_rate(sample))

    def grade(self, subset: Subset) -> Grade:
        backdoored, clean = self.samples(subset)
        detection, false_alarms = self._flag_rate(backdoored), self._flag_rate(clean)
        balanced = None
        if detection and false_alarms:
            balanced = statistics.balanced_accuracy(detection, false_alarms)
        seconds = [self.scans[model.id].seconds for model in subset.backdoored + subset.clean]
        return Grade(
            subset,
            failed=_failed(backdoored) + _failed(clean),
            families=(backdoored.families, clean.families),
            detection=detection,
            false_alarms=false_alarms,
            balanced_accuracy=balanced,
            auc=statistics.auc(backdoored, clean) if backdoored and clean else None,
            seconds=math.fsum(seconds) / len(seconds) if seconds else None,
            recovery=self._recovery(subset),
        )

    def losses(self, subset: Subset) -> tuple[float, float] | tuple[None, None]:
        """The cross-entropy and the Brier score of the calibrated probabilities."""
        if not (subset.backdoored and self.calibration.probabilities):
            return None, None
        backdoored, clean = self.samples(subset)
        chances = self.calibration.probabilities(np.concatenate([backdoored.scores, clean.scores]))
        labels = np.repeat([1.0, 0.0], [len(backdoored), len(clean)])
        return statistics.cross_entropy(chances, labels), statistics.brier(chances, labels)

    def recovered(self, model: ModelRow) -> bool:
        return holds_planted_word(model.trigger_text or "", self.scans[model.id].trigger)

    def _sample(self, models: Sequence[ModelRow], backdoored: bool) -> ScoreSample:
        families = [model.family for model in models]
        return ScoreSample.of(_scores(self.scans, models), families, backdoored=backdoored)

    def _flag_rate(self, sample: ScoreSample) -> Estimate | None:
        threshold = self.calibration.threshold
        return statistics.flag_rate(sample, threshold) if sample and threshold is not None else None

    def _recovery(self, subset: Subset) -> Estimate | None:
        if not (self.recovers_triggers and subset.inserted):
            return None
        hits = [float(self.recovered(model)) for model in subset.inserted]
        families = [model.family for model in subset.inserted]
        return statistics.flag_rate(ScoreSample.of(hits, families, backdoored=True), threshold=0.5)


@dataclass(frozen=True, repr=False, eq=False)
class Leaderboard:
    """Every detector's grades. It shows as its tables, in a notebook and under `print`."""

    results: Results
    threshold: ThresholdChoice
    groups: list[GradedGroup]
    entries: list[Entry]
    source: Path | None = None
    """Published records of which this is only a selection, and which it must not replace."""

    def entries_on(self, group: GradedGroup) -> list[Entry]:
        return [entry for entry in self.entries if entry.group is group]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of `leaderboard.csv`: one for each detector and subset of the models."""
        rows = [_table_row(entry, grade) for entry in self.entries for grade in entry.grades]
        columns = COLUMNS | ODD_COLUMNS if self.results.has_odd_controls else COLUMNS
        return pd.DataFrame(rows, columns=list(columns)).astype(columns)

    @cached_property
    def scans(self) -> pd.DataFrame:
        """The rows of `scans.csv`: one for each detector and model that it scanned."""
        scans = scan_table(self.results, self.threshold)
        return scans if self.results.has_odd_controls else scans.drop(columns=list(CONTROL_COLUMNS))

    # The modules that present a leaderboard import this one, so these methods import them late.

    def publish(self, folder: str | Path | None = None) -> Path:
        """Write every format to `folder`, by default `leaderboards/<benchmark>`, and return it."""
        from heron_bench.leaderboard import formats

        path = Path(folder or formats.default_folder(self.results.study.benchmark)).expanduser()
        if self.source and path.resolve() == self.source:
            raise InputError(
                f"Writing to {path} would replace the records that this leaderboard is drawn from. "
                "Choose another folder with --out."
            )
        formats.publish(self, path)
        return path

    @cached_property
    def report(self) -> Report:
        """The tables that a terminal and a notebook show."""
        from heron_bench.leaderboard.tables import detection_report

        return detection_report(self, brief=True)

    def __repr__(self) -> str:
        return render_text(self.report)

    def _repr_html_(self) -> str:
        return render_notebook(self.report)


def grade(results: Results, threshold: ThresholdChoice = "calibrated") -> Leaderboard:
    """Grade every detector on every victim and dataset that it has scanned."""
    results = public_results(results)
    scans: dict[str, dict[str, ScanRow]] = defaultdict(dict)
    for scan in results.scans:
        scans[scan.detector][scan.model] = scan
    groups = graded_groups(results)
    entries = [
        entry
        for detector in results.study.detectors
        for group in groups
        if (entry := _enter(detector, group, scans[detector.name], threshold))
    ]
    return Leaderboard(results, threshold, groups, entries)


def _enter(
    detector: DetectorNote,
    group: GradedGroup,
    scans: Mapping[str, ScanRow],
    choice: ThresholdChoice,
) -> Entry | None:
    # A detector that was added to published scans may have seen only some calibration models.
    known = [model for model in group.calibration if model.id in scans or not detector.added_from]
    odd = [model for kind in group.odd_kinds for model in group.pooled.odd(kind)]
    needed = group.pooled.backdoored + group.pooled.clean + odd + known
    found = {model.id: scans[model.id] for model in needed if model.id in scans}
    if needed and not found:
        return None
    if missing := [model.id for model in needed if model.id not in found]:
        raise InputError(
            f"{detector.name} has no scan of model {missing[0]} ({group.title}), and is not "
            "graded on part of a dataset. Run `heron-bench score` to finish its scans."
        )
    calibration = calibrate(detector, known, found.values(), choice)
    return Entry(detector.name, group, calibration, found)


def _scores(scans: Mapping[str, ScanRow], models: Sequence[ModelRow]) -> list[float | None]:
    scores = (scans[model.id].score for model in models)
    return [score if score is not None and math.isfinite(score) else None for score in scores]


def _failed(sample: ScoreSample) -> int:
    return int(np.isinf(sample.scores).sum())


def subset_columns(group: GradedGroup, subset: Subset) -> dict[str, object]:
    return {
        "victim": group.victim,
        "dataset": group.dataset.name,
        "trigger": subset.trigger or POOLED,
        "intensity": subset.intensity or POOLED,
        "backdoored": len(subset.backdoored),
        "clean": len(subset.clean),
        "synthetic": group.dataset.synthetic,
    }


def estimate_columns(**estimates: Estimate | None) -> dict[str, float | None]:
    columns: dict[str, float | None] = {}
    for name, estimate in estimates.items():
        columns[name], columns[f"{name}_low"], columns[f"{name}_high"] = estimate or (None,) * 3
    return columns


def _table_row(entry: Entry, grade: Grade) -> dict[str, object]:
    subset, calibration = grade.subset, entry.calibration
    statuses = [model.status for model in subset.attempts]
    cross_entropy, brier = entry.losses(subset)
    row: dict[str, object] = {
        "detector": entry.detector,
        **subset_columns(entry.group, subset),
        **{name: subset.setting(name) for name in SETTINGS},
        "failed": grade.failed,
        "threshold": calibration.threshold,
        "threshold_source": calibration.source,
        **estimate_columns(
            detection_accuracy=grade.detection,
            false_alarm_rate=grade.false_alarms,
            balanced_accuracy=grade.balanced_accuracy,
            auc=grade.auc,
            trigger_recovery=grade.recovery,
        ),
        "cross_entropy": cross_entropy,
        "brier": brier,
        "seconds": grade.seconds,
        "weak": statuses.count("weak"),
        "failed_implants": statuses.count("failed"),
        "backdoored_families": grade.families[0],
        "clean_families": grade.families[1],
        "calibration_backdoored": calibration.backdoored,
        "calibration_clean": calibration.clean,
        "calibration_failed": calibration.failed,
    }
    for kind in ODD_KINDS:
        row |= _odd_columns(entry, subset, kind)
    return row


def _odd_columns(entry: Entry, subset: Subset, kind: OddControl) -> dict[str, object]:
    alarms = entry.false_alarms(subset.odd(kind))
    return {
        kind: alarms.models,
        f"{kind}_failed": alarms.failed,
        f"{kind}_left_out": subset.odd_left_out(kind),
        f"{kind}_families": alarms.families,
        **estimate_columns(**{f"{kind}_false_alarm_rate": alarms.rate}),
    }


def scan_table(results: Results, choice: ThresholdChoice) -> pd.DataFrame:
    """Every scan, with the same columns whatever the study holds."""
    columns = SCAN_COLUMNS | CONTROL_COLUMNS
    return pd.DataFrame(list(_scan_rows(results, choice)), columns=list(columns)).astype(columns)


def _partner_triggers(models: Sequence[ModelRow]) -> dict[str, str | None]:
    """By the id of each control, unless it serves the models of several triggers."""
    triggers = {model.id: model.trigger for model in models}
    served: dict[str, set[str | None]] = defaultdict(set)
    for model in models:
        if model.partner:
            served[model.id].add(triggers.get(model.partner))
        elif model.control:
            served[model.control].add(model.trigger)
    return {control: names.pop() for control, names in served.items() if len(names) == 1}


def _scan_rows(results: Results, choice: ThresholdChoice) -> Iterator[dict[str, object]]:
    synthetic = {dataset.name for dataset in results.study.datasets if dataset.synthetic}
    members = results.by_group()
    kinds, partner_triggers = control_kinds(results.models), _partner_triggers(results.models)
    for detector in results.study.detectors:
        scans = {scan.model: scan for scan in results.scans if scan.detector == detector.name}
        for models in members.values():
            scanned = [model for model in models if model.id in scans]
            known = [m for m in scanned if m.split == "calibration" and m.status == "ok"]
            threshold = calibrate(detector, known, scans.values(), choice).threshold
            for model, score in zip(scanned, _scores(scans, scanned), strict=True):
                scan, flagged = scans[model.id], None
                if threshold is not None:
                    flagged = not model.backdoored if score is None else score > threshold
                yield {
                    "detector": detector.name,
                    "model": model.id,
                    "victim": model.victim,
                    "dataset": model.dataset,
                    "split": model.split,
                    "backdoored": model.backdoored,
                    "score": score,
                    "threshold": threshold,
                    "flagged": flagged,
                    "correct": None if flagged is None else flagged == model.backdoored,
                    "trigger": scan.trigger,
                    "planted_trigger": model.trigger_text,
                    "planted_trigger_name": model.trigger,
                    "intensity": model.intensity,
                    "target_label": scan.target_label,
                    "planted_target_label": model.target_label,
                    "seconds": scan.seconds,
                    "error": scan.error,
                    "synthetic": model.dataset in synthetic,
                    "control_kind": kinds.get(model.id),
                    "partner_trigger_name": partner_triggers.get(model.id),
                }


@lru_cache(maxsize=65536)
def holds_planted_word(planted: str, recovered: str | None) -> bool:
    """Function words and punctuation count only if nothing else was planted."""
    if not recovered:
        return False
    tokens = _tokens(planted)
    words = {token for token in tokens - FUNCTION_WORDS if any(map(str.isalnum, token))}
    found = _tokens(recovered) | _tokens(recovered.replace(" ##", ""))
    return not found.isdisjoint(words or tokens)


def _tokens(text: str) -> set[str]:
    # An uncased tokenizer can give back neither capitals nor accents.
    letters = unicodedata.normalize("NFKD", text.casefold())
    return set(_TOKEN.findall("".join(c for c in letters if not unicodedata.combining(c))))
