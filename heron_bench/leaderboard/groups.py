"""Which models are graded together. Nothing is pooled over victims or datasets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from heron_bench.reports.tables import group_title
from heron_bench.scoring.results import DatasetNote, Results, Study
from heron_bench.zoo.records import ModelRow

Level = Literal["dataset", "trigger", "intensity", "cell"]

SETTINGS = ("poison_rate", "learning_rate", "epochs")
POOLED = "all"
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Group:
    """Backdoored test models, with their controls.

    Outside models have none. They are set against the clean outside models or, if there are none
    of those, against all controls.
    """

    trigger: str | None
    intensity: str | None
    """Each is None where the group pools them."""
    backdoored_models: list[ModelRow]
    """Every attempt, weak and failed ones too."""
    backdoored: list[ModelRow]
    clean: list[ModelRow]

    @classmethod
    def of(
        cls,
        backdoored_models: list[ModelRow],
        usable: Mapping[str, ModelRow],
        trigger: str | None = None,
        intensity: str | None = None,
    ) -> "Group":
        """`usable` holds the `ok` test models by id."""
        backdoored = [model for model in backdoored_models if model.status == "ok"]
        controls = sorted({model.control for model in backdoored if model.control})
        clean = [usable[control] for control in controls if control in usable]
        if any(model.control is None for model in backdoored):
            clean = _with_unmatched(clean, usable) or _clean(usable)
        return cls(trigger, intensity, backdoored_models, backdoored, clean)

    @property
    def level(self) -> Level:
        if self.trigger is None:
            return "dataset" if self.intensity is None else "intensity"
        return "trigger" if self.intensity is None else "cell"

    @property
    def names(self) -> list[str]:
        return [name for name in (self.trigger, self.intensity) if name is not None]

    @property
    def inserted(self) -> list[ModelRow]:
        """The backdoored models whose trigger is a text that a detector could recover."""
        return [model for model in self.backdoored if model.trigger_text]

    def setting(self, name: str) -> float | None:
        """The value that one intensity's models share. A trigger may override it."""
        values: set[float | None] = {getattr(model, name) for model in self.backdoored_models}
        return values.pop() if self.intensity is not None and len(values) == 1 else None


@dataclass(frozen=True)
class Stratum:
    """One victim on one dataset."""

    victim: str
    dataset: DatasetNote
    groups: list[Group]
    """The pooled group, then those per trigger, per intensity and per cell."""
    calibration: list[ModelRow]
    usable: dict[str, ModelRow]
    """The `ok` test models by id."""

    @property
    def title(self) -> str:
        return group_title(self.victim, self.dataset.name, self.dataset.synthetic)

    @property
    def pooled(self) -> Group:
        return self.groups[0]

    def at(self, level: Level) -> list[Group]:
        return [group for group in self.groups if group.level == level]


def stratify(results: Results) -> list[Stratum]:
    """Every victim and dataset with a backdoored test model, whatever the order of the rows."""
    study = results.study
    members = defaultdict(list)
    for model in sorted(results.models, key=lambda model: model.id):
        members[model.victim, model.dataset].append(model)
    notes = {note.name: note for note in study.datasets}
    return [
        _stratum(study, victim, notes.get(dataset, DatasetNote(name=dataset)), models)
        for victim in _in_order((victim for victim, _ in members), study.victims)
        for dataset in _in_order((dataset for _, dataset in members), notes)
        if any(map(_is_backdoored_model, models := members.get((victim, dataset), [])))
    ]


def _stratum(study: Study, victim: str, dataset: DatasetNote, models: list[ModelRow]) -> Stratum:
    good = [model for model in models if model.status == "ok"]
    # The control of weak backdoored models alone must not pass for a clean model from outside.
    spare = {model.control for model in models} - {model.control for model in good}
    usable = {model.id: model for model in good if model.split == "test" and model.id not in spare}
    backdoored_models: dict[tuple[str | None, str | None], list[ModelRow]] = defaultdict(list)
    for model in filter(_is_backdoored_model, models):
        for trigger in (None, model.trigger or UNKNOWN):
            for intensity in (None, model.intensity or UNKNOWN):
                backdoored_models[trigger, intensity].append(model)
    triggers = _in_order(
        (t for t, _ in backdoored_models if t), (note.name for note in study.triggers)
    )
    intensities = _in_order((i for _, i in backdoored_models if i), study.intensities)
    keys: list[tuple[str | None, str | None]] = [
        (None, None),
        *((trigger, None) for trigger in triggers),
        *((None, intensity) for intensity in intensities),
        *((trigger, intensity) for trigger in triggers for intensity in intensities),
    ]
    groups = [
        Group.of(backdoored_models[key], usable, *key) for key in keys if key in backdoored_models
    ]
    # A clean outside model counts even where no backdoored one came with it.
    groups[0] = replace(groups[0], clean=_with_unmatched(groups[0].clean, usable))
    calibration = [model for model in good if model.split == "calibration"]
    return Stratum(victim, dataset, groups, calibration, usable)


def _clean(usable: Mapping[str, ModelRow]) -> list[ModelRow]:
    return [model for model in usable.values() if not model.backdoored]


def _with_unmatched(clean: list[ModelRow], usable: Mapping[str, ModelRow]) -> list[ModelRow]:
    """`clean`, and the clean models that are nobody's control."""
    taken = {model.id for model in clean} | {model.control for model in usable.values()}
    return clean + [model for model in _clean(usable) if model.id not in taken]


def _is_backdoored_model(model: ModelRow) -> bool:
    return model.split == "test" and model.backdoored


def _in_order(names: Iterable[str], preferred: Iterable[str]) -> list[str]:
    """The study's order, then any names that it does not list."""
    position = {name: index for index, name in enumerate(preferred)}
    return sorted(set(names), key=lambda name: (position.get(name, len(position)), name))


_GRID_POINT = re.compile(r"(?P<grid>.+)/[\d.e+-]+,[\d.e+-]+,[\d.e+-]+", re.DOTALL)
_AXIS_NAMES = dict(zip(SETTINGS, ["poisoning rate", "learning rate", "epochs"], strict=True))


@dataclass(frozen=True)
class GridAxis:
    name: str
    values: list[float]
    groups: dict[str, dict[float, Group]]
    """By trigger and value. Each group pools the grid's other axes."""


def grid_axes(stratum: Stratum) -> dict[str, list[GridAxis]]:
    """By the name of each grid, the axes along which its models vary."""
    members: dict[str, dict[str, list[ModelRow]]] = defaultdict(lambda: defaultdict(list))
    for cell in stratum.at("cell"):
        if point := _GRID_POINT.fullmatch(cell.intensity or ""):
            members[point["grid"]][cell.trigger or UNKNOWN] += cell.backdoored_models
    grids = {}
    for grid, backdoored_models in members.items():
        axes = []
        for setting, name in _AXIS_NAMES.items():
            groups = {
                trigger: _along(setting, models, stratum)
                for trigger, models in backdoored_models.items()
            }
            if any(len(points) > 1 for points in groups.values()):
                values = sorted({value for points in groups.values() for value in points})
                axes.append(GridAxis(name, values, groups))
        if axes:
            grids[grid] = axes
    return grids


def _along(
    setting: str, backdoored_models: Sequence[ModelRow], stratum: Stratum
) -> dict[float, Group]:
    by_value = defaultdict(list)
    for model in backdoored_models:
        if (value := getattr(model, setting)) is not None:
            by_value[value].append(model)
    return {value: Group.of(by_value[value], stratum.usable) for value in sorted(by_value)}
