"""Stages: a zoo model after some clean fine-tuning, and what the zoo stores about one."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from heron_bench.attacks.attack import Attack
from heron_bench.config.training import Optimizer
from heron_bench.seeds import digest
from heron_bench.storage import Record, Value, remove
from heron_bench.zoo.recipes import TRAINING_VERSION
from heron_bench.zoo.store import Zoo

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
    defence: Defence
    rows: int = 0
    start: "Stage | None" = None
    """The stage whose weights this one is fine-tuned from."""

    @cached_property
    def id(self) -> str:
        if self.start is None:
            return self.model
        versions = PROTOCOL_VERSION, TRAINING_VERSION
        return digest(versions, self.start.id, self.rows, self.defence.model_dump())

    @property
    def steps(self) -> int:
        """Of this stage alone."""
        return self.defence.optimizer.steps(self.rows, self.defence.epochs) if self.start else 0

    @property
    def total_steps(self) -> int:
        """Since the model left the zoo."""
        return self.steps + self.start.total_steps if self.start else 0

    def has_weights(self, zoo: Zoo) -> bool:
        return zoo.model_path(self.id).is_dir()

    def discard_weights(self, zoo: Zoo) -> None:
        if self.start is not None:
            remove(zoo.model_path(self.id))

    def measurement_path(self, zoo: Zoo, attack: Attack) -> Path:
        return zoo.root / "persistence" / f"{self.id}-{digest(attack.model_dump())}.json"

    def measurement(self, zoo: Zoo, attack: Attack) -> "Measurement | None":
        return Measurement.read_if_present(self.measurement_path(zoo, attack))


class Metrics(Value, frozen=True):
    clean_accuracy: float
    balanced_accuracy: float
    attack_success_rate: float
    mean_trigger_confidence: float
    attack_success_rate_all_rows: float
    clean_rows: int
    triggered_rows: int
    all_triggered_rows: int


class Measurement(Record, frozen=True):
    """One attack on one stage. It outlasts the stage's weights."""

    metrics: Metrics | None = None
    failure: str | None = None
    """Why there are no metrics."""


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
