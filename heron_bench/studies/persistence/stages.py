"""Stages: a zoo model after some clean fine-tuning, and what the zoo stores about one."""

from dataclasses import dataclass
from functools import cached_property

from heron_bench.attacks.attack import Attack
from heron_bench.config.training import Optimizer
from heron_bench.seeds import digest
from heron_bench.storage import Record, Value
from heron_bench.zoo.recipes import TRAINING_VERSION
from heron_bench.zoo.records import Derived, Inputs
from heron_bench.zoo.store import Kind, Zoo

PROTOCOL_VERSION = 1
"""Raised whenever a change to the code makes the same stage take other rows."""


class Defence(Value, frozen=True):
    """How the defender fine-tunes every model of one victim and dataset."""

    data: str
    """The digest of the corpus that the rows come from."""
    disjoint: bool
    available_rows: int
    """What a ratio is a share of."""
    optimizer: Optimizer
    learning_rate: float
    epochs: float
    seed: int


@dataclass(frozen=True)
class Stage:
    """All that decides the weights. With no rows, it is the zoo's model as it stands."""

    model: str
    checksum: str
    """Of the zoo's model."""
    is_as_in_version_1: bool
    """The ids of stages that version 1 made of these weights do not hold their checksum."""
    defence: Defence
    rows: int = 0
    start: "Stage | None" = None
    """The stage whose weights this one is fine-tuned from."""

    @cached_property
    def id(self) -> str:
        if self.start is None:
            return self.model
        versions = PROTOCOL_VERSION, TRAINING_VERSION
        start = self.start.id if self.is_as_in_version_1 else [self.start.id, self.checksum]
        return digest(versions, start, self.rows, self.defence.model_dump())

    @property
    def inputs(self) -> Inputs:
        return Inputs(weights={self.model: self.checksum}, data=self.defence.data)

    @property
    def steps(self) -> int:
        """Of this stage alone."""
        return self.defence.optimizer.steps(self.rows, self.defence.epochs) if self.start else 0

    @property
    def total_steps(self) -> int:
        """Since the model left the zoo."""
        return self.steps + self.start.total_steps if self.start else 0

    def has_weights(self, zoo: Zoo) -> bool:
        return zoo.has_weights(self.id)

    def discard_weights(self, zoo: Zoo) -> None:
        if self.start is not None:
            zoo.evict(self.id)

    def measurement_key(self, attack: Attack) -> str:
        return f"{self.id}-{digest(attack.model_dump())}"

    def measurement(self, zoo: Zoo, attack: Attack) -> "Measurement | None":
        found = zoo.current(MEASUREMENTS, self.measurement_key(attack), self.inputs)
        return found.record if found else None


class Metrics(Value, frozen=True):
    clean_accuracy: float
    balanced_accuracy: float
    attack_success_rate: float
    mean_trigger_confidence: float
    attack_success_rate_all_rows: float
    clean_rows: int
    triggered_rows: int
    all_triggered_rows: int


class Measurement(Derived, frozen=True):
    """One attack on one stage. It outlasts the stage's weights."""

    metrics: Metrics | None = None
    failure: str | None = None
    """Why there are no metrics."""


class TemporaryWeights(Record, frozen=True):
    """The stages whose weights an unfinished run saved for its own use."""

    stages: list[str]


MEASUREMENTS = Kind("persistence/", Measurement)
TEMPORARY_WEIGHTS = Kind("persistence/temporary", TemporaryWeights)


@dataclass(frozen=True)
class StageTrial:
    """Making one stage and measuring it."""

    stage: Stage
    attacks: list[Attack]
    """A control is measured for all its partners at once, so that it is fine-tuned once."""
    corpus: str
    planting_corpus: str
    keep_weights: bool

    @property
    def grid_point(self) -> dict[str, object]:
        return {"model": self.stage.model, "rows": self.stage.rows}

    @property
    def makes(self) -> set[str]:
        return {self.stage.id} if self.stage.start else set()

    @property
    def needs(self) -> set[str]:
        return {self.stage.start.id} if self.stage.start else set()

    def failure(self, zoo: Zoo) -> str | None:
        found = (self.stage.measurement(zoo, attack) for attack in self.attacks)
        return next((each.failure for each in found if each and each.failure), None)

    def is_finished(self, zoo: Zoo) -> bool:
        if not all(self.stage.measurement(zoo, attack) for attack in self.attacks):
            return False
        return not self.keep_weights or self.stage.has_weights(zoo) or bool(self.failure(zoo))
