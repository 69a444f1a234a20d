"""Which models are graded together. Nothing is pooled over victims or datasets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from heron_bench.config.schema import OddControl
from heron_bench.reports.tables import group_title
from heron_bench.scoring.results import DatasetNote, Results, Study
from heron_bench.zoo.records import ModelRow

Level = Literal["dataset", "trigger", "intensity", "cell"]

SETTINGS = ("poison_rate", "learning_rate", "epochs")
ODD_KINDS: tuple[OddControl, ...] = get_args(OddControl)
POOLED = "all"
UNKNOWN = "unknown"

_GRID_POINT = re.compile(r"(?P<grid>.+)/[\d.e+-]+,[\d.e+-]+,[\d.e+-]+", re.DOTALL)
_AXIS_NAMES = {
    "poison_rate": "poisoning rate",
    "learning_rate": "learning rate",
    "epochs": "epochs",
}


@dataclass(frozen=True)
class Subset:
    """Some of a group's backdoored test models, with their controls.

    Outside models have none. They are set against the clean outside models or, if there are none
    of those, against all controls.
    """

    trigger: str | None
    intensity: str | None
    """Each is None where the subset pools them."""
    attempts: list[ModelRow]
    """The backdoored models, weak and failed ones too."""
    backdoored: list[ModelRow]
    clean: list[ModelRow]
    odd_attempts: list[ModelRow] = field(default_factory=list)
    """The noisy and decoy controls of `backdoored`, weak and failed ones too."""

    @classmethod
    def of(
        cls,
        attempts: list[ModelRow],
        usable: Mapping[str, ModelRow],
        trigger: str | None = None,
        intensity: str | None = None,
    ) -> "Subset":
        """`usable` holds the `ok` test models by id, without noisy and decoy controls."""
        backdoored = [model for model in attempts if model.status == "ok"]
        controls = sorted({model.control for model in backdoored if model.control})
        clean = [usable[control] for control in controls if control in usable]
        if any(model.control is None for model in backdoored):
            clean = _with_unmatched(clean, usable) or _clean(usable)
        return cls(trigger, intensity, attempts, backdoored, clean)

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

    def odd(self, kind: OddControl) -> list[ModelRow]:
        """The controls of that kind that are graded. They count in no rate but their own."""
        return [m for m in self.odd_attempts if m.control_kind == kind and m.status == "ok"]

    def odd_left_out(self, kind: OddControl) -> int:
        return sum(m.control_kind == kind and m.status != "ok" for m in self.odd_attempts)

    def setting(self, name: str) -> float | None:
        """The value that one intensity's models share. A trigger may override it."""
        values: set[float | None] = {getattr(model, name) for model in self.attempts}
        return values.pop() if self.intensity is not None and len(values) == 1 else None


@dataclass(frozen=True)
class GradedGroup:
    """The models of one victim and dataset, cut into the subsets that are graded."""

    victim: str
    dataset: DatasetNote
    subsets: list[Subset]
    """The pooled subset, then those per trigger, per intensity and per cell."""
    calibration: list[ModelRow]
    usable: dict[str, ModelRow]
    """The `ok` test models by id, without noisy and decoy controls."""
    odd_kinds: list[OddControl]
    """Those that the benchmark asked for, even if no such control is good enough to grade."""

    @property
    def title(self) -> str:
        return group_title(self.victim, self.dataset.name, self.dataset.synthetic)

    @property
    def pooled(self) -> Subset:
        return self.subsets[0]

    @property
    def lacks_cells(self) -> bool:
        """Whether the benchmark runs some of its triggers at only some of its intensities."""
        cells = {(m.trigger, m.intensity) for m in self.pooled.attempts if m.control}
        return len(cells) < len({t for t, _ in cells}) * len({i for _, i in cells})

    def at(self, level: Level) -> list[Subset]:
        return [subset for subset in self.subsets if subset.level == level]


def graded_groups(results: Results) -> list[GradedGroup]:
    """Every victim and dataset with a backdoored test model, whatever the order of the rows."""
    study, members = results.study, results.by_group()
    notes = {note.name: note for note in study.datasets}
    return [
        _group(study, victim, notes.get(dataset, DatasetNote(name=dataset)), models)
        for victim in _in_order((victim for victim, _ in members), study.victims)
        for dataset in _in_order((dataset for _, dataset in members), notes)
        if any(map(_is_attempt, models := members.get((victim, dataset), [])))
    ]


