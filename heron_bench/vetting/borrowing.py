"""A panel lent by a zoo: its victim, its references, and a detector's calibration on it."""

from collections.abc import Callable

import numpy as np

from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.isolation import isolated
from heron_bench.detectors.loading import Detector
from heron_bench.errors import InputError
from heron_bench.leaderboard.calibration import calibrate
from heron_bench.models.embeddings import widened
from heron_bench.models.loading import load_classifier
from heron_bench.scoring.answers import feature_fields, fitted_scores
from heron_bench.scoring.ledger import Field, Ledger, fields
from heron_bench.scoring.performing import read_lesson
from heron_bench.scoring.records import Shelf
from heron_bench.studies.choosing import narrowed
from heron_bench.vetting.panel import Cut, Panel
from heron_bench.vetting.references import plain_judge, prediction_bound
from heron_bench.vetting.suspects import load_base
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.records import NO_CHECKPOINT
from heron_bench.zoo.store import Zoo

_ENOUGH_FOR_ONE_IN_TWENTY = 19


def borrowed_panel(
    detector: Detector, suspect: Suspect, zoo: Zoo, victim: str | None, dataset: str | None
) -> Panel:
    manifest = zoo.manifest()
    rows = narrowed(finished_rows(zoo, manifest), victim=victim, dataset=dataset)
    if not (found := fields(zoo, manifest, rows)):
        raise InputError(f"{zoo.root} has no usable models to lend.")
    field, *others = found
    if others:
        raise InputError(
            f"{zoo.root} has several datasets or victims. Choose with --dataset and --base."
        )
    setting, name = field.setting, detector.identity.name
    if (classes := manifest.datasets[field.dataset].classes) != suspect.classes:
        raise InputError(f"{field.dataset} has {classes} classes, and the model {suspect.classes}.")
    if setting.victim == NO_CHECKPOINT:
        raise InputError(f"{zoo.root} has no checkpoint of {setting.victim_name} to lend.")
    if not setting.references:
        raise InputError(
            f"{zoo.root} has no reference model of {setting.victim_name} on {field.dataset} to "
            "lend. Add a clean one with `heron-bench zoo add --split reference`."
        )
    folders = [zoo.weights(reference) for reference in setting.references]
    base = load_base(
        zoo.victim(setting.victim), setting.victim_name, suspect.model, suspect.tokenizer
    )
    shelf = Shelf.of(zoo, detector)
    if not field.calibration or not field.suits(shelf):
        raise InputError(f"{zoo.root} has too few calibration models for {name} to borrow.")
    if not (ledger := Ledger(shelf, field)).is_complete:
        raise InputError(
            f"{name} has not scanned all of {zoo.root}. First run `heron-bench score` with the "
            "same --zoo, --detector and options."
        )
    calibration = calibrate(shelf.note(), field.calibration, ledger.rows, "calibrated")
    if calibration.threshold is None or not calibration.clean:
        raise InputError(f"{name} failed on the calibration models of {zoo.root}.")
    references = [widened(load_classifier(path), suspect.model) for path in folders]
    judge: Callable[[Suspect], Finding]
    if detector.identity.learns_from == "features":
        judge = _FittedJudge(detector, ledger, field).judge
    elif ledger.lesson:
        device = str(suspect.model.device)
        judge = plain_judge(
            detector, read_lesson(zoo, detector.identity.key, ledger.lesson, device)
        )
    else:
        judge = plain_judge(detector)
    source = (
        f"{calibration.clean} clean calibration models of {manifest.benchmark}, {field.dataset}"
    )
    if calibration.source == "own":
        source = "the detector's own"
    threshold = doubtful_above = calibration.threshold
    clean = {row.id for row in field.calibration if not row.backdoored}
    scores = [row.score for row in ledger.rows if row.model in clean and row.score is not None]
    if calibration.source == "calibration" and 1 < len(scores) < _ENOUGH_FOR_ONE_IN_TWENTY:
        threshold = max(threshold, prediction_bound(scores))
    cut = Cut(threshold, doubtful_above, source)
    return Panel(setting.victim_name, base, references, judge, lambda _: cut)


class _FittedJudge:
    def __init__(self, detector: Detector, ledger: Ledger, field: Field) -> None:
        records = [(ledger.scans[row.id], row) for row in field.calibration]
        self._features = np.array([record.features for record, _ in records if record.features])
        self._labels = [int(row.backdoored) for record, row in records if record.features]
        self._detector = detector

    def judge(self, suspect: Suspect) -> Finding:
        with isolated():
            found = feature_fields(self._detector.create().features(suspect))
        with isolated():
            unknown = np.array([found.pop("features")])
            (score,) = fitted_scores(self._detector.create(), self._features, self._labels, unknown)
        return Finding(score, **found)
