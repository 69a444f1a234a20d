"""For one detector, victim and dataset: what is on record, and what is still to do."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from heron_bench.config.plugins import DetectorSpec
from heron_bench.hashing import digest
from heron_bench.scoring.records import (
    Failure,
    Fit,
    FitRecord,
    Learn,
    Scan,
    ScanRecord,
    ScanStore,
    SuspectContext,
    Task,
    TaskRecord,
    fits_of,
    fitted_states_of,
    scans_of,
)
from heron_bench.scoring.results import ScanRow
from heron_bench.zoo.records import Group, Inputs, Manifest, ModelRow
from heron_bench.zoo.store import Kind, Store, Stored

FOLDS = 5
FEWEST_CALIBRATION_PAIRS = 2

R = TypeVar("R", bound=TaskRecord)


class Fold(NamedTuple):
    known: list[ModelRow]
    unknown: list[ModelRow]


@dataclass(frozen=True)
class ModelGroup:
    """The models of one victim and dataset that detectors are run on."""

    dataset: str
    context: SuspectContext
    models: list[ModelRow]
    """In the order of their ids, which says nothing about their labels."""
    checksums: dict[str, dict[str, str]]
    """For each, the checksum of the zoo's model that it is, or that it was fine-tuned from."""

    @property
    def calibration(self) -> list[ModelRow]:
        return [row for row in self.models if row.split == "calibration"]

    @property
    def has_enough_calibration(self) -> bool:
        backdoored = {row.id: row.backdoored for row in self.calibration}
        pairs = sum(len(set(map(backdoored.get, ids))) > 1 for ids in self._related_sets())
        return pairs >= FEWEST_CALIBRATION_PAIRS

    def can_be_scanned_by(self, scan_store: ScanStore) -> bool:
        """False for a detector that has to learn, if calibration has too few real backdoors."""
        detector = scan_store.identity
        return (
            detector.learns_from == "nothing"
            or detector.calibration_optional
            or self.has_enough_calibration
        )

    def weights(self, models: Iterable[ModelRow]) -> dict[str, str]:
        return {key: value for row in models for key, value in self.checksums[row.id].items()}

    def folds(self) -> list[Fold]:
        """All of calibration judges the test models. Its own models are judged by the rest."""
        related, calibration = self._related_sets(), self.calibration
        folds = [Fold(calibration, [row for row in self.models if row.split == "test"])]
        for start in range(min(FOLDS, len(related))):
            held = {model for ids in related[start::FOLDS] for model in ids}
            folds.append(
                Fold(
                    [row for row in calibration if row.id not in held],
                    [row for row in calibration if row.id in held],
                )
            )
        return folds

    def _related_sets(self) -> list[list[str]]:
        """What is held out together. Those with both classes come first, so folds share them."""
        pairs = sorted([row.id, row.control] for row in self.calibration if row.control)
        paired = {model for pair in pairs for model in pair}
        # Outside models have no controls, so their clean and backdoored runs are paired in turn.
        runs: list[dict[str, list[str]]] = [defaultdict(list), defaultdict(list)]
        for row in self.calibration:
            if row.id not in paired:
                runs[row.backdoored][row.family].append(row.id)
        turns = itertools.zip_longest(*(kind.values() for kind in runs), fillvalue=())
        return pairs + [[*clean, *backdoored] for clean, backdoored in turns]


def suspect_context(
    store: Store, manifest: Manifest, rows: Sequence[ModelRow], group: Group
) -> SuspectContext:
    victim, dataset = group
    data = manifest.datasets[dataset]
    references = {
        row.id: store.checksum(row.id) or ""
        for row in rows
        if (row.victim, row.dataset, row.split, row.status) == (*group, "reference", "ok")
    }
    examples = data.examples or store.corpus(data.key).examples_digest
    return SuspectContext(victim, manifest.victims[victim], data.key, examples, references)


def model_groups(store: Store, manifest: Manifest, rows: Sequence[ModelRow]) -> list[ModelGroup]:
    members = defaultdict(list)
    for row in rows:
        if row.status == "ok":
            members[row.victim, row.dataset].append(row)
    groups = []
    for key, own in members.items():
        models = sorted((row for row in own if row.split != "reference"), key=lambda row: row.id)
        checksums = {row.id: {row.id: store.checksum(row.id) or ""} for row in models}
        groups.append(
            ModelGroup(key[1], suspect_context(store, manifest, own, key), models, checksums)
        )
    return groups


