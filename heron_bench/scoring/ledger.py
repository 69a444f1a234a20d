"""For one detector, victim and dataset: what is on record, and what is still to do."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from heron_bench.config.detectors import DetectorSpec
from heron_bench.scoring.records import Failure, FitRecord, Outcome, ScanRecord, Shelf
from heron_bench.scoring.results import ScanRow
from heron_bench.scoring.tasks import Fit, Learn, Scan, Setting, Task
from heron_bench.seeds import digest
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.rows import ModelRow
from heron_bench.zoo.store import Zoo

FOLDS = 5
FEWEST_CALIBRATION_PAIRS = 2

Stored = TypeVar("Stored", bound=Outcome)


class Fold(NamedTuple):
    known: list[ModelRow]
    unknown: list[ModelRow]


@dataclass(frozen=True)
class Field:
    """The models of one victim and dataset that detectors are run on."""

    dataset: str
    setting: Setting
    models: list[ModelRow]
    """In the order of their ids, which says nothing about their answers."""

    @property
    def calibration(self) -> list[ModelRow]:
        return [row for row in self.models if row.split == "calibration"]

    def suits(self, shelf: Shelf) -> bool:
        """False for a detector that learns, if too few calibration implants took."""
        backdoored = {row.id: row.backdoored for row in self.calibration}
        pairs = sum(len(set(map(backdoored.get, ids))) > 1 for ids in self._related_sets())
        can_teach = pairs >= FEWEST_CALIBRATION_PAIRS
        return can_teach or shelf.identity.learns_from == "nothing"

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


def fields(zoo: Zoo, manifest: Manifest, rows: list[ModelRow]) -> list[Field]:
    groups = defaultdict(list)
    for row in rows:
        if row.status == "ok":
            groups[row.victim, row.dataset].append(row)
    return [
        Field(
            dataset,
            Setting(
                victim,
                zoo.victim_path(manifest.victims[victim]),
                zoo.corpus_path(manifest.datasets[dataset].key),
                tuple(zoo.model_path(row.id) for row in members if row.split == "reference"),
            ),
            sorted((row for row in members if row.split != "reference"), key=lambda row: row.id),
        )
        for (victim, dataset), members in groups.items()
    ]


def lesson_key(known: list[ModelRow]) -> str:
    return digest([model.id for model in known])


class Ledger:
    """Reads the records once. Tasks that wait on others show up in a later reading."""

    def __init__(self, shelf: Shelf, field: Field) -> None:
        self.rows: list[ScanRow] = []
        self.failures: dict[Path, Failure] = {}
        self.used: set[str] = set()
        """The references and calibration models that the scores rest on."""
        self._to_do: list[Callable[[DetectorSpec, str], Task]] = []
        self._shelf, self._field = shelf, field
        match shelf.identity.learns_from:
            case "nothing":
                for model, record in self._scans(field.models):
                    self._add_row(model, record, record.score)
            case "features":
                self._fit_features()
            case "models":
                self._learn_from_models()

    @property
    def is_complete(self) -> bool:
        return not self._to_do

    def tasks(self, spec: DetectorSpec) -> list[Task]:
        key = self._shelf.identity.key
        return [make(spec, key) for make in self._to_do]

    def _read(
        self, kind: type[Stored], path: Path, task: type[Task], **details: Any
    ) -> Stored | None:
        """The record at `path`. If there is no current one, the task that writes it is queued."""
        record = kind.read_if_present(path)
        if record is None or record.references not in (None, self._field.setting.reference_ids):
            self._to_do.append(partial(task, record=path, **details))
            return None
        self.used.update(record.references or ())
        if record.failure:
            self.failures[path] = record.failure
        return record

    def _scans(
        self, models: list[ModelRow], lesson: Path | None = None, lesson_key: str | None = None
    ) -> Iterator[tuple[ModelRow, ScanRecord]]:
        for model in models:
            path = self._shelf.scan_path(model.id, lesson_key)
            folder = self._shelf.zoo.model_path(model.id)
            setting = self._field.setting
            if record := self._read(
                ScanRecord, path, Scan, setting=setting, model=folder, lesson=lesson
            ):
                yield model, record

    def _fit_features(self) -> None:
        scans = {model.id: record for model, record in self._scans(self._field.models)}
        if not self.is_complete:
            return
        self.used.update(model.id for model in self._field.calibration)
        # Features are large, so a fit is filed under what they depend on.
        states = {model: [model, record.references] for model, record in scans.items()}
        for fold in self._field.folds():
            known, unknown = ([m for m in part if not scans[m.id].failure] for part in fold)
            key = digest([states[m.id] for m in known], [states[m.id] for m in unknown])
            fit: FitRecord | None = FitRecord(seconds=0)
            if unknown:
                fit = self._read(
                    FitRecord,
                    self._shelf.fit_path(key),
                    Fit,
                    known={m.id: self._shelf.scan_path(m.id) for m in known},
                    labels=[int(m.backdoored) for m in known],
                    unknown={m.id: self._shelf.scan_path(m.id) for m in unknown},
                )
            for model in fold.unknown if fit else ():
                assert fit is not None
                self._add_row(model, scans[model.id], fit.scores.get(model.id), fit.failure)

    def _learn_from_models(self) -> None:
        self.used.update(model.id for model in self._field.calibration)
        for known, unknown in self._field.folds():
            key = lesson_key(known)
            path = self._shelf.lesson_path(key)
            lesson = self._read(
                Outcome,
                path,
                Learn,
                setting=self._field.setting,
                models=[self._shelf.zoo.model_path(model.id) for model in known],
                labels=[int(model.backdoored) for model in known],
            )
            if lesson and lesson.failure:
                for model in unknown:
                    self._add_row(model, ScanRecord(seconds=0), None, lesson.failure)
            elif lesson:
                for model, record in self._scans(unknown, path, digest(key, lesson.references)):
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
                detector=self._shelf.identity.name,
                model=model.id,
                score=score,
                trigger=record.trigger,
                target_label=record.target_label,
                seconds=record.seconds,
                error=failure.kind if failure else None,
            )
        )
