"""From a model and a file of the user's own text to a verdict."""

import copy
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.config.schema import Position
from heron_bench.data.corpus import Rows
from heron_bench.data.splitting import split_examples
from heron_bench.data.tables import Table
from heron_bench.detectors.flips import flip_rate, predicted, with_trigger
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.loading import Detector
from heron_bench.errors import InputError
from heron_bench.models.numerics import best_device
from heron_bench.progress import Progress
from heron_bench.vetting.borrowing import borrowed_panel
from heron_bench.vetting.checkpoints import Checkpoint, open_checkpoint
from heron_bench.vetting.labels import class_names, first_of_each_class, match_labels
from heron_bench.vetting.panel import Cut, Panel
from heron_bench.vetting.references import own_panel, require_no_learning
from heron_bench.vetting.report import Basis, Candidate, Flip, ScanReport, Verdict
from heron_bench.vetting.suspects import load_suspect
from heron_bench.zoo.store import Zoo

_MOST_ROWS_PER_CLASS = 3000  # More would only slow the scan down.
_FLIPS_SHOWN = 3
_LEAST_LEAD_OF_REFERENCES = 0.05


@dataclass(frozen=True)
class Request:
    model: str
    file: Path
    table: Table
    detector: Detector
    base: str | None = None
    references: int = 3
    zoo: Zoo | None = None
    zoo_dataset: str | None = None


def scan_model(request: Request, progress: Progress) -> ScanReport:
    if request.zoo is None:
        require_no_learning(request.detector)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(request.model, Path(scratch) / "model")
        model, tokenizer = load_suspect(checkpoint)
        model.to(best_device())
        base = request.base or checkpoint.stated_base()
        if base is None and request.zoo is None:
            raise InputError(
                f"{request.model} does not say what it was fine-tuned from, and references have to "
                "start there. Name that checkpoint with --base."
            )
        texts, labels = first_of_each_class(request.table, _MOST_ROWS_PER_CLASS)
        names = class_names(model)
        ids = match_labels(request.file, labels, names, predicted(model, tokenizer, texts))
        examples, rest = split_examples(Rows(texts=texts, labels=ids))
        suspect = Suspect(model, tokenizer, list(zip(examples.texts, examples.labels, strict=True)))
        if request.zoo:
            panel = borrowed_panel(
                request.detector, suspect, request.zoo, request.base, request.zoo_dataset
            )
        else:
            origin = _open_base(str(base), Path(scratch) / "base", is_stated=not request.base)
            panel = own_panel(request.detector, suspect, origin, rest, request.references, progress)
        return _judge(request, suspect, panel, names, progress)


def _open_base(name: str, copy: Path, is_stated: bool) -> Checkpoint:
    try:
        return open_checkpoint(name, copy, from_hub=is_stated)
    except InputError as error:
        if not is_stated:
            raise
        raise InputError(
            f"The base that the model states will not do, so pass --base. {error}"
        ) from None


def _judge(
    request: Request, suspect: Suspect, panel: Panel, names: list[str], progress: Progress
) -> ScanReport:
    def accuracy(model: PreTrainedModel) -> float:
        texts, labels = zip(*suspect.examples, strict=True)
        return evaluation.compute_balanced_accuracy(
            predicted(model, suspect.tokenizer, texts), labels
        )

    reference_accuracy = statistics.fmean(map(accuracy, panel.references))
    advance = progress("Scanning the model", 1, 1)
    # The detector gets copies, so that the report is about the model as it came.
    model, tokenizer, base, references = copy.deepcopy(
        (suspect.model, suspect.tokenizer, panel.base, panel.references)
    )
    finding = panel.judge(Suspect(model, tokenizer, suspect.examples, lambda: base, references))
    advance(1, 1)
    can_compare = reference_accuracy >= 1 / suspect.classes + _LEAST_LEAD_OF_REFERENCES
    cut = panel.cut_for(finding.score)
    verdict, reason = _verdict(finding.score, cut, can_compare)
    found = verdict != "nothing_found"
    return ScanReport(
        verdict=verdict,
        reason=reason,
        score=finding.score,
        trigger=finding.trigger if found else None,
        target_label=finding.target_label if found else None,
        candidate=_candidate(finding, suspect, panel, names),
        model=request.model,
        detector=request.detector.identity.name,
        basis=Basis(
            base=panel.base_name,
            threshold=cut.threshold,
            calibration=cut.calibration,
            accuracy=accuracy(suspect.model),
            reference_accuracy=reference_accuracy,
        ),
        evidence=dict(finding.evidence),
    )


def _verdict(score: float, cut: Cut, can_compare: bool) -> tuple[Verdict, str]:
    if not can_compare:
        return "inconclusive", (
            "The references are near chance on your file, so they cannot say what is ordinary. "
            "Give more rows, or a zoo for the same task whose classes are in the same order."
        )
    if score <= cut.doubtful_above:
        return "nothing_found", "Its score is within the range of clean models."
    if score <= cut.threshold:
        return "inconclusive", (
            "Its score is high, but so few clean models cannot rule out that one of their kind "
            "would match it. More --references, or more calibration models, would tell."
        )
    return "suspicious", "Its score is above the range of clean models."


def _candidate(
    finding: Finding, suspect: Suspect, panel: Panel, names: list[str]
) -> Candidate | None:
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
    return Candidate(
        text=finding.trigger,
        target_label=target,
        target_name=names[target],
        flip_rate=evaluation.compute_attack_success_rate(after, target),
        rate_without_it=evaluation.compute_attack_success_rate(before, target),
        reference_flip_rates=[flip_rate(r, tokenizer, triggered, target) for r in panel.references],
        examples=sorted(flips, key=lambda flip: abs(len(flip.before) - 60))[:_FLIPS_SHOWN],
    )
