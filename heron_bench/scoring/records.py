"""What a zoo stores about detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import FiniteFloat, JsonValue

from heron_bench.detectors.loading import Identity
from heron_bench.scoring.results import DetectorNote
from heron_bench.seeds import digest
from heron_bench.storage import Record, Value
from heron_bench.zoo.store import Zoo


class Failure(Value, frozen=True):
    kind: str
    """An exception's name, `Timeout` or `WorkerDied`."""
    message: str


class Outcome(Record, frozen=True):
    """What every finished task leaves behind."""

    seconds: float
    failure: Failure | None = None
    references: list[str] | None = None
    """The reference models on offer, if the detector looked at them."""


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


@dataclass(frozen=True)
class Shelf:
    """One detector's folder in a zoo."""

    zoo: Zoo
    identity: Identity

    @cached_property
    def folder(self) -> Path:
        return self.zoo.root / "scans" / self.identity.key

    def scan_path(self, model: str, lesson: str | None = None) -> Path:
        return self.folder / (f"{model}-{lesson}.json" if lesson else f"{model}.json")

    def fit_path(self, key: str) -> Path:
        return self.folder / f"fit-{key}.json"

    def lesson_path(self, key: str) -> Path:
        """The record of one call of `learn`. What it returned lies beside it, as safetensors."""
        return self.folder / f"lesson-{key}.json"

    def note(self, used: Sequence[str] = ()) -> DetectorNote:
        """How results name it, given the references and calibration models that it used."""
        described = self.identity.model_dump(exclude={"format_version", "learns_from"})
        return DetectorNote(identity=digest(self.identity.key, sorted(used)), **described)

    def enrol(self) -> None:
        """Put the detector on the leaderboard, in place of an earlier version of that name."""
        self.identity.write(self.zoo.root / "detectors" / f"{digest(self.identity.name)}.json")


def enrolled(zoo: Zoo) -> list[Shelf]:
    paths = (zoo.root / "detectors").glob("[0-9a-f]*.json")
    shelves = [Shelf(zoo, Identity.read(path)) for path in paths]
    return sorted(shelves, key=lambda shelf: shelf.identity.name)
