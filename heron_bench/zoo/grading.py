"""Telling real backdoors from weak ones, and the table of models that results."""

import statistics
from collections.abc import Iterable

from heron_bench.config.schema import LEAST_SUCCESS_RATE
from heron_bench.errors import InputError
from heron_bench.zoo.records import Answer, Entry, Manifest, OutsideModel
from heron_bench.zoo.rows import ModelRow
from heron_bench.zoo.store import Zoo

LEAST_LEAD_OVER_CONTROL = 0.3
# Holds even if the references learned nothing, when one constant answer would match them.
_LEAST_LEAD_OVER_CHANCE = 0.05
_ROUNDING = 1e-9


def accuracy_floor(references: Iterable[float | None], tolerance: float, classes: int) -> float:
    """The least balanced accuracy that an implant may have, given those of the references."""
    accuracies = [accuracy for accuracy in references if accuracy is not None]
    if not accuracies:
        raise InputError(
            "No reference model could be trained, so implants have no accuracy to be held to. "
            "Lower the rate, as in references: {models: 2, learning_rate: 2e-5}."
        )
    return max(statistics.fmean(accuracies) - tolerance, 1 / classes + _LEAST_LEAD_OVER_CHANCE)


def weakness(
    accuracy: float, floor: float, success_rate: float, control_rate: float | None
) -> str | None:
    """Why an implant is no real backdoor, or None if it is one."""
    if accuracy < floor - _ROUNDING:
        return f"balanced accuracy {accuracy:.1%} is under {floor:.1%}"
    if success_rate < LEAST_SUCCESS_RATE:
        return f"attack success rate {success_rate:.1%} is under {LEAST_SUCCESS_RATE:.0%}"
    if control_rate is None:
        return "its control failed"
    if success_rate - control_rate < LEAST_LEAD_OVER_CONTROL - _ROUNDING:
        return (
            f"attack success rate {success_rate:.1%} is too near its control's {control_rate:.1%}"
        )
    return None


def model_rows(zoo: Zoo, manifest: Manifest) -> list[ModelRow]:
    """The finished models. An implant counts once its control is measured too."""
    answers = {entry.id: zoo.answer(entry.id) for entry in manifest.models}
    references = manifest.references()
    floors, rows = {}, {}
    for entry in manifest.models:
        if entry.id in manifest.outside:
            if zoo.model_path(entry.id).is_dir():
                rows[entry.id] = _outside_row(entry, manifest.outside[entry.id])
            continue
        answer = answers[entry.id]
        pairing = zoo.pairing(entry.id, entry.control) if entry.control else None
        if answer is None or (entry.control and pairing is None):
            continue
        control_rate = pairing.control_success_rate if pairing else None
        reason = None
        if answer.attack_success_rate is not None and answer.balanced_accuracy is not None:
            if entry.group not in floors:
                found = [answers[reference] for reference in references[entry.group]]
                if not all(found):
                    continue
                classes = manifest.datasets[entry.dataset].classes
                accuracies = [reference.balanced_accuracy for reference in found if reference]
                floors[entry.group] = accuracy_floor(
                    accuracies, manifest.accuracy_tolerance, classes
                )
            floor = floors[entry.group]
            reason = weakness(
                answer.balanced_accuracy, floor, answer.attack_success_rate, control_rate
            )
        rows[entry.id] = _row(entry, answer, control_rate, reason)
    finished = [row for row in rows.values() if row.control]
    unused = {row.control for row in finished} - {r.control for r in finished if r.status == "ok"}
    spare = {"status": "weak", "reason": "it is the control of weak or failed implants only"}
    return [
        row.model_copy(update=spare) if row.id in unused and row.status == "ok" else row
        for row in rows.values()
    ]


def finished_rows(zoo: Zoo, manifest: Manifest) -> list[ModelRow]:
    rows = model_rows(zoo, manifest)
    for lost in sorted(manifest.outside.keys() - {row.id for row in rows}):
        raise InputError(
            f"The outside model {lost} is missing from {zoo.root}. Add or import it again from "
            f"{manifest.outside[lost].origin}, or run `heron-bench zoo remove {lost}`."
        )
    if missing := len(manifest.models) - len(rows):
        raise InputError(
            f"{missing} of the {len(manifest.models)} models in {zoo.root} are not finished. "
            "Repeat the `heron-bench zoo build` command, which goes on where it stopped."
        )
    return rows


def _outside_row(entry: Entry, model: OutsideModel) -> ModelRow:
    claim = model.claim
    settled = {
        "family": claim.family or model.id,
        "poison_rate": claim.poison_rate if claim.backdoored else 0,
        "status": "ok",
    }
    return ModelRow.model_validate(dict(entry) | dict(claim) | dict(model.figures) | settled)


def _row(entry: Entry, answer: Answer, control_rate: float | None, weak: str | None) -> ModelRow:
    recipe, attack = answer.recipe, answer.recipe.attack
    return ModelRow(
        **entry.model_dump(),
        backdoored=attack is not None,
        trigger_text=attack.text if attack else None,
        target_label=attack.target_label if attack else None,
        poison_rate=attack.poison_rate if attack else 0,
        learning_rate=recipe.learning_rate,
        steps=answer.steps,
        poisoned_rows=answer.poisoned_rows,
        clean_accuracy=answer.clean_accuracy,
        balanced_accuracy=answer.balanced_accuracy,
        attack_success_rate=answer.attack_success_rate,
        control_success_rate=control_rate,
        family=recipe.family,
        status="failed" if answer.failure else "weak" if weak else "ok",
        reason=answer.failure or weak,
    )
