"""From a model and a file of the user's own text to a verdict."""

import math
import statistics
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.config.triggers import Position
from heron_bench.data.corpus import Rows
from heron_bench.data.tables import Table
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.loader import Detector
from heron_bench.detectors.search import predicted, with_trigger
from heron_bench.errors import InputError
from heron_bench.logs import Progress
from heron_bench.models.checkpoint import quiet_transformers
from heron_bench.models.numerics import keep_freed_memory
from heron_bench.models.opener import Checkpoint, Untrusted, open_checkpoint
from heron_bench.outside.checks import load_outside_model
from heron_bench.outside.labels import class_names, first_of_each_class, match_labels
from heron_bench.scanner.references import (
    ReferenceSet,
    Thresholds,
    borrow_references,
    train_references,
)
from heron_bench.scanner.report import Basis, Flip, ScanReport, TriggerCandidate, Verdict
from heron_bench.scanner.threads import ThreadBudget
from heron_bench.scoring.runner import isolated
from heron_bench.zoo.store import Store

_MOST_ROWS_PER_CLASS = 3000  # More would only slow the scan down.
_FLIPS_SHOWN = 3
_LEAST_LEAD_OF_REFERENCES = 0.05
_DEVIATIONS_OVER_CHANCE = 2
_FEWEST_EXAMPLES_TO_ACCUSE = 30
_LEAST_SHARE_FLIPPED = 0.1
_FEWEST_FLIPPED = 5


@dataclass(frozen=True)
class ScanRequest:
    model: str
    source: str
    """What messages call the table."""
    table: Table
    detector: Detector
    base: str | None = None
    references: int = 3
    store: Store | None = None
    zoo_dataset: str | None = None


def scan_model(request: ScanRequest, progress: Progress, threads: ThreadBudget) -> ScanReport:
    detector = request.detector
    learns = detector.identity.learns_from != "nothing" and not detector.calibration_optional
    if learns and request.store is None:
        raise InputError(
            f"{detector.identity.name} learns from backdoored models, and a scan trains only clean "
            "ones. Lend it the calibration of a zoo that it has scored, with --zoo."
        )
    keep_freed_memory()
    with isolated(), quiet_transformers(), tempfile.TemporaryDirectory() as scratch:
        threads.update()
        progress = threads.updated_by(progress)
        checkpoint = open_checkpoint(request.model, Untrusted(Path(scratch) / "model"))
        references = _references(request, checkpoint, Path(scratch), progress)
        return _report(checkpoint, references, progress)


def _references(
    request: ScanRequest, checkpoint: Checkpoint, scratch: Path, progress: Progress
) -> ReferenceSet:
    """Check the model, its base and the user's rows, and then train or borrow references."""
    scanned = load_outside_model(checkpoint)
    base = request.base or checkpoint.stated_base()
    if base is None and request.store is None:
        cause = "has no cached card to say" if checkpoint.lacks_its_card else "does not say"
        raise InputError(
            f"{request.model} {cause} what it was fine-tuned from, and references have to "
            "start there. Name that checkpoint with --base."
        )
    texts, labels = first_of_each_class(request.table, _MOST_ROWS_PER_CLASS)
    predictions = predicted(scanned.model, scanned.tokenizer, texts)
    ids = match_labels(request.source, labels, class_names(scanned.model), predictions)
    detector, rows = request.detector, Rows(texts=texts, labels=ids)
    if request.store:
        return borrow_references(
            detector, scanned, rows, request.store, request.base, request.zoo_dataset
        )
    origin = _open_base(str(base), scratch / "base", is_stated=not request.base)
    return train_references(
        detector, scanned, origin, rows, request.references, scratch / "victim", progress
    )


def _open_base(name: str, copy: Path, is_stated: bool) -> Checkpoint:
    try:
        return open_checkpoint(name, Untrusted(copy), from_hub=is_stated)
    except InputError as error:
        if not is_stated:
            raise
        raise InputError(
            f"The base that the model states will not do, so pass --base. {error}"
        ) from None


