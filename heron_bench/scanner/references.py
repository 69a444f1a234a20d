"""The clean models that a suspect is compared with: trained on the user's rows, or a zoo's."""

import copy
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from scipy.special import ndtri, stdtrit
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.schema import Optimizer, reference_rate
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Rows
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.loader import Detector
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed, digest, digest_files
from heron_bench.leaderboard.calibration import calibrate
from heron_bench.logs import Progress
from heron_bench.models.checkpoint import (
    load_classifier,
    longest_input,
    new_classifier,
    widened,
    word_embeddings,
)
from heron_bench.models.opener import Checkpoint
from heron_bench.models.tokens import tokenize
from heron_bench.outside.checks import load_base
from heron_bench.scoring.records import ScanStore
from heron_bench.scoring.runner import (
    feature_fields,
    finding_fields,
    fitted_scores,
    isolated,
    read_fitted_state,
)
from heron_bench.scoring.status import ModelGroup, ScanStatus, model_groups
from heron_bench.storage import Record, atomic
from heron_bench.training.loop import Training
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.records import NO_CHECKPOINT, TRAINING_VERSION
from heron_bench.zoo.selection import narrowed
from heron_bench.zoo.store import Store


@dataclass(frozen=True)
class Thresholds:
    threshold: float
    """A higher score is suspicious."""
    doubtful_above: float
    """A score from here up to the threshold is inconclusive."""
    calibration: str
    """Where the threshold comes from, for the report."""


@dataclass(frozen=True)
class ReferenceSet:
    base_name: str
    base: PreTrainedModel
    references: Sequence[PreTrainedModel]
    judge: Callable[[Suspect], Finding]
    """Runs the detector. Call it inside `isolated`."""
    cut_for: Callable[[float], Thresholds]
    """Given the suspect's score, which may spare the work of scanning the references."""


_MOST_ROWS = 4000
_MAX_LENGTH = 128
_EPOCHS = 3
# A narrow model needs many more steps than a wide one to learn anything from a few rows.
_FEWEST_STEPS_TIMES_WIDTH = 300 * 128
_STEPS_A_TICK = 5
_CONFIDENCE = 0.95

log = logging.getLogger(__name__)


class ReferenceScore(Record, frozen=True):
    score: float


def own_reference_set(
    detector: Detector,
    suspect: Suspect,
    base: Checkpoint,
    rows: Rows,
    count: int,
    progress: Progress,
) -> ReferenceSet:
    """`rows` are for training, and must be apart from the suspect's examples."""
    model, tokenizer = suspect.model, suspect.tokenizer
    backbone = load_base(base.folder, base.name, model, tokenizer)
    rows = rows.take(range(min(len(rows), _MOST_ROWS)))
    sequences = tokenize(tokenizer, rows.texts, min(_MAX_LENGTH, longest_input(model)))
    words = len(word_embeddings(model))
    key = digest(TRAINING_VERSION, base.digest, sequences, rows.labels, words)
    cache = cache_folder() / "references" / key
    folders = [cache / str(index) for index in range(count)]
    loaded = _load_intact(folders)
    if len(loaded) < count:
        with _locked(cache):
            # Another scan may have trained them meanwhile.
            loaded |= _load_intact([folder for folder in folders if folder not in loaded])
            if missing := [folder for folder in folders if folder not in loaded]:
                _train(missing, base, suspect, sequences, rows.labels, progress)
                loaded |= {folder: load_classifier(folder) for folder in missing}
    references = [widened(loaded[folder], model) for folder in folders]
    judge = plain_judge(detector)

    def cut_for(suspect_score: float) -> Thresholds:
        own = detector.identity.threshold
        # References can only raise a known cut, so they cannot change the verdict on a lower score.
        if own is not None and (suspect_score <= own or detector.identity.keeps_threshold):
            return Thresholds(own, own, "the detector's own")
        weights = [digest_files(folder.glob("*.safetensors")) for folder in folders]
        name = f"score-{digest(detector.identity.key, suspect.examples, weights)}"
        paths = [cache / f"{name}-{folder.name}.json" for folder in folders]
        if unscored := [index for index, path in enumerate(paths) if not _has_score(path)]:
            advance = progress("Scanning references", len(unscored), len(unscored))
            for index in unscored:
                clean = _as_suspect(references, index, tokenizer, suspect, backbone)
                with isolated():
                    score = judge(clean).score
                ReferenceScore(score=score).write(paths[index])
                advance(1, 1)
        return _cut_from([ReferenceScore.read(path).score for path in paths], own)

    return ReferenceSet(base.name, backbone, references, judge, cut_for)