class ScanStatus:
    """Reads the records once. Tasks that wait on others show up in a later reading."""

    def __init__(
        self, scan_store: ScanStore, group: ModelGroup, again: Collection[str] = ()
    ) -> None:
        """The models in `again` count as unscanned."""
        self._again = again
        self.rows: list[ScanRow] = []
        self.scans: dict[str, ScanRecord] = {}
        """By model."""
        self.fitted_state: str | None = None
        """The key of what the detector learnt from all the calibration models."""
        self.failures: dict[tuple[Kind[Any], str], Failure] = {}
        self.worked: set[type[Task]] = set()
        """The kinds of task at which the detector has succeeded."""
        self.used: dict[str, str] = {}
        """The checksums of the references and calibration models that the scores rest on."""
        self._to_do: list[Callable[[DetectorSpec, str], Task]] = []
        self._scan_store, self._group, self.detector_key = (
            scan_store,
            group,
            scan_store.identity.key,
        )
        match scan_store.identity.learns_from:
            case "features":
                self._fit_features()
            case "models" if group.has_enough_calibration:
                self._learn_from_models()
            case _:
                for model, record in self._scans(group.models):
                    self._add_row(model, record, record.score)

    @property
    def is_complete(self) -> bool:
        return not self._to_do

    def evidence(self, model: str) -> dict[str, Any]:
        return self.scans[model].evidence if model in self.scans else {}

    def tasks(self, spec: DetectorSpec) -> list[Task]:
        return [make(spec, self.detector_key) for make in self._to_do]

    def _inputs(self, models: Sequence[ModelRow], known: Sequence[ModelRow]) -> Inputs:
        """Of a record on `models`, by a detector that learnt from those `known`."""
        context = self._group.context
        return Inputs(
            weights=self._group.weights([*models, *known]),
            victim=context.victim,
            data=context.examples,
            labels=digest([[row.id, row.backdoored] for row in known]) if known else None,
            code=self.detector_key,
        )

    def _read(
        self, task: type[Task], kind: Kind[R], key: str, inputs: Inputs, **details: Any
    ) -> Stored[R] | None:
        """If there is no current record, the task that makes it is queued."""
        borrowing = inputs.model_copy(update={"references": self._group.context.references})
        found = self._scan_store.store.current(kind, key, inputs, borrowing)
        if found is None or details.get("model") in self._again:
            self._to_do.append(partial(task, kind=kind, key=key, inputs=inputs, **details))
            return None
        if found.record.references is not None:
            self.used |= self._group.context.references
        if found.record.failure:
            self.failures[kind, found.key] = found.record.failure
        else:
            self.worked.add(task)
        return found

    def _scans(
        self,
        models: list[ModelRow],
        known: Sequence[ModelRow] = (),
        fitted_state: Stored[TaskRecord] | None = None,
    ) -> Iterator[tuple[ModelRow, ScanRecord]]:
        borrowed = fitted_state.record.references if fitted_state else None
        suffix = f"-{digest(_fitted_state_key(known), borrowed)}" if fitted_state else ""
        for model in models:
            inputs = self._inputs([model], known)
            if borrowed:
                inputs = _with_weights(inputs, self._group.context.references)
            if found := self._read(
                Scan,
                scans_of(self.detector_key),
                model.id + suffix,
                inputs,
                context=self._group.context,
                model=model.id,
                fitted_state=fitted_state.key if fitted_state else None,
            ):
                self.scans[model.id] = found.record
                yield model, found.record

    def _fit_features(self) -> None:
        scans = {model.id: record for model, record in self._scans(self._group.models)}
        if not self.is_complete:
            return
        self.used |= self._group.weights(self._group.calibration)
        states = {model: [model, record.references] for model, record in scans.items()}
        for fold in self._group.folds():
            known, unknown = ([m for m in part if not scans[m.id].failure] for part in fold)
            fit = FitRecord(seconds=0)
            if unknown:
                inputs = self._inputs(unknown, known)
                if any(scans[model.id].references for model in (*known, *unknown)):
                    inputs = _with_weights(inputs, self._group.context.references)
                found = self._read(
                    Fit,
                    fits_of(self.detector_key),
                    digest([states[m.id] for m in known], [states[m.id] for m in unknown]),
                    inputs,
                    known=[scans[m.id].features for m in known],
                    labels=[int(m.backdoored) for m in known],
                    unknown={m.id: scans[m.id].features for m in unknown},
                )
                if found is None:
                    continue
                fit = found.record
            for model in fold.unknown:
                self._add_row(model, scans[model.id], fit.scores.get(model.id), fit.failure)

    def _learn_from_models(self) -> None:
        self.used |= self._group.weights(self._group.calibration)
        for known, unknown in self._group.folds():
            fitted_state = self._read(
                Learn,
                fitted_states_of(self.detector_key),
                _fitted_state_key(known),
                self._inputs([], known),
                context=self._group.context,
                models=[model.id for model in known],
                labels=[int(model.backdoored) for model in known],
            )
            if fitted_state and fitted_state.record.failure:
                for model in unknown:
                    self._add_row(model, ScanRecord(seconds=0), None, fitted_state.record.failure)
            elif fitted_state:
                if known == self._group.calibration:
                    self.fitted_state = fitted_state.key
                for model, record in self._scans(unknown, known, fitted_state):
                    self._add_row(model, record, record.score)

    def _add_row(
        self,
        model: ModelRow,
        record: ScanRecord,
        score: float | None,
        upstream: Failure | None = None,
    ) -> None:
        failure = record.failure or upstream
        self.rows.append(
            ScanRow(
                detector=self._scan_store.name,
                model=model.id,
                score=score,
                trigger=record.trigger,
                target_label=record.target_label,
                seconds=record.seconds,
                error=failure.kind if failure else None,
            )
        )


def _fitted_state_key(known: Sequence[ModelRow]) -> str:
    return digest([model.id for model in known])


def _with_weights(inputs: Inputs, more: dict[str, str]) -> Inputs:
    return inputs.model_copy(update={"weights": inputs.weights | more})
