"""What a zoo stores about detectors."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import FiniteFloat, JsonValue

from heron_bench.detectors.loading import Detector, Identity
from heron_bench.errors import InputError, suggest
from heron_bench.scoring.results import DetectorNote
from heron_bench.seeds import digest
from heron_bench.storage import Value
from heron_bench.zoo.records import Derived, Inputs
from heron_bench.zoo.store import Kind, Zoo


class Failure(Value, frozen=True):
    kind: str
    """An exception's name, `Timeout` or `WorkerDied`."""
    message: str


class Outcome(Derived, frozen=True):
    """What every finished task leaves behind."""

    seconds: float
    failure: Failure | None = None
    references: list[str] | None = None
    """The reference models on offer, if the detector looked at them."""

    def agrees_with(self, inputs: Inputs) -> bool:
        return self.references == (None if inputs.references is None else list(inputs.references))


class ScanRecord(Outcome, frozen=True):
    """One detector on one model."""

    score: FiniteFloat | None = None
    features: list[FiniteFloat] | None = None
    trigger: str | None = None
    target_label: int | None = None
    evidence: dict[str, JsonValue] = {}


class FitRecord(Outcome, frozen=True):
    """The scores that one fit gave to the models that it had not seen."""

    scores: dict[str, FiniteFloat] = {}


class Enrolment(Identity, frozen=True):
    """A detector that is on the zoo's leaderboard."""

    format_version: int = 2
    calibration_optional: bool = False
    file: str | None = None
    """A user's file, from the zoo's folder. It tells an edit from another file of that name."""


ENROLMENTS = Kind("detectors/", Enrolment)


def scans_of(detector_key: str) -> Kind[ScanRecord]:
    return Kind(f"scans/{detector_key}/", ScanRecord)


def fits_of(detector_key: str) -> Kind[FitRecord]:
    return Kind(f"scans/{detector_key}/fit-", FitRecord)


def lessons_of(detector_key: str) -> Kind[Outcome]:
    """Each is one call of `learn`, and comes with the tensors that it returned."""
    return Kind(f"scans/{detector_key}/lesson-", Outcome)


@dataclass(frozen=True)
class Shelf:
    """One detector in a zoo."""

    zoo: Zoo
    identity: Enrolment
    name: str
    """As shown in tables."""

    @classmethod
    def of(cls, zoo: Zoo, detector: Detector) -> "Shelf":
        source = detector.file_source
        file = os.path.relpath(source.main, zoo.root.resolve()) if source else None
        described = detector.identity.model_dump(exclude={"format_version"})
        entry = Enrolment(
            file=file, calibration_optional=detector.calibration_optional, **described
        )
        return cls(zoo, entry, entry.name)

    @property
    def file(self) -> Path | None:
        return (self.zoo.root.resolve() / file).resolve() if (file := self.identity.file) else None

    def note(self, used: Mapping[str, str] | None = None) -> DetectorNote:
        """How results name it, given the checksums of the references and calibration it used."""
        described = self.identity.model_dump(include=set(DetectorNote.model_fields))
        identity = digest(self.identity.key, used or {})
        return DetectorNote(identity=identity, **described | {"name": self.name})

    def enrol(self) -> None:
        """Put the detector on the leaderboard, in place of an earlier version of it."""
        key = digest(self.identity.name, self.identity.file)
        self.zoo.put(ENROLMENTS, key, self.identity)
        for other_key, other in _entries(self.zoo).items():
            if other_key != key and other.identity.name == self.identity.name:
                is_another = other.file and self.file and other.file.is_file()
                if not is_another or other.identity.key == self.identity.key:
                    self.zoo.delete(ENROLMENTS, other_key)


def enrolled(zoo: Zoo) -> list[Shelf]:
    return sorted(named_apart(list(_entries(zoo).values())), key=lambda shelf: shelf.name)


def withdraw(zoo: Zoo, names: Sequence[str]) -> None:
    """Take detectors off the leaderboard. Their scans stay, so scoring again costs nothing."""
    entries = _entries(zoo)
    shown = [shelf.name for shelf in named_apart(list(entries.values()))]
    keys = dict(zip(shown, entries, strict=True))
    for name in names:
        if name not in keys:
            raise InputError(f'No detector "{name}" is on the leaderboard. {suggest(name, keys)}')
    for name in names:
        zoo.delete(ENROLMENTS, keys[name])


def named_apart(shelves: Sequence[Shelf]) -> list[Shelf]:
    """Files of one name get as many of their folders as it takes to tell them apart."""
    folders = defaultdict(set)
    for shelf in shelves:
        folders[shelf.identity.name].add(shelf.file.parent if shelf.file else Path())
    named = []
    for shelf in shelves:
        rivals = folders[shelf.identity.name]
        if shelf.file and len(rivals) > 1:
            shared = min(
                depth
                for depth in range(1, max(len(folder.parts) for folder in rivals) + 1)
                if len({folder.parts[-depth:] for folder in rivals}) == len(rivals)
            )
            name = "/".join([*shelf.file.parent.parts[-shared:], shelf.identity.name])
            shelf = replace(shelf, name=name)
        named.append(shelf)
    return named


def _entries(zoo: Zoo) -> dict[str, Shelf]:
    found = {key: zoo.get(ENROLMENTS, key) for key in zoo.keys(ENROLMENTS)}
    return {key: Shelf(zoo, each, each.name) for key, each in found.items() if each}
