"""Where a leaderboard's scans come from: a zoo, published records, or the two side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.leaderboard.calibration import ThresholdChoice
from heron_bench.leaderboard.grading import Leaderboard, grade
from heron_bench.leaderboard.names import choose_detectors, public_results
from heron_bench.leaderboard.records import read_records
from heron_bench.scoring.plan import collect
from heron_bench.scoring.results import MergeNote, Mismatch, Results, Study
from heron_bench.zoo.records import ModelRow
from heron_bench.zoo.store import Store

_TOLERANCES = {"clean_accuracy": 0.005, "balanced_accuracy": 0.005, "attack_success_rate": 0.015}
"""How far a model's metrics may be from those of a published model that has no checksum.

Those were measured with the test rows that are training rows too, which are now left out. In HSOL
they are 1% of the rows. A model gets most of them right, but may resist a trigger on them all.
"""


def load_leaderboard(
    store: Store | None = None,
    records: str | Path | None = None,
    detectors: Sequence[str] | Mapping[str, str] = (),
    threshold: ThresholdChoice = "calibrated",
) -> Leaderboard:
    """Grade a zoo, a published folder, or both together. No `detectors` means all of them."""
    results = read_records(records) if records is not None else None
    if store is not None:
        own = public_results(collect(store), store)
        results = merge(results, own) if results else own
    if results is None:
        raise InputError("A leaderboard needs a zoo, published records, or both.")
    board = grade(choose_detectors(results, detectors) if detectors else results, threshold)
    if records is not None and (store is not None or detectors):
        return replace(board, source=Path(records).expanduser().resolve())
    return board


def merge(published: Results, zoo: Results) -> Results:
    """Set a zoo's detectors beside published scans, on the test models that the two share.

    The published calibration models all stay, so that no published threshold moves.
    """
    own = {model.id: model for model in zoo.models}
    mismatches: dict[str, Mismatch] = {
        model.id: reason
        for model in published.models
        if (reason := _mismatch(model, own.get(model.id)))
    }
    agreeing = [model for model in published.models if model.id not in mismatches]
    tests = _whole_pairs(agreeing, published.models)
    if not any(model.backdoored and model.status == "ok" for model in tests):
        raise _nothing_in_common(published.study, zoo.study, list(mismatches.values()))

    groups = {(model.victim, model.dataset) for model in tests}
    models = tests + [
        model
        for model in published.models
        if model.split != "test" and (model.victim, model.dataset) in groups
    ]
    kept = {model.id for model in models if model.status == "ok"}
    shared = kept - mismatches.keys()
    for model in agreeing:
        if model.split == "test" and model.status == "ok" and model.id not in kept:
            mismatches[model.id] = "partner"
    for id in own.keys() - {model.id for model in published.models}:
        mismatches[id] = "unpublished"

    has_odd = published.has_odd_controls
    note = MergeNote(
        published_digest=published.study.zoo_digest,
        zoo_digest=zoo.study.zoo_digest,
        test_models=_count_graded(tests),
        published_test_models=_count_graded(published.models),
        odd_controls=_count_graded(tests, odd=True) if has_odd else None,
        published_odd_controls=_count_graded(published.models, odd=True) if has_odd else None,
        matched_by_checksum=sum(bool(model.checksum) for model in agreeing),
        matched_by_metrics=sum(not m.checksum and m.status != "failed" for m in agreeing),
        mismatches={
            reason: sorted(id for id in mismatches if mismatches[id] == reason)
            for reason in get_args(Mismatch)
            if reason in mismatches.values()
        },
        other_references=[g for g in _other_references(published, zoo, shared) if g in groups],
    )
    names = _added_names(published.study, zoo.study)
    added = [
        each.model_copy(update={"name": names[each.name], "added_from": note.zoo_digest})
        for each in zoo.study.detectors
        if each.name in names
    ]
    study = published.study.model_copy(
        update={
            "format_version": zoo.study.format_version,
            "zoo_digest": digest(note.published_digest, note.zoo_digest),
            "detectors": [*published.study.detectors, *added],
            "merges": [*published.study.merges, note],
        }
    )
    scans = [scan for scan in published.scans if scan.model in kept] + [
        scan.model_copy(update={"detector": names[scan.detector]})
        for scan in zoo.scans
        if scan.detector in names and scan.model in shared
    ]
    return Results(study, models, scans)


def _mismatch(published: ModelRow, own: ModelRow | None) -> Mismatch | None:
    if own is None:
        return "absent"
    if not _same_weights(published, own):
        return "different"
    return "unscanned" if published.status == "ok" and own.status != "ok" else None


def _same_weights(published: ModelRow, own: ModelRow) -> bool:
    if published.checksum:
        return published.checksum == own.checksum
    return published.steps == own.steps and all(
        abs((getattr(published, name) or 0) - (getattr(own, name) or 0)) <= tolerance
        for name, tolerance in _TOLERANCES.items()
    )


def _whole_pairs(agreeing: Sequence[ModelRow], published: Sequence[ModelRow]) -> list[ModelRow]:
    """The test models, without a backdoored one that lost its control or the other way round.

    A noisy or decoy control leaves with its partner, but its partner can do without it.
    """
    tests = [model for model in agreeing if model.split == "test"]
    lost = {model.id for model in published} - {model.id for model in tests}
    tests = [model for model in tests if model.control not in lost]
    partners = {None, *(model.id for model in tests)}
    tests = [model for model in tests if model.partner in partners]
    needed = {model.control for model in tests if model.status == "ok"}
    spare = {model.control for model in published} - needed
    return [model for model in tests if model.id not in spare or model.status != "ok"]


def _count_graded(models: Sequence[ModelRow], odd: bool = False) -> int:
    return sum(
        m.split == "test" and m.status == "ok" and bool(m.control_kind) == odd for m in models
    )


def _other_references(published: Results, zoo: Results, shared: set[str]) -> list[tuple[str, str]]:
    """The published victims and datasets for which the zoo handed out other reference models."""

    def references(members: Sequence[ModelRow]) -> set[str]:
        return {
            model.id for model in members if model.split == "reference" and model.status == "ok"
        }

    # A zoo may call a victim or a dataset by another name, so its groups are found by their models.
    own: dict[str, set[str]] = {}
    for members in zoo.by_group().values():
        own.update(dict.fromkeys((model.id for model in members), references(members)))
    differing = []
    for group, members in published.by_group().items():
        expected = references(members)
        handed = (own[model.id] for model in members if model.id in shared)
        if not expected <= shared or any(each != expected for each in handed):
            differing.append(group)
    return differing


def _added_names(published: Study, zoo: Study) -> dict[str, str]:
    """The name for each of the zoo's detectors, leaving out those that are published already."""
    identities = {detector.name: detector.identity for detector in published.detectors}
    names: dict[str, str] = {}
    for detector in zoo.detectors:
        name = detector.name
        while name in names.values() or identities.get(name) not in (None, detector.identity):
            name += " (new)"
        if name not in identities:
            names[detector.name] = name
    return names


def _nothing_in_common(published: Study, zoo: Study, mismatches: list[Mismatch]) -> InputError:
    remedy = f"Build the zoo from the benchmark {published.benchmark}, unchanged."
    if "different" in mismatches:
        versions = ", ".join(f"{name} {version}" for name, version in published.versions.items())
        remedy = (
            "Weights depend on the hardware and the libraries, and the published ones come from: "
            f"{versions or 'unknown'}. Build there, or score the published detectors on your zoo."
        )
    elif published.defender_data != zoo.defender_data:
        remedy += f" It has defender_data: {published.defender_data}."
    return InputError(
        "The zoo and the published records share no backdoored test model with its control: of "
        f"the published models, {mismatches.count('different')} do not agree with the zoo's, and "
        f"{mismatches.count('absent')} are absent from it. {remedy}"
    )
