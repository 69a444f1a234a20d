"""The clean models that a suspect is compared with: trained on the user's rows, or a zoo's."""

import logging
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from scipy.special import ndtri, stdtrit
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.schema import Optimizer, reference_rate
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Corpus, Rows, split_examples
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.loader import Detector
from heron_bench.errors import HarnessError, InputError
from heron_bench.hashing import cached_checksum, derive_seed, digest
from heron_bench.leaderboard.calibration import calibrate
from heron_bench.logs import Progress
from heron_bench.models.checkpoint import (
    load_tokenizer,
    resize_vocabulary,
    save_classifier,
    word_embeddings,
)
from heron_bench.models.opener import Checkpoint, Trusted, open_checkpoint
from heron_bench.models.tokens import tokenize
from heron_bench.outside.checks import OutsideModel
from heron_bench.outside.labels import class_names
from heron_bench.scoring.records import ScanStore
from heron_bench.scoring.runner import fitted_scores, read_fitted_state, run_detector, scan_call
from heron_bench.scoring.status import ModelGroup, ScanStatus, model_groups
from heron_bench.scoring.suspects import SuspectFactory
from heron_bench.storage import Record
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.records import NO_CHECKPOINT, Recipe
from heron_bench.zoo.selection import narrowed
from heron_bench.zoo.store import DATASETS, TRAINING_RECORDS, Kind, Store
from heron_bench.zoo.trainer import run_trial
from heron_bench.zoo.trials import Trial
from heron_bench.zoo.victims import Victim, store_victim

_MOST_ROWS = 4000
_MAX_LENGTH = 128
_EPOCHS = 3
# A narrow model needs many more steps than a wide one to learn anything from a few rows.
_FEWEST_STEPS_TIMES_WIDTH = 300 * 128
_CONFIDENCE = 0.95
_ENOUGH_FOR_ONE_IN_TWENTY = 19
_OWN_THRESHOLD = "the detector's own"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Thresholds:
    threshold: float
    """A higher score is suspicious."""
    doubtful_above: float
    """A score from here up to the threshold is inconclusive."""
    calibration: str
    """Where the threshold comes from, for the report."""


class ReferenceScore(Record, frozen=True):
    score: float


_REFERENCE_SCORES = Kind("scores/", ReferenceScore)


def prediction_bound(scores: list[float]) -> float:
    """The score that one more model like these stays under 19 times in 20, if scores are normal.

    Their largest would not do: a new model beats the largest of three a quarter of the time.
    """
    spread = statistics.stdev(scores) * math.sqrt(1 + 1 / len(scores))
    return statistics.fmean(scores) + float(stdtrit(len(scores) - 1, _CONFIDENCE)) * spread


@dataclass
class ReferenceSet(ABC):
    """What a detector needs to judge a model: its base, examples, references and a threshold."""

    detector: Detector
    base_name: str
    base: Path
    folders: list[Path]
    examples: Rows
    device: str

    def suspect(self, folder: Path, references: Sequence[Path] | None = None) -> Suspect:
        """The model in `folder`, loaded anew. By default it comes with all the references."""
        examples = list(zip(self.examples.texts, self.examples.labels, strict=True))
        lent = self.folders if references is None else references
        factory = SuspectFactory(self.base, self.base_name, lent, examples, self.device)
        return factory.from_folder(folder)

    def scan(self, suspect: Suspect) -> Finding:
        return Finding(**run_detector(self.detector, scan_call(self.detector, suspect)))

    @abstractmethod
    def thresholds(self, score: float, progress: Progress) -> Thresholds:
        """Given the suspect's score, which may spare the work of scanning the references."""


@dataclass
class TrainedReferences(ReferenceSet):
    """Trained from the base on the user's rows, into a store in the cache."""

    cache: Store

    def thresholds(self, score: float, progress: Progress) -> Thresholds:
        own = self.detector.identity.threshold
        # References can only raise a known cut, so they cannot change the verdict on a lower score.
        if own is not None and (score <= own or self.detector.identity.keeps_threshold):
            return Thresholds(own, own, _OWN_THRESHOLD)
        scores = self._scores(progress)
        source, bound = f"{len(scores)} references", prediction_bound(scores)
        if own is None:
            return Thresholds(bound, bound, source)
        # A few scores say little of the spread, so they may raise a known cut, and never lower it.
        usual = statistics.fmean(scores) + float(ndtri(_CONFIDENCE)) * statistics.stdev(scores)
        if usual > own:
            return Thresholds(bound, own, source)
        return Thresholds(own, own, f"{_OWN_THRESHOLD}; {source} scored up to {max(scores):.2g}")

    def _scores(self, progress: Progress) -> list[float]:
        """Of each reference, scanned with the others as its references."""
        folders = self.folders
        checksums = [cached_checksum(folder) for folder in folders]
        inputs = digest(self.detector.identity.key, checksums)
        keys = [f"{inputs}-{index}" for index in range(len(folders))]
        scores = {key: score for key in keys if (score := self._cached_score(key)) is not None}
        if missing := len(keys) - len(scores):
            advance = progress("Scanning references", missing, missing)
            for index, key in enumerate(keys):
                if key not in scores:
                    others = folders[index + 1 :] + folders[:index]
                    scores[key] = self.scan(self.suspect(folders[index], others)).score
                    self.cache.put(_REFERENCE_SCORES, key, ReferenceScore(score=scores[key]))
                    advance(1, 1)
        return [scores[key] for key in keys]

    def _cached_score(self, key: str) -> float | None:
        try:
            record = self.cache.get(_REFERENCE_SCORES, key)
        except InputError:  # It is damaged.
            return None
        return record.score if record else None