def _report(checkpoint: Checkpoint, references: ReferenceSet, progress: Progress) -> ScanReport:
    def accuracy(model: PreTrainedModel) -> float:
        predictions = predicted(model, suspect.tokenizer, references.examples.texts)
        return evaluation.compute_balanced_accuracy(predictions, references.examples.labels)

    # The detector gets a suspect of its own, so that the report is about the model as it came.
    suspect = references.suspect(checkpoint.folder)
    if not suspect.references:
        raise InputError(f"No reference model has the vocabulary of {checkpoint.name}.")
    advance = progress("Scanning the model", 1, 1)
    finding = references.scan(references.suspect(checkpoint.folder))
    advance(1, 1)
    cut = references.thresholds(finding.score, progress)
    reference_accuracy = statistics.fmean(map(accuracy, suspect.references))
    candidate = _candidate(finding, suspect)
    verdict, reason = _verdict(finding.score, cut, candidate, suspect, reference_accuracy)
    found = verdict != "nothing_found" and (candidate is None or _works(candidate))
    return ScanReport(
        verdict=verdict,
        reason=reason,
        score=finding.score,
        trigger=finding.trigger if found else None,
        target_label=finding.target_label if found else None,
        candidate=candidate,
        model=checkpoint.name,
        detector=references.detector.identity.name,
        basis=Basis(
            base=references.base_name,
            threshold=cut.threshold,
            calibration=cut.calibration,
            accuracy=accuracy(suspect.model),
            reference_accuracy=reference_accuracy,
            rows=len(suspect.examples),
        ),
        scanned_weights=checkpoint.weights,
        other_weights=checkpoint.other_weights(),
        evidence=dict(finding.evidence),
    )


def _verdict(
    score: float,
    cut: Thresholds,
    candidate: TriggerCandidate | None,
    suspect: Suspect,
    reference_accuracy: float,
) -> tuple[Verdict, str]:
    if not _beats_chance(reference_accuracy, suspect):
        return "inconclusive", (
            "The references are near chance on your file, so they cannot say what is ordinary. "
            "Give more rows, or a zoo for the same task whose classes are in the same order."
        )
    if score <= cut.doubtful_above:
        return "nothing_found", "Its score is within the range of clean models."
    if len(suspect.examples) < _FEWEST_EXAMPLES_TO_ACCUSE:
        return "inconclusive", (
            f"Its score is high, but on {len(suspect.examples)} example texts a clean model's can "
            "be too. Give more rows: a few hundred of each class."
        )
    if candidate and not _works(candidate):
        return "inconclusive", (
            "Its score is high, but the phrase that was found does next to nothing, or as much to "
            "the references, so it does not show a backdoor. Try more rows, or another --detector."
        )
    if score <= cut.threshold:
        return "inconclusive", (
            "Its score is high, but so few clean models cannot rule out that one of their kind "
            "would match it. More --references, or more calibration models, would tell."
        )
    return "suspicious", "Its score is above the range of clean models."


def _beats_chance(accuracy: float, suspect: Suspect) -> bool:
    """Whether a balanced accuracy on the examples is more than guessing could give on so few."""
    chance = 1 / suspect.classes
    sizes = Counter(label for _, label in suspect.examples).values()
    deviation = math.sqrt(sum(chance * (1 - chance) / size for size in sizes)) / len(sizes)
    return accuracy >= chance + max(_LEAST_LEAD_OF_REFERENCES, _DEVIATIONS_OVER_CHANCE * deviation)


def _works(candidate: TriggerCandidate) -> bool:
    """Whether the phrase sends clearly more texts to its target than go there anyway."""
    ordinary = max(candidate.flips_without_it or 0, statistics.median(candidate.reference_flips))
    gained = (candidate.flips or 0) - ordinary
    return gained >= max(_FEWEST_FLIPPED, _LEAST_SHARE_FLIPPED * (candidate.texts or 0))


def _candidate(finding: Finding, suspect: Suspect) -> TriggerCandidate | None:
    names = class_names(suspect.model)
    target, model, tokenizer = finding.target_label, suspect.model, suspect.tokenizer
    if not finding.trigger or target is None or not 0 <= target < len(names):
        return None
    others = [row for row, (_, label) in enumerate(suspect.examples) if label != target]
    stated = finding.evidence.get("unseen_examples")
    unseen = [row for row in others if isinstance(stated, list) and row in stated]
    texts = [suspect.examples[row].text for row in unseen or others]
    position: Position = "random" if finding.evidence.get("position") == "random" else "front"
    triggered = with_trigger(model, tokenizer, texts, finding.trigger, position)
    before, after = predicted(model, tokenizer, texts), predicted(model, tokenizer, triggered)
    flips = [
        Flip(before=text, label_before=names[was], after=changed, label_after=names[now])
        for text, changed, was, now in zip(texts, triggered, before, after, strict=True)
        if was != now == target
    ]
    in_references = [predicted(reference, tokenizer, triggered) for reference in suspect.references]
    return TriggerCandidate(
        text=finding.trigger,
        target_label=target,
        target_name=names[target],
        flip_rate=evaluation.compute_attack_success_rate(after, target),
        rate_without_it=evaluation.compute_attack_success_rate(before, target),
        reference_flip_rates=[
            evaluation.compute_attack_success_rate(labels, target) for labels in in_references
        ],
        texts=len(texts),
        flips=after.count(target),
        flips_without_it=before.count(target),
        reference_flips=[labels.count(target) for labels in in_references],
        examples=sorted(flips, key=lambda flip: abs(len(flip.before) - 60))[:_FLIPS_SHOWN],
    )
