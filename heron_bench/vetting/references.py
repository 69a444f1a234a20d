"""A panel of clean models, trained on the user's own rows and cached."""

import copy
import logging
import math
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from scipy.special import ndtri, stdtrit
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.training import Optimizer, reference_rate
from heron_bench.data.corpus import Rows
from heron_bench.data.downloads import cache_folder
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.isolation import isolated
from heron_bench.detectors.loading import Detector
from heron_bench.errors import InputError
from heron_bench.models.embeddings import widened, word_embeddings
from heron_bench.models.loading import load_classifier, longest_input, new_classifier
from heron_bench.models.tokens import tokenize
from heron_bench.progress import Progress
from heron_bench.scoring.answers import finding_fields
from heron_bench.seeds import derive_seed, digest, digest_files
from heron_bench.storage import Record, atomic
from heron_bench.training.loop import Training
from heron_bench.vetting.checkpoints import Checkpoint
from heron_bench.vetting.panel import Cut, Panel
from heron_bench.vetting.suspects import load_base
from heron_bench.zoo.recipes import TRAINING_VERSION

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


def own_panel(
    detector: Detector,
    suspect: Suspect,
    base: Checkpoint,
    rows: Rows,
    count: int,
    progress: Progress,
) -> Panel:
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

    def cut_for(suspect_score: float) -> Cut:
        own = detector.identity.threshold
        # References can only raise a known cut, so they cannot change the verdict on a lower score.
        if own is not None and (suspect_score <= own or detector.identity.keeps_threshold):
            return Cut(own, own, "the detector's own")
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

    return Panel(base.name, backbone, references, judge, cut_for)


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


def _cut_from(scores: list[float], own: float | None) -> Cut:
    source = f"{len(scores)} references"
    if own is None:
        bound = prediction_bound(scores)
        return Cut(bound, bound, source)
    # A few scores say little of the spread, so they may raise a known cut, and never lower it.
    usual = statistics.fmean(scores) + float(ndtri(_CONFIDENCE)) * statistics.stdev(scores)
    if usual <= own:
        return Cut(own, own, f"the detector's own; {source} scored up to {max(scores):.2g}")
    return Cut(prediction_bound(scores), own, source)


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
