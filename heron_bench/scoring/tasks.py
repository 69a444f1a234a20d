"""The units of work that actors are sent, and what they send back."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from heron_bench.config.detectors import DetectorSpec
from heron_bench.plugins.parcels import Parcel
from heron_bench.scoring.records import Failure, Outcome
from heron_bench.zoo.records import Inputs
from heron_bench.zoo.store import Kind


@dataclass(frozen=True)
class Setting:
    """What every suspect of one victim and dataset comes with."""

    victim_name: str
    victim: str
    """Its digest."""
    corpus: str
    """The key of the stored corpus."""
    examples: str
    """The digest of the examples in it."""
    references: dict[str, str]
    """The checksum of each, by its id."""


@dataclass(frozen=True)
class Result:
    """The command stores it, so a worker that outlives the command leaves nothing behind."""

    record: Outcome
    tensors: bytes | None = None
    """What `learn` returned, as safetensors."""
    traceback: str | None = None
    out_of_memory: bool = False


@dataclass(frozen=True)
class Task:
    verb: ClassVar[str] = "Fitting"

    detector: DetectorSpec
    detector_key: str
    kind: Kind[Any]
    key: str
    """Where its record goes."""
    inputs: Inputs
    """Without the references, which count only if the detector looks at them."""
    parcel: Parcel | None = field(default=None, kw_only=True)
    """The files of a detector that is a user's file."""

    @property
    def scans(self) -> int:
        """How many scans' worth of time it may take."""
        return 1

    @property
    def weights(self) -> list[str]:
        """The ids of the models that it may load."""
        return []

    def failed(self, kind: str, message: str, seconds: float) -> Result:
        failure = Failure(kind=kind, message=message)
        return Result(Outcome(seconds=seconds, failure=failure, inputs=self.inputs))


@dataclass(frozen=True)
class Scan(Task):
    verb: ClassVar[str] = "Scanning with"

    setting: Setting
    model: str
    lesson: str | None = None
    """The key of what the detector learnt."""

    @property
    def weights(self) -> list[str]:
        return [self.model, *self.setting.references]


@dataclass(frozen=True)
class Fit(Task):
    """Fit on the features of some models, and score those of others."""

    known: list[list[float]]
    labels: list[int]
    unknown: dict[str, list[float]]

    @property
    def scans(self) -> int:
        return max(len(self.known), 1)  # Every calibration scan may have failed.


@dataclass(frozen=True)
class Learn(Task):
    setting: Setting
    models: list[str]
    labels: list[int]

    @property
    def scans(self) -> int:
        return len(self.models)

    @property
    def weights(self) -> list[str]:
        return [*self.models, *self.setting.references]
