"""The units of work that actors are sent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from heron_bench.config.detectors import DetectorSpec
from heron_bench.plugins.parcels import Parcel
from heron_bench.scoring.records import Failure, Outcome


@dataclass(frozen=True)
class Setting:
    """What every suspect of one victim and dataset comes with."""

    victim_name: str
    victim: Path
    corpus: Path
    references: tuple[Path, ...]

    @property
    def reference_ids(self) -> list[str]:
        return [path.name for path in self.references]


@dataclass(frozen=True)
class Task:
    verb: ClassVar[str] = "Fitting"

    detector: DetectorSpec
    detector_key: str
    record: Path
    parcel: Parcel | None = field(default=None, kw_only=True)
    """The files of a detector that is a user's file."""

    @property
    def scans(self) -> int:
        """How many scans' worth of time it may take."""
        return 1

    def fail(
        self, kind: str, message: str, seconds: float, references: list[str] | None = None
    ) -> None:
        failure = Failure(kind=kind, message=message)
        Outcome(seconds=seconds, failure=failure, references=references).write(self.record)


@dataclass(frozen=True)
class Scan(Task):
    verb: ClassVar[str] = "Scanning with"

    setting: Setting
    model: Path
    lesson: Path | None = None


@dataclass(frozen=True)
class Fit(Task):
    """Fit on the stored features of some models, and score those of others."""

    known: dict[str, Path]
    labels: list[int]
    unknown: dict[str, Path]

    @property
    def scans(self) -> int:
        return max(len(self.known), 1)  # Every calibration scan may have failed.


@dataclass(frozen=True)
class Learn(Task):
    setting: Setting
    models: list[Path]
    labels: list[int]

    @property
    def scans(self) -> int:
        return len(self.models)