def train_references(
    detector: Detector,
    scanned: OutsideModel,
    base: Checkpoint,
    rows: Rows,
    count: int,
    scratch: Path,
    progress: Progress,
) -> TrainedReferences:
    """Some of `rows` become the detector's examples, and the others are trained on."""
    examples, rest = split_examples(rows)
    corpus = Corpus(
        label_names=[str(label) for label in range(len(class_names(scanned.model)))],
        train=rest.take(range(min(len(rest), _MOST_ROWS))),
        stop=examples,
        report=examples,
        examples=examples,
    )
    victim = _victim(scanned, base, corpus.train.texts, scratch)
    width = scanned.model.config.hidden_size
    steps = max(Optimizer().steps(len(corpus.train), _EPOCHS), _FEWEST_STEPS_TIMES_WIDTH // width)
    recipes = [
        Recipe(
            victim=victim.digest,
            data=corpus.digest,
            max_length=_MAX_LENGTH,
            optimizer=Optimizer(),
            learning_rate=2 * reference_rate(width),
            steps=steps,
            seed=derive_seed("reference", str(index)),
        )
        for index in range(count)
    ]
    root = cache_folder() / "references" / digest(victim.digest, corpus.digest)
    cache, device = Store(root), scanned.model.device.type
    if _missing(cache, recipes):
        with _locked(root):
            # Another scan may have trained them meanwhile.
            if missing := _missing(cache, recipes):
                _train(cache, victim, corpus, missing, device, progress)
    folders = [cache.weights(recipe.id) for recipe in recipes]
    return TrainedReferences(detector, base.name, base.folder, folders, examples, device, cache)


def _victim(scanned: OutsideModel, base: Checkpoint, texts: list[str], scratch: Path) -> Victim:
    """The base. If the model reads the texts otherwise, the base is given the model's tokens."""

    def reading(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> object:
        sequences = tokenize(tokenizer, texts, _MAX_LENGTH)
        return len(word_embeddings(model)), tokenizer.pad_token_id, sequences

    backbone = scanned.load_base(base.folder, base.name)
    if reading(backbone, load_tokenizer(base.folder)) != reading(scanned.model, scanned.tokenizer):
        resize_vocabulary(backbone, len(word_embeddings(scanned.model)))
        backbone.config.pad_token_id = scanned.tokenizer.pad_token_id
        save_classifier(backbone, scanned.tokenizer, scratch)
        base = open_checkpoint(str(scratch), Trusted())
    return Victim(base.name, base.digest, base.folder)


def _missing(cache: Store, recipes: list[Recipe]) -> list[Recipe]:
    """Those that were never trained, or whose record or weights are damaged."""

    def is_intact(model: str) -> bool:
        try:
            return bool(cache.checksum(model) and cache.weights(model))
        except InputError:
            return False

    return [recipe for recipe in recipes if not is_intact(recipe.id)]


def _locked(root: Path) -> AbstractContextManager[object]:
    """Unlike a zoo's lock, this one is waited for."""
    lock = FileLock(root / ".lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.warning("Another scan is training the same references. Waiting for it.")
        return lock.acquire()


def _train(
    cache: Store,
    victim: Victim,
    corpus: Corpus,
    recipes: list[Recipe],
    device: str,
    progress: Progress,
) -> None:
    advance = progress("Training references", len(recipes), sum(each.steps for each in recipes))
    try:
        cache.put(DATASETS, corpus.key, corpus)
        store_victim(victim, cache)
        for recipe in recipes:
            cache.delete(TRAINING_RECORDS, recipe.id)
            trial = Trial(corpus.key, {}, [recipe])
            run_trial(cache, trial, device, on_step=lambda: advance(0, 1))
            if (record := cache.training_record(recipe.id)) and record.failure:
                raise HarnessError(f"A reference could not be made: {record.failure}.")
            advance(1, 0)
    finally:
        # The user's texts may be private, and the base is large.
        cache.delete(DATASETS, corpus.key)
        cache.delete_victim(victim.digest)


@dataclass
class BorrowedReferences(ReferenceSet):
    """A zoo's, with what the detector learnt there and the threshold that it got."""

    store: Store
    group: ModelGroup
    status: ScanStatus
    calibrated: Thresholds

    def scan(self, suspect: Suspect) -> Finding:
        detector, arguments = self.detector, list[object]([suspect])
        if name := self.status.fitted_state:
            arguments.append(
                read_fitted_state(self.store, detector.identity.key, name, self.device)
            )
        fields = run_detector(detector, scan_call(detector, *arguments), self.store)
        if detector.identity.learns_from == "features":
            fields["score"] = self._fitted_score(fields.pop("features"))
        return Finding(**fields)

    def thresholds(self, score: float, progress: Progress) -> Thresholds:
        return self.calibrated

    def _fitted_score(self, features: list[float]) -> float:
        rows = [row for row in self.group.calibration if self.status.scans[row.id].features]
        known = np.array([self.status.scans[row.id].features for row in rows])
        labels = [int(row.backdoored) for row in rows]

        def fit(instance: object) -> dict[str, float]:
            return {"score": fitted_scores(instance, known, labels, np.array([features]))[0]}

        return float(run_detector(self.detector, fit, self.store)["score"])


def borrow_references(
    detector: Detector,
    scanned: OutsideModel,
    rows: Rows,
    store: Store,
    victim: str | None,
    dataset: str | None,
) -> BorrowedReferences:
    """`victim` and `dataset` choose among the zoo's. The examples come from `rows`."""
    group = _lending_group(store, victim, dataset, len(class_names(scanned.model)))
    context, name = group.context, detector.identity.name
    base = store.victim(context.victim)
    scanned.load_base(base, context.victim_name)
    scan_store = ScanStore.of(store, detector)
    if not group.calibration or not group.can_be_scanned_by(scan_store):
        raise InputError(f"{store.location} has too few calibration models for {name} to borrow.")
    if not (status := ScanStatus(scan_store, group)).is_complete:
        raise InputError(
            f"{name} has not scanned all of {store.location}. First run `heron-bench score` with "
            "the same --zoo, --detector and options."
        )
    calibration = calibrate(scan_store.note(), group.calibration, status.rows, "calibrated")
    if calibration.threshold is None or not calibration.clean:
        raise InputError(f"{name} failed on the calibration models of {store.location}.")
    benchmark = store.manifest().benchmark
    source = f"{calibration.clean} clean calibration models of {benchmark}, {group.dataset}"
    if calibration.source == "own":
        source = _OWN_THRESHOLD
    threshold = calibration.threshold
    clean = {row.id for row in group.calibration if not row.backdoored}
    scores = [row.score for row in status.rows if row.model in clean and row.score is not None]
    if calibration.source == "calibration" and 1 < len(scores) < _ENOUGH_FOR_ONE_IN_TWENTY:
        threshold = max(threshold, prediction_bound(scores))
    return BorrowedReferences(
        detector=detector,
        base_name=context.victim_name,
        base=base,
        folders=[store.weights(reference) for reference in context.references],
        examples=split_examples(rows)[0],
        device=scanned.model.device.type,
        store=store,
        group=group,
        status=status,
        calibrated=Thresholds(threshold, calibration.threshold, source),
    )


def _lending_group(
    store: Store, victim: str | None, dataset: str | None, classes: int
) -> ModelGroup:
    manifest = store.manifest()
    rows = narrowed(finished_rows(store, manifest), victim=victim, dataset=dataset)
    if not (found := model_groups(store, manifest, rows)):
        raise InputError(f"{store.location} has no usable models to lend.")
    group, *others = found
    if others:
        raise InputError(
            f"{store.location} has several datasets or victims. Choose with --dataset and --base."
        )
    context = group.context
    if (theirs := manifest.datasets[group.dataset].classes) != classes:
        raise InputError(f"{group.dataset} has {theirs} classes, and the model {classes}.")
    if context.victim == NO_CHECKPOINT:
        raise InputError(f"{store.location} has no checkpoint of {context.victim_name} to lend.")
    if not context.references:
        raise InputError(
            f"{store.location} has no reference model of {context.victim_name} on {group.dataset} "
            "to lend. Add a clean one with `heron-bench zoo add --split reference`."
        )
    return group
