"""The stages of clean fine-tuning that a study needs, and what the zoo stores about them."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, ValidationError

from heron_bench.attacks.attack import Attack
from heron_bench.config.fields import Count, Epochs, Number, Rate
from heron_bench.config.schema import Optimizer
from heron_bench.data.corpus import Corpus, Rows, halves
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed, digest
from heron_bench.reports.tables import SYNTHETIC_CAVEAT, group_title
from heron_bench.storage import Record, Value
from heron_bench.zoo.quality import accuracy_floors
from heron_bench.zoo.records import (
    TRAINING_VERSION,
    Derived,
    Group,
    Inputs,
    ModelRow,
    Recipe,
    TrainingRecord,
)
from heron_bench.zoo.store import Kind, Store

PROTOCOL_VERSION = 1
"""Raised whenever a change to the code makes the same stage take other rows."""

_SENTENCE_LEVEL = (
    "This is the sentence-level split of SST-2, not GLUE's: "
    "it is not comparable with the published curve."
)
# The sentence-level split has 6,920 training rows, and GLUE's, which adds phrases, has 67,349.
_MOST_SST2_SENTENCES = 10_000

Fraction = Annotated[Number, Field(ge=0, le=1)]


def _from_zero(ratios: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted({0.0, *ratios}))


class Settings(Value, frozen=True):
    """None takes the value that the zoo's reference models were trained with."""

    ratios: Annotated[tuple[Fraction, ...], AfterValidator(_from_zero)]
    epochs: Epochs
    learning_rate: Rate | None = None
    batch_size: Count | None = None
    weight_decay: Fraction | None = None
    schedule: Literal["constant", "linear"] | None = None
    cumulative: bool = False
    disjoint: bool = False
    seed: int = 0

    @classmethod
    def from_flags(cls, ratios: str, **flags: object) -> Self:
        try:
            return cls.model_validate({"ratios": [r.strip() for r in ratios.split(",")], **flags})
        except ValidationError as error:
            problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        example = " Write shares with commas between, as in 0,0.5,1." if flag == "ratios" else ""
        raise InputError(f'--{flag} has "{problem["input"]}". {problem["msg"]}.{example}')


def makers_rows(train: Rows, separate: bool) -> Rows:
    """The rows that the backdoors were planted on."""
    return train.take(halves(train)[0]) if separate else train


def defender_rows(whole: Rows, planting: Rows, disjoint: bool, seed: int) -> list[int]:
    """Rows of `whole` in the order of use. A stage takes a prefix, so the subsets are nested.

    The attacker's rows come first, unpoisoned, as in the published protocol. `disjoint` drops them.
    """
    order = list(range(len(whole)))
    random.Random(derive_seed(seed, "defender's rows")).shuffle(order)
    planted = set(planting.texts)
    unseen = [row for row in order if whole.texts[row] not in planted]
    return unseen if disjoint else [row for row in order if whole.texts[row] in planted] + unseen


def rows_at(ratio: float, available: int, dataset: str) -> int:
    # 0.29 * 100 is a hair under 29.
    rows = math.floor(ratio * available + 1e-9)
    if ratio and not rows:
        raise InputError(
            f"--ratios has {ratio:g}, which is none of the {available:,} clean rows of {dataset}. "
            f"Raise it to {math.ceil(1e6 / available) / 1e6:g} or more."
        )
    return rows


class FineTuneConfig(Value, frozen=True):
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
    fine_tuning: FineTuneConfig
    rows: int = 0
    start: "Stage | None" = None
    """The stage whose weights this one is fine-tuned from."""

    @cached_property
    def id(self) -> str:
        if self.start is None:
            return self.model
        versions = PROTOCOL_VERSION, TRAINING_VERSION
        start = self.start.id if self.is_as_in_version_1 else [self.start.id, self.checksum]
        return digest(versions, start, self.rows, self.fine_tuning.model_dump())

    @property
    def inputs(self) -> Inputs:
        return Inputs(weights={self.model: self.checksum}, data=self.fine_tuning.data)

    @property
    def steps(self) -> int:
        """Of this stage alone."""
        return (
            self.fine_tuning.optimizer.steps(self.rows, self.fine_tuning.epochs)
            if self.start
            else 0
        )

    @property
    def total_steps(self) -> int:
        """Since the model left the zoo."""
        return self.steps + self.start.total_steps if self.start else 0

    def recipe(self, original: Recipe, rows: Sequence[int]) -> Recipe:
        """`original` made the zoo's model, and `rows` are the defender's in the order of use."""
        assert self.start is not None
        return Recipe(
            init=self.start.id,
            victim=original.victim,
            data=self.fine_tuning.data,
            rows=tuple(rows[: self.rows]),
            max_length=original.max_length,
            optimizer=self.fine_tuning.optimizer,
            learning_rate=self.fine_tuning.learning_rate,
            steps=self.steps,
            seed=self.fine_tuning.seed,
        )

    def has_weights(self, store: Store) -> bool:
        return store.has_weights(self.id)

    def discard_weights(self, store: Store) -> None:
        if self.start is not None:
            store.evict(self.id)

    def measurement_key(self, attack: Attack) -> str:
        return f"{self.id}-{digest(attack.model_dump())}"

    def measurement(self, store: Store, attack: Attack) -> "Measurement | None":
        found = store.current(MEASUREMENTS, self.measurement_key(attack), self.inputs)
        return found.record if found else None


class StageMetrics(Value, frozen=True):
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

    metrics: StageMetrics | None = None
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

    def failure(self, store: Store) -> str | None:
        found = (self.stage.measurement(store, attack) for attack in self.attacks)
        return next((each.failure for each in found if each and each.failure), None)

    def is_finished(self, store: Store) -> bool:
        if not all(self.stage.measurement(store, attack) for attack in self.attacks):
            return False
        return not self.keep_weights or self.stage.has_weights(store) or bool(self.failure(store))