def _load_intact(folders: list[Path]) -> dict[Path, PreTrainedModel]:
    """The cached references that can be loaded. The others are trained again."""
    loaded = {}
    for folder in filter(Path.is_dir, folders):
        with suppress(InputError):
            loaded[folder] = load_classifier(folder)
    return loaded


def _has_score(path: Path) -> bool:
    try:
        return ReferenceScore.read_if_present(path) is not None
    except InputError:
        return False


def _locked(cache: Path) -> AbstractContextManager[object]:
    lock = FileLock(cache / ".lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.warning("Another scan is training the same references. Waiting for it.")
        return lock.acquire()


def _train(
    folders: list[Path],
    base: Checkpoint,
    suspect: Suspect,
    sequences: list[list[int]],
    labels: list[int],
    progress: Progress,
) -> None:
    width = suspect.model.config.hidden_size
    steps = max(Optimizer().steps(len(labels), _EPOCHS), _FEWEST_STEPS_TIMES_WIDTH // width)
    names = [str(label) for label in range(suspect.classes)]
    advance = progress("Training references", len(folders), len(folders) * steps)
    for folder in folders:
        seed = derive_seed("reference", folder.name)
        reference = new_classifier(base.folder, suspect.tokenizer, names, seed)
        training = Training(
            widened(reference, suspect.model),
            sequences,
            labels,
            optimizer=Optimizer(),
            learning_rate=2 * reference_rate(width),
            total_steps=steps,
            seed=seed,
        )
        while (done := training.step) < steps:
            training.advance_to(min(done + _STEPS_A_TICK, steps))
            advance(0, training.step - done)
        with atomic(folder) as scratch:
            reference.save_pretrained(scratch)
        advance(1, 0)


def _cut_from(scores: list[float], own: float | None) -> Thresholds:
    source = f"{len(scores)} references"
    if own is None:
        bound = prediction_bound(scores)
        return Thresholds(bound, bound, source)
    # A few scores say little of the spread, so they may raise a known cut, and never lower it.
    usual = statistics.fmean(scores) + float(ndtri(_CONFIDENCE)) * statistics.stdev(scores)
    if usual <= own:
        return Thresholds(own, own, f"the detector's own; {source} scored up to {max(scores):.2g}")
    return Thresholds(prediction_bound(scores), own, source)


def prediction_bound(scores: list[float]) -> float:
    """The score that one more model like these stays under 19 times in 20, if scores are normal.

    Their largest would not do: a new model beats the largest of three a quarter of the time.
    """
    spread = statistics.stdev(scores) * math.sqrt(1 + 1 / len(scores))
    return statistics.fmean(scores) + float(stdtrit(len(scores) - 1, _CONFIDENCE)) * spread


def plain_judge(detector: Detector, *learned: object) -> Callable[[Suspect], Finding]:
    def judge(suspect: Suspect) -> Finding:
        return Finding(**finding_fields(detector.create().scan(suspect, *learned)))

    return judge


def require_no_learning(detector: Detector) -> None:
    if detector.identity.learns_from != "nothing" and not detector.calibration_optional:
        raise InputError(
            f"{detector.identity.name} learns from backdoored models, and a scan trains only clean "
            "ones. Lend it the calibration of a zoo that it has scored, with --zoo."
        )


def _as_suspect(
    references: list[PreTrainedModel],
    index: int,
    tokenizer: PreTrainedTokenizerBase,
    suspect: Suspect,
    backbone: PreTrainedModel,
) -> Suspect:
    """One reference, judged by the others. They are copies, since a detector may change them."""
    turned = copy.deepcopy(references[index:] + references[:index])
    return Suspect(
        turned[0],
        copy.deepcopy(tokenizer),
        suspect.examples,
        lambda: copy.deepcopy(backbone),
        turned[1:],
    )


_ENOUGH_FOR_ONE_IN_TWENTY = 19


def borrowed_reference_set(
    detector: Detector, suspect: Suspect, store: Store, victim: str | None, dataset: str | None
) -> ReferenceSet:
    manifest = store.manifest()
    rows = narrowed(finished_rows(store, manifest), victim=victim, dataset=dataset)
    if not (found := model_groups(store, manifest, rows)):
        raise InputError(f"{store.root} has no usable models to lend.")
    group, *others = found
    if others:
        raise InputError(
            f"{store.root} has several datasets or victims. Choose with --dataset and --base."
        )
    context, name = group.context, detector.identity.name
    if (classes := manifest.datasets[group.dataset].classes) != suspect.classes:
        raise InputError(f"{group.dataset} has {classes} classes, and the model {suspect.classes}.")
    if context.victim == NO_CHECKPOINT:
        raise InputError(f"{store.root} has no checkpoint of {context.victim_name} to lend.")
    if not context.references:
        raise InputError(
            f"{store.root} has no reference model of {context.victim_name} on {group.dataset} to "
            "lend. Add a clean one with `heron-bench zoo add --split reference`."
        )
    folders = [store.weights(reference) for reference in context.references]
    base = load_base(
        store.victim(context.victim), context.victim_name, suspect.model, suspect.tokenizer
    )
    scan_store = ScanStore.of(store, detector)
    if not group.calibration or not group.suits(scan_store):
        raise InputError(f"{store.root} has too few calibration models for {name} to borrow.")
    if not (status := ScanStatus(scan_store, group)).is_complete:
        raise InputError(
            f"{name} has not scanned all of {store.root}. First run `heron-bench score` with the "
            "same --zoo, --detector and options."
        )
    calibration = calibrate(scan_store.note(), group.calibration, status.rows, "calibrated")
    if calibration.threshold is None or not calibration.clean:
        raise InputError(f"{name} failed on the calibration models of {store.root}.")
    references = [widened(load_classifier(path), suspect.model) for path in folders]
    judge: Callable[[Suspect], Finding]
    if detector.identity.learns_from == "features":
        judge = _FittedJudge(detector, status, group).judge
    elif status.fitted_state:
        device = str(suspect.model.device)
        judge = plain_judge(
            detector, read_fitted_state(store, detector.identity.key, status.fitted_state, device)
        )
    else:
        judge = plain_judge(detector)
    source = (
        f"{calibration.clean} clean calibration models of {manifest.benchmark}, {group.dataset}"
    )
    if calibration.source == "own":
        source = "the detector's own"
    threshold = doubtful_above = calibration.threshold
    clean = {row.id for row in group.calibration if not row.backdoored}
    scores = [row.score for row in status.rows if row.model in clean and row.score is not None]
    if calibration.source == "calibration" and 1 < len(scores) < _ENOUGH_FOR_ONE_IN_TWENTY:
        threshold = max(threshold, prediction_bound(scores))
    cut = Thresholds(threshold, doubtful_above, source)
    return ReferenceSet(context.victim_name, base, references, judge, lambda _: cut)


class _FittedJudge:
    def __init__(self, detector: Detector, status: ScanStatus, group: ModelGroup) -> None:
        records = [(status.scans[row.id], row) for row in group.calibration]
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
