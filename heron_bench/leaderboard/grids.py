"""Grids of intensities, taken apart into their axes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from heron_bench.leaderboard.groups import SETTINGS, UNKNOWN, Group, Stratum
from heron_bench.zoo.rows import ModelRow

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
            members[point["grid"]][cell.trigger or UNKNOWN] += cell.implants
    grids = {}
    for grid, implants in members.items():
        axes = []
        for setting, name in _AXIS_NAMES.items():
            groups = {
                trigger: _along(setting, models, stratum) for trigger, models in implants.items()
            }
            if any(len(points) > 1 for points in groups.values()):
                values = sorted({value for points in groups.values() for value in points})
                axes.append(GridAxis(name, values, groups))
        if axes:
            grids[grid] = axes
    return grids


def _along(setting: str, implants: Sequence[ModelRow], stratum: Stratum) -> dict[float, Group]:
    by_value = defaultdict(list)
    for model in implants:
        if (value := getattr(model, setting)) is not None:
            by_value[value].append(model)
    return {value: Group.of(by_value[value], stratum.usable) for value in sorted(by_value)}