@dataclass(frozen=True)
class StudyGroup:
    """What the curves of one victim and dataset share."""

    victim: str
    dataset: str
    corpus: str
    planting_corpus: str
    fine_tuning: FineTuneConfig
    accuracy_floor: float
    synthetic: bool
    caveat: str
    """Goes wherever a result is shown. It may be empty."""

    @property
    def title(self) -> str:
        return group_title(self.victim, self.dataset, self.synthetic)


class CurvePoint(NamedTuple):
    """A backdoored model and its control at one ratio."""

    model: ModelRow
    attack: Attack
    group: StudyGroup
    ratio: float
    stage: Stage
    control: Stage


class PersistencePlan:
    def __init__(
        self,
        store: Store,
        rows: Sequence[ModelRow],
        chosen: Sequence[ModelRow],
        settings: Settings,
    ) -> None:
        """`rows` is the zoo's whole table of models, and `chosen` the ones to follow."""
        self.store, self.settings, self.manifest = store, settings, store.manifest()
        self._floors = accuracy_floors(store, self.manifest)
        # With separate data the defender has none of the maker's rows, whatever the flag.
        self._separate = self.manifest.defender_data == "separate"
        self.disjoint = settings.disjoint or self._separate
        groups = dict.fromkeys((row.victim, row.dataset) for row in chosen)
        self.groups = {group: self._group(group) for group in groups}
        self.points = [point for row in chosen for point in self._curve(row)]
        self._attacks: dict[str, list[Attack]] = defaultdict(list)
        for row in rows:
            if row.control and row.split == "test" and row.status == "ok":
                for model in row.id, row.control:
                    self._attacks[model].append(self._attack(row))

    def all_trials(self) -> list[StageTrial]:
        """One for each stage, by rising ratio, so that a stage follows the one it starts from."""
        trials = {}
        for point in sorted(self.points, key=lambda point: point.ratio):
            corpora = point.group.corpus, point.group.planting_corpus
            for stage in point.control, point.stage:
                trials[stage.id] = StageTrial(stage, self._attacks[stage.model], *corpora, False)
        return list(trials.values())

    def unfinished(self, weights_wanted: Collection[str] = ()) -> list[StageTrial]:
        """The trials that it takes to measure every stage, and to have the weights of some."""
        wanted, trials = set(weights_wanted), []
        for trial in reversed(self.all_trials()):
            trial = replace(trial, keep_weights=trial.stage.id in wanted)
            if not trial.is_finished(self.store):
                trials.append(trial)
                if not trial.stage.has_weights(self.store):
                    wanted |= trial.needs
        return trials[::-1]

    def _curve(self, row: ModelRow) -> Iterator[CurvePoint]:
        group, attack = (
            self.groups[row.victim, row.dataset],
            self._attack(row),
        )
        starts = [self._start(model, group.fine_tuning) for model in (row.id, str(row.control))]
        for ratio in self.settings.ratios:
            rows = rows_at(ratio, group.fine_tuning.available_rows, group.dataset)
            stages = [replace(start, rows=rows, start=start) if rows else start for start in starts]
            yield CurvePoint(row, attack, group, ratio, *stages)
            if self.settings.cumulative:
                starts = stages

    def _start(self, model: str, fine_tuning: FineTuneConfig) -> Stage:
        checksum = str(self._record(model).checksum)
        return Stage(model, checksum, self.store.is_as_in_version_1({model: checksum}), fine_tuning)

    def _group(self, group: Group) -> StudyGroup:
        victim, dataset = group
        entry = self.manifest.datasets[dataset]
        planting = self.store.corpus(entry.key)
        whole = self.store.corpus(entry.whole) if entry.whole else planting
        makers = makers_rows(planting.train, self._separate)
        rows = defender_rows(whole.train, makers, self.disjoint, seed=0)
        if not rows:
            raise InputError(
                f"--disjoint leaves no rows, since the backdoors were planted on all of {dataset}. "
                "Give the dataset a smaller train_rows in the benchmark, and build the zoo again."
            )
        references = [self._record(model) for model in self.manifest.references()[group]]
        caveat = SYNTHETIC_CAVEAT if entry.synthetic else ""
        if dataset == "sst2" and len(whole.train) <= _MOST_SST2_SENTENCES:
            caveat = _SENTENCE_LEVEL
        return StudyGroup(
            victim,
            dataset,
            corpus=entry.whole or entry.key,
            planting_corpus=entry.key,
            fine_tuning=self._fine_tuning(references[0].recipe, whole, len(rows)),
            accuracy_floor=self._floors[group],
            synthetic=entry.synthetic,
            caveat=caveat,
        )

    def _fine_tuning(self, reference: Recipe, whole: Corpus, available_rows: int) -> FineTuneConfig:
        """The references' recipe suits the victim, and owes nothing to any attack."""
        settings = self.settings
        changes = settings.model_dump(include=set(Optimizer.model_fields), exclude_none=True)
        return FineTuneConfig(
            data=whole.digest,
            disjoint=self.disjoint,
            available_rows=available_rows,
            optimizer=reference.optimizer.model_copy(update=changes),
            learning_rate=settings.learning_rate or reference.learning_rate,
            epochs=settings.epochs,
            seed=settings.seed,
        )

    def _record(self, model: str) -> TrainingRecord:
        record = self.store.training_record(model)
        assert record is not None
        return record

    def _attack(self, row: ModelRow) -> Attack:
        attack = self._record(row.id).recipe.attack
        assert attack is not None
        return attack
