"""From scan records to the numbers of a leaderboard."""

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
from heron_bench.errors import InputError
from heron_bench.leaderboard.calibration import DetectorCalibration, ThresholdChoice, calibrate
from heron_bench.leaderboard.groups import POOLED, SETTINGS, Group, Level, Stratum, stratify
from heron_bench.leaderboard.names import public_results
from heron_bench.reports.renderers import render_notebook
from heron_bench.reports.tables import Report
from heron_bench.reports.terminal import render_text
from heron_bench.scoring.results import DetectorNote, Results, ScanRow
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


def estimate_columns(*names: str) -> dict[str, str]:
    return {name + end: "float64" for name in names for end in ("", "_low", "_high")}


def estimate_values(*estimates: Estimate | None) -> list[float | None]:
    return [part for estimate in estimates for part in estimate or (None, None, None)]


GROUP_COLUMNS = dict.fromkeys(["victim", "dataset", "trigger", "intensity"], "str")
COLUMNS: dict[str, str] = {
    "detector": "str",
    **GROUP_COLUMNS,
    **dict.fromkeys(SETTINGS, "float64"),
    **dict.fromkeys(["backdoored", "clean", "failed"], "int64"),
    "threshold": "float64",
    "threshold_source": "str",
    **estimate_columns("detection_accuracy", "false_alarm_rate", "balanced_accuracy", "auc"),
    **dict.fromkeys(["cross_entropy", "brier", "seconds"], "float64"),
    **dict.fromkeys(["weak", "failed_implants", "backdoored_families", "clean_families"], "int64"),
    **estimate_columns("trigger_recovery"),
    **dict.fromkeys(["calibration_backdoored", "calibration_clean", "calibration_failed"], "int64"),
    "synthetic": "bool",
}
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


def group_values(stratum: Stratum, group: Group) -> list[str]:
    names = [group.trigger or POOLED, group.intensity or POOLED]
    return [stratum.victim, stratum.dataset.name, *names]


@dataclass(frozen=True)
class Grade:
    """One detector on one group. A number that cannot be measured there is None."""

    group: Group
    failed: int
    families: tuple[int, int]
    """Of the backdoored models, and of the clean ones."""
    detection: Estimate | None
    false_alarms: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    cross_entropy: float | None
    brier: float | None
    seconds: float | None
    recovery: Estimate | None


@dataclass(frozen=True)
class Entry:
    """One detector on one victim and dataset."""

    detector: str
    stratum: Stratum
    calibration: DetectorCalibration
    scans: Mapping[str, ScanRow]
    """By model id."""

    @cached_property
    def grades(self) -> list[Grade]:
        return [self.grade(group) for group in self.stratum.groups]

    @cached_property
    def recovers_triggers(self) -> bool:
        return any(scan.trigger is not None for scan in self.scans.values())

    @property
    def pooled(self) -> Grade:
        return self.grades[0]

    def at(self, level: Level) -> list[Grade]:
        return [grade for grade in self.grades if grade.group.level == level]

    def samples(self, group: Group) -> tuple[ScoreSample, ScoreSample]:
        """The scores of the group's backdoored models, and of its clean ones."""

        def sample(models: list[ModelRow], backdoored: bool) -> ScoreSample:
            families = [model.family for model in models]
            return ScoreSample.of(_scores(self.scans, models), families, backdoored=backdoored)

        return sample(group.backdoored, True), sample(group.clean, False)

    def grade(self, group: Group) -> Grade:
        backdoored, clean = self.samples(group)
        threshold, fit = self.calibration.threshold, self.calibration.fit
        detection, false_alarms = (
            statistics.flag_rate(sample, threshold) if sample and threshold is not None else None
            for sample in (backdoored, clean)
        )
        balanced = None
        if detection and false_alarms:
            balanced = statistics.balanced_accuracy(detection, false_alarms)
        scores = np.concatenate([backdoored.scores, clean.scores])
        cross_entropy = brier = None
        if fit and backdoored:
            probabilities = fit.probabilities(scores)
            labels = np.repeat([1.0, 0.0], [len(backdoored), len(clean)])
            cross_entropy = statistics.cross_entropy(probabilities, labels)
            brier = statistics.brier(probabilities, labels)
        seconds = [self.scans[model.id].seconds for model in group.backdoored + group.clean]
        return Grade(
            group,
            failed=int(np.count_nonzero(np.isinf(scores))),
            families=(backdoored.families, clean.families),
            detection=detection,
            false_alarms=false_alarms,
            balanced_accuracy=balanced,
            auc=statistics.auc(backdoored, clean) if backdoored and clean else None,
            cross_entropy=cross_entropy,
            brier=brier,
            seconds=math.fsum(seconds) / len(seconds) if seconds else None,
            recovery=self._recovery(group),
        )

    def recovered(self, model: ModelRow) -> bool:
        return holds_planted_word(model.trigger_text or "", self.scans[model.id].trigger)

    def _recovery(self, group: Group) -> Estimate | None:
        if not (self.recovers_triggers and group.inserted):
            return None
        hits = [float(self.recovered(model)) for model in group.inserted]
        families = [model.family for model in group.inserted]
        return statistics.flag_rate(ScoreSample.of(hits, families, backdoored=True), threshold=0.5)


