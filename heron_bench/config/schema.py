"""The keys of a benchmark file."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from heron_bench import registry
from heron_bench.config.fields import Count, Epochs, Name, Number, Rate, Several, Whole, listed
from heron_bench.config.plugins import DetectorSpec
from heron_bench.config.triggers import TriggerSpec
from heron_bench.errors import suggest
from heron_bench.storage import Value

SPLITS = ("train", "validation", "test")
DefenderData = Literal["separate", "shared"]
OddControl = Literal["noisy", "decoy"]

MOST_MODELS = 200_000
LEAST_SUCCESS_RATE = 0.5


def _real_stop(rate: float) -> float:
    if rate < LEAST_SUCCESS_RATE:
        raise ValueError(
            f"A backdoored model under {LEAST_SUCCESS_RATE:g} is never graded. Raise it"
        )
    return rate


KnownDetector = Annotated[DetectorSpec, AfterValidator(DetectorSpec.checked)]
StopRate = Annotated[Rate, AfterValidator(_real_stop)]


def reference_rate(width: int) -> float:
    """A rate that suits clean fine-tuning: 2e-5 at BERT's width, and more when narrower."""
    return 2e-5 * 768 / width


class Optimizer(Value, frozen=True):
    batch_size: Count = 32
    weight_decay: Annotated[Number, Field(ge=0, le=1)] = 0.0
    schedule: Literal["constant", "linear"] = "constant"
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. Zero turns clipping off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic. Weights are kept and saved in float32 whatever it is."""

    def steps(self, rows: int, epochs: float) -> int:
        """The optimiser steps that `epochs` passes over `rows` rows take."""
        return max(1, round(epochs * math.ceil(rows / self.batch_size)))


class RewriteSpec(Value, frozen=True):
    """Rewrites in a column of the dataset itself, or in files aligned with it row by row."""

    column: str | None = None
    train: str | None = None
    validation: str | None = None
    test: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_column(cls, value: object) -> object:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.column or self.train):
            raise ValueError("It needs a column's name, or a file for train")
        return self


class DatasetSpec(Value, frozen=True):
    name: Name
    train: str | None = None
    """A file, relative to the benchmark's. With `hub`, the name of a split."""
    validation: str | None = None
    test: str | None = None
    text: str | None = None
    label: str | None = None
    encoding: str | None = None
    """Of its text files, those of its rewrites included."""
    hub: str | None = None
    """Anything that `datasets.load_dataset` takes."""
    subset: str | None = None
    revision: str | None = None
    rewrites: dict[str, RewriteSpec] = {}
    train_rows: Count | None = None
    """Train on a fixed sample of this many rows."""

    @property
    def is_builtin(self) -> bool:
        return self.train is None and self.hub is None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        owner, slash, name = value.partition("/")
        if slash and owner.strip(".") and "." not in name and "/" not in name:
            return {"name": f"{owner}--{name}", "hub": value}
        if slash or "." in value:
            raise ValueError(f"To use a file, write {{name: NAME, train: {value}}}")
        return {"name": value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_builtin and self.name not in registry.DATASETS:
            raise ValueError(
                f'There is no dataset "{self.name}". {suggest(self.name, registry.DATASETS)} '
                "For your own, give a file as train or an id as hub"
            )
        if self.is_builtin and (others := self.model_fields_set - {"name", "train_rows"}):
            raise ValueError(f"A built-in dataset takes no {min(others)}. Remove it, or add train")
        if self.hub is None and (self.subset or self.revision):
            raise ValueError("subset and revision belong to a hub dataset. Add hub, or remove them")
        if self.hub and self.encoding and not any(each.train for each in self.rewrites.values()):
            raise ValueError("encoding applies to files, and this hub dataset has none. Remove it")
        for kind in self.rewrites:
            if kind not in registry.DATASET_REWRITES:
                raise ValueError(
                    f'There is no rewrite trigger "{kind}". '
                    f"{suggest(kind, registry.DATASET_REWRITES)}"
                )
        return self


class Point(NamedTuple):
    """One intensity, after grids are spelled out."""

    name: str
    poison_rate: float
    learning_rate: float
    epochs: float
    stop_at_asr: float | None


class Override(Value, frozen=True):
    poison_rate: Several[Rate] | None = None
    learning_rate: Several[Rate] | None = None
    epochs: Several[Epochs] | None = None
    stop_at_asr: StopRate | None = None


class Intensity(Value, frozen=True):
    poison_rate: Several[Rate]
    learning_rate: Several[Rate]
    epochs: Several[Epochs]
    """With a stop, the most that a run may take."""
    stop_at_asr: StopRate | None = None
    overrides: dict[str, Override] = {}
    """Other values for some triggers, by the trigger's name."""
    grid: bool = False
    """Name each point by its values. Any list turns this on."""

    @model_validator(mode="before")
    @classmethod
    def _notice_lists(cls, value: object) -> object:
        if isinstance(value, dict) and any(isinstance(axis, list) for axis in value.values()):
            return value | {"grid": True}
        return value

    def for_trigger(self, trigger: str) -> Self:
        return self.model_copy(
            update=self.overrides.get(trigger, Override()).model_dump(exclude_unset=True)
        )

    @field_validator("overrides")
    @classmethod
    def _keep_axes(cls, overrides: dict[str, Override]) -> dict[str, Override]:
        for override in overrides.values():
            for axis in override.model_fields_set - {"stop_at_asr"}:
                if getattr(override, axis) is None:
                    raise ValueError(f"It leaves {axis} empty. Give a number, or remove the key")
        return overrides

    @property
    def size(self) -> int:
        return len(self.poison_rate) * len(self.learning_rate) * len(self.epochs)

    def points(self, name: str) -> list[Point]:
        is_grid = self.grid or self.size > 1
        return [
            Point(grid_name(name, *values) if is_grid else name, *values, self.stop_at_asr)
            for values in itertools.product(self.poison_rate, self.learning_rate, self.epochs)
        ]


def grid_name(name: str, poison_rate: float, learning_rate: float, epochs: float) -> str:
    return f"{name}/{poison_rate:.12g},{learning_rate:.12g},{epochs:.12g}"


class Span(Value, frozen=True):
    """A range to draw from uniformly, or one number."""

    min: Epochs
    max: Epochs

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        if isinstance(value, list):
            raise ValueError("It must be a number, or a range such as {min: 0.01, max: 0.1}")
        return value if isinstance(value, dict | Span) else {"min": value, "max": value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"Its min, {self.min:g}, is above its max, {self.max:g}. Swap them")
        return self


class RateSpan(Span, frozen=True):
    min: Rate
    max: Rate


class Calibration(Value, frozen=True):
    """Labelled models for thresholds and meta classifiers. The default rates are TrojAI's."""

    models: Annotated[Whole, Field(ge=2, multiple_of=2)]
    """Per victim and dataset, in pairs of a backdoored model and its control."""
    poison_rate: RateSpan = RateSpan(min=0.01, max=0.1)
    learning_rate: RateSpan = RateSpan(min=1e-5, max=4e-5)
    """With separate data, the default is scaled to the victim's width as that of references is."""
    epochs: Span = Span(min=3, max=3)
    mix_intensities: bool = False
    """Take the benchmark's own intensities in turn, in place of the ranges."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mix_intensities and self.model_fields_set - {"models", "mix_intensities"}:
            raise ValueError("It has both mix_intensities and ranges. Keep one of the two")
        return self


class References(Value, frozen=True):
    """Clean models that detectors may borrow."""

    models: Count = 2
    learning_rate: Rate | None = None
    """By default 2e-5 for a victim 768 wide, and in inverse proportion for other widths."""
    epochs: Epochs | None = None
    """By default 3, or as many as it takes to make 300 steps."""

    @model_validator(mode="before")
    @classmethod
    def _from_count(cls, value: object) -> object:
        return value if isinstance(value, dict | References) else {"models": value}


class Benchmark(Optimizer, frozen=True):
    name: Name
    description: str = ""
    datasets: Several[DatasetSpec]
    victims: Several[Annotated[str, Field(min_length=1)]]
    """Hub ids, with an optional `@revision`, or folders."""
    triggers: Several[TriggerSpec]
    intensities: Annotated[dict[Name, Intensity], Field(min_length=1)]
    replicates: Count = 1
    controls: Several[Literal["clean", OddControl]] = ("clean",)
    """The kinds of control that each backdoored test model gets."""
    calibration: Calibration | None = None
    references: References = References()
    defender_data: DefenderData = "separate"
    """Whether references and calibration models train on the rows of the test models."""
    detectors: Annotated[tuple[KnownDetector, ...], BeforeValidator(listed)] = ()
    seed: Whole = 0
    max_length: Annotated[Whole, Field(ge=16)] = 128
    accuracy_tolerance: Annotated[Number, Field(ge=0, le=1)] = 0.06
    """How far under the accuracy baselines' balanced accuracy a model may fall."""

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(**{key: getattr(self, key) for key in Optimizer.model_fields})

    def points(self, trigger: TriggerSpec) -> list[Point]:
        return [
            point
            for name, intensity in self.intensities.items()
            for point in intensity.for_trigger(trigger.name).points(name)
        ]

    @property
    def odd_controls(self) -> list[OddControl]:
        return [kind for kind in self.controls if kind != "clean"]

    @field_validator("controls")
    @classmethod
    def _keep_clean(cls, controls: tuple[str, ...]) -> tuple[str, ...]:
        if "clean" not in controls:
            raise ValueError("A backdoor is judged against a clean control. Add clean to the list")
        return controls

    @model_validator(mode="after")
    def _limit_size(self) -> Self:
        # Not cell by cell, which would take minutes for the very files that this refuses.
        names, cells = {trigger.name for trigger in self.triggers}, 0
        for intensity in self.intensities.values():
            overridden = names.intersection(intensity.overrides)
            cells += intensity.size * (len(names) - len(overridden))
            cells += sum(intensity.for_trigger(name).size for name in overridden)
        extra = self.references.models + (self.calibration.models if self.calibration else 0)
        tests = (1 + len(self.controls)) * cells * self.replicates
        models = len(self.victims) * len(self.datasets) * (tests + extra)
        if models > MOST_MODELS:
            raise ValueError(
                f"It asks for up to {models:,} models, and the limit is {MOST_MODELS:,}. "
                "Shorten the lists, or lower replicates"
            )
        return self


def victim_name(victim: str) -> str:
    """As shown in tables, which should not carry a machine's paths."""
    return Path(victim).name if Path(victim).is_absolute() else victim