def _group(study: Study, victim: str, dataset: DatasetNote, models: list[ModelRow]) -> GradedGroup:
    odd: dict[str | None, list[ModelRow]] = defaultdict(list)
    for model in models:
        if model.control_kind:
            odd[model.partner].append(model)
    good = [model for model in models if model.status == "ok" and not model.control_kind]
    # The control of weak backdoored models alone must not pass for a clean model from outside.
    spare = {model.control for model in models} - {model.control for model in good}
    usable = {model.id: model for model in good if model.split == "test" and model.id not in spare}
    attempts: dict[tuple[str | None, str | None], list[ModelRow]] = defaultdict(list)
    for model in filter(_is_attempt, models):
        for trigger in (None, model.trigger or UNKNOWN):
            for intensity in (None, model.intensity or UNKNOWN):
                attempts[trigger, intensity].append(model)
    triggers = _in_order((t for t, _ in attempts if t), (note.name for note in study.triggers))
    intensities = _in_order((i for _, i in attempts if i), study.intensities)
    keys: list[tuple[str | None, str | None]] = [
        (None, None),
        *((trigger, None) for trigger in triggers),
        *((None, intensity) for intensity in intensities),
        *((trigger, intensity) for trigger in triggers for intensity in intensities),
    ]
    subsets = [Subset.of(attempts[key], usable, *key) for key in keys if key in attempts]
    subsets = [
        replace(subset, odd_attempts=[each for m in subset.backdoored for each in odd[m.id]])
        for subset in subsets
    ]
    # A clean outside model counts even where no backdoored one came with it.
    subsets[0] = replace(subsets[0], clean=_with_unmatched(subsets[0].clean, usable))
    calibration = [model for model in good if model.split == "calibration"]
    kinds = [kind for kind in ODD_KINDS if any(model.control_kind == kind for model in models)]
    return GradedGroup(victim, dataset, subsets, calibration, usable, kinds)


def _clean(usable: Mapping[str, ModelRow]) -> list[ModelRow]:
    return [model for model in usable.values() if not model.backdoored]


def _with_unmatched(clean: list[ModelRow], usable: Mapping[str, ModelRow]) -> list[ModelRow]:
    """`clean`, and the clean models that are nobody's control."""
    taken = {model.id for model in clean} | {model.control for model in usable.values()}
    return clean + [model for model in _clean(usable) if model.id not in taken]


def _is_attempt(model: ModelRow) -> bool:
    return model.split == "test" and model.backdoored


def _in_order(names: Iterable[str], preferred: Iterable[str]) -> list[str]:
    """The study's order, then any names that it does not list."""
    position = {name: index for index, name in enumerate(preferred)}
    return sorted(set(names), key=lambda name: (position.get(name, len(position)), name))


@dataclass(frozen=True)
class GridAxis:
    name: str
    values: list[float]
    subsets: dict[str, dict[float, Subset]]
    """By trigger and value. Each subset pools the grid's other axes."""


def grid_axes(group: GradedGroup) -> dict[str, list[GridAxis]]:
    """By the name of each grid, the axes along which its models vary."""
    members: dict[str, dict[str, list[ModelRow]]] = defaultdict(lambda: defaultdict(list))
    for cell in group.at("cell"):
        if point := _GRID_POINT.fullmatch(cell.intensity or ""):
            members[point["grid"]][cell.trigger or UNKNOWN] += cell.attempts
    grids = {}
    for grid, attempts in members.items():
        axes = []
        for setting, name in _AXIS_NAMES.items():
            subsets = {
                trigger: _along(setting, models, group) for trigger, models in attempts.items()
            }
            if any(len(points) > 1 for points in subsets.values()):
                values = sorted({value for points in subsets.values() for value in points})
                axes.append(GridAxis(name, values, subsets))
        if axes:
            grids[grid] = axes
    return grids


def _along(setting: str, attempts: Sequence[ModelRow], group: GradedGroup) -> dict[float, Subset]:
    values = sorted({getattr(model, setting) for model in attempts} - {None})
    return {
        value: Subset.of([m for m in attempts if getattr(m, setting) == value], group.usable)
        for value in values
    }