@dataclass(frozen=True, repr=False, eq=False)
class Leaderboard:
    """Every detector's grades. It shows as its tables, in a notebook and under `print`."""

    results: Results
    threshold: ThresholdChoice
    strata: list[Stratum]
    entries: list[Entry]
    table: pd.DataFrame
    """The rows of `leaderboard.csv`."""

    def entries_on(self, stratum: Stratum) -> list[Entry]:
        return [entry for entry in self.entries if entry.stratum is stratum]

    @cached_property
    def scans(self) -> pd.DataFrame:
        """The rows of `scans.csv`: one for each detector and model that it scanned."""
        rows = list(_scan_rows(self.results, self.threshold))
        return pd.DataFrame(rows, columns=list(SCAN_COLUMNS)).astype(SCAN_COLUMNS)

    # The modules that present a leaderboard import this one, so these methods import them late.

    def publish(self, folder: str | Path | None = None) -> Path:
        """Write every format to `folder`, by default `leaderboards/<benchmark>`, and return it."""
        from heron_bench.leaderboard import formats

        path = Path(folder or formats.default_folder(self.results.study.benchmark)).expanduser()
        formats.publish(self, path)
        return path

    @cached_property
    def report(self) -> Report:
        """The tables that a terminal and a notebook show."""
        from heron_bench.leaderboard.tables import detection_report

        return detection_report(self)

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
    strata = stratify(results)
    entries = [
        entry
        for detector in results.study.detectors
        for stratum in strata
        if (entry := _enter(detector, stratum, scans[detector.name], threshold))
    ]
    rows = [_row(entry, grade) for entry in entries for grade in entry.grades]
    table = pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)
    return Leaderboard(results, threshold, strata, entries, table)


def _enter(
    detector: DetectorNote, stratum: Stratum, scans: Mapping[str, ScanRow], choice: ThresholdChoice
) -> Entry | None:
    needed = stratum.pooled.backdoored + stratum.pooled.clean + stratum.calibration
    found = {model.id: scans[model.id] for model in needed if model.id in scans}
    if needed and not found:
        return None
    if missing := [model.id for model in needed if model.id not in found]:
        raise InputError(
            f"{detector.name} has no scan of model {missing[0]} ({stratum.title}), and is not "
            "graded on part of a dataset. Run `heron-bench score` to finish its scans."
        )
    calibration = calibrate(detector, stratum.calibration, found.values(), choice)
    return Entry(detector.name, stratum, calibration, found)


def _scores(scans: Mapping[str, ScanRow], models: Sequence[ModelRow]) -> list[float | None]:
    scores = (scans[model.id].score for model in models)
    return [score if score is not None and math.isfinite(score) else None for score in scores]


def _row(entry: Entry, grade: Grade) -> list[object]:
    """In the order of COLUMNS."""
    group, calibration = grade.group, entry.calibration
    statuses = [model.status for model in group.backdoored_models]
    return [
        entry.detector,
        *group_values(entry.stratum, group),
        *map(group.setting, SETTINGS),
        *(len(group.backdoored), len(group.clean), grade.failed),
        *(calibration.threshold, calibration.source),
        *estimate_values(grade.detection, grade.false_alarms, grade.balanced_accuracy, grade.auc),
        *(grade.cross_entropy, grade.brier, grade.seconds),
        *(statuses.count("weak"), statuses.count("failed"), *grade.families),
        *estimate_values(grade.recovery),
        *(calibration.backdoored, calibration.clean, calibration.failed),
        entry.stratum.dataset.synthetic,
    ]


def _scan_rows(results: Results, choice: ThresholdChoice) -> Iterator[dict[str, object]]:
    synthetic = {dataset.name for dataset in results.study.datasets if dataset.synthetic}
    members = defaultdict(list)
    for model in sorted(results.models, key=lambda m: (m.victim, m.dataset, m.id)):
        members[model.victim, model.dataset].append(model)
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
                }
