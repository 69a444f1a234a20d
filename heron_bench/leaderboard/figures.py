"""The published figures. Each names its dataset and victim, so that it can be used alone."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from heron_bench import statistics
from heron_bench.hashing import digest
from heron_bench.leaderboard.grading import Entry, Grade
from heron_bench.leaderboard.groups import GradedGroup, GridAxis, Level, Subset, grid_axes
from heron_bench.leaderboard.names import figure_path
from heron_bench.reports.plots import (
    COLOURS,
    drawable,
    figure_bytes,
    new_figure,
    series_style,
    tidy,
)
from heron_bench.reports.tables import Picture
from heron_bench.statistics import Estimate, Floats

MOST_CELLS = 120
"""A chart with more rows than this is too tall to read, and shows triggers instead."""
SHARES = (0, 0.25, 0.5, 0.75, 1)
GRID_LINES = "#e4e4e4"


class Measure(NamedTuple):
    label: str
    field: str
    colour: str
    line: Literal["solid", "dashed"] = "solid"

    def of(self, grades: Sequence[Grade]) -> tuple[Floats, Floats]:
        """The values, and their distances to each end of their intervals. NaN where blank."""
        blank = Estimate(math.nan, math.nan, math.nan)
        values, low, high = np.array([getattr(grade, self.field) or blank for grade in grades]).T
        return values, np.abs([values - low, high - values])


DETECTED = Measure("Detected", "detection", COLOURS[0])
FALSE_ALARMS = Measure("False alarms", "false_alarms", COLOURS[1], "dashed")
AUC = Measure("AUC (no threshold)", "auc", "#777777")


def draw_pictures(group: GradedGroup, entries: Sequence[Entry]) -> Iterator[Picture]:
    def picture(name: str, title: str, caption: str, figure: Figure) -> Picture:
        figure.suptitle(_wrapped(f"{title}: {group.title}", 11 * figure.get_figwidth()), size=10)
        mark = digest(group.victim, group.dataset.name, title)[:8]
        path = figure_path(name, group.dataset.name, mark)
        return Picture(path, title, caption, figure_bytes(figure))

    if not (entries and group.pooled.backdoored):
        return
    caption = "Lines are 95% intervals. The counts are backdoored + clean models."
    yield picture("detection", "Detection and false alarms", caption, _detection(group, entries))
    if group.pooled.clean:
        caption = "A marker shows the threshold in use. Failed scans keep a curve from the corners."
        yield picture("roc", "ROC curves", caption, _roc(group, entries))
    for name, axes in grid_axes(group).items():
        caption = "Each point pools the grid's other axes, and carries a 95% interval."
        yield picture("grid", f"Detection along the grid {name}", caption, _grid(axes, entries))


def _measures(entry: Entry) -> list[Measure]:
    return [AUC] if entry.calibration.threshold is None else [DETECTED, FALSE_ALARMS]


def _wrapped(text: str, width: float) -> str:
    return textwrap.fill(drawable(text), int(width), max_lines=3, placeholder="...")


def _counts(subset: Subset) -> str:
    return f"({len(subset.backdoored)} + {len(subset.clean)})"


def _panels(count: int, height: float, margin: float) -> tuple[Figure, list[Axes]]:
    """Panels with shared axes, in rows of up to four. `margin` is room for labels, in inches."""
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    figure = new_figure(max(5.5, margin + 2.2 * columns), 0.9 + height * rows)
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    for panel in panels[:count]:
        tidy(panel)
        panel.set_xticks(SHARES)
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.set_xlim(-0.03, 1.03)
    return figure, panels[:count]


def _legend(figure: Figure, keys: dict[str, Line2D]) -> None:
    labels = [_wrapped(label, 30) for label in keys]
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * max(map(len, labels)))))
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.18 * lines)
    figure.legend(
        keys.values(), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8
    )


def _detection(group: GradedGroup, entries: Sequence[Entry]) -> Figure:
    level: Level = "cell" if len(group.at("cell")) <= MOST_CELLS else "trigger"
    subsets = group.at(level)
    figure, panels = _panels(len(entries), height=0.6 + 0.32 * len(subsets), margin=2.2)
    rows, keys = np.arange(len(subsets)), {}
    for panel, entry in zip(panels, entries, strict=True):
        measures = _measures(entry)
        for index, measure in enumerate(measures):
            values, errors = measure.of(entry.at(level))
            places = rows + 0.36 * (index - (len(measures) - 1) / 2)
            panel.barh(places, values, 0.34, color=measure.colour, alpha=0.4)
            # The marker keeps a measured zero apart from a blank.
            panel.errorbar(values, places, xerr=errors, fmt="o", ms=3, lw=1, color=measure.colour)
            keys[measure.label] = Line2D([], [], color=measure.colour, marker="o", ms=4)
        panel.set_title(_wrapped(entry.detector, 26), size=9)
        panel.grid(axis="x", color=GRID_LINES)
    labels = [_wrapped(f"{', '.join(subset.names)} {_counts(subset)}", 44) for subset in subsets]
    panels[0].set_yticks(rows, labels)
    panels[0].set_ylim(len(subsets) - 0.5, -0.5)
    _legend(figure, keys)
    return figure


def _roc(group: GradedGroup, entries: Sequence[Entry]) -> Figure:
    triggers = [subset for subset in group.at("trigger") if subset.clean]
    subsets = [group.pooled, *triggers] if len(triggers) > 1 else triggers
    figure, panels = _panels(len(subsets), height=2.4, margin=0.7)
    keys = {}
    for panel, subset in zip(panels, subsets, strict=True):
        panel.plot([0, 1], [0, 1], color="#bbbbbb", lw=0.8, linestyle="dotted")
        for index, entry in enumerate(entries):
            colour, marker = series_style(index)
            # Earlier curves are wider, so that they still show under a later one.
            width = 2.4 - 1.4 * index / max(1, len(entries) - 1)
            panel.plot(*statistics.roc_curve(*entry.samples(subset)), color=colour, lw=width)
            grade = entry.grade(subset)
            if grade.detection and grade.false_alarms:
                point = grade.false_alarms.value, grade.detection.value
                panel.plot(*point, marker, color=colour, mec="white", ms=7, zorder=3, clip_on=False)
            keys[entry.detector] = Line2D([], [], color=colour, marker=marker, ms=4)
        name = subset.trigger or "all triggers"
        panel.set_title(_wrapped(f"{name} {_counts(subset)}", 26), size=9)
        panel.set_xlabel(FALSE_ALARMS.label, size=8)
        panel.set_box_aspect(1)
        _share_axis(panel, DETECTED.label)
    _legend(figure, keys)
    return figure


def _share_axis(panel: Axes, label: str) -> None:
    panel.set_ylim(-0.03, 1.03)
    panel.set_yticks(SHARES)
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    place = panel.get_subplotspec()
    if place and place.is_first_col():
        panel.set_ylabel(label, size=8)


def _grid(axes: Sequence[GridAxis], entries: Sequence[Entry]) -> Figure:
    figure = new_figure(max(5.5, 0.8 + 2.6 * len(axes)), 1.2 + 1.5 * len(entries))
    panels = figure.subplots(len(entries), len(axes), sharex="col", sharey=True, squeeze=False)
    keys: dict[str, Line2D] = {}
    for row, entry in zip(panels, entries, strict=True):
        for panel, axis in zip(row, axes, strict=True):
            keys |= _draw_along(panel, axis, entry)
            tidy(panel)
            panel.grid(axis="y", color=GRID_LINES)
            suffix = "\nAUC" if _measures(entry) == [AUC] else ""
            _share_axis(panel, _wrapped(entry.detector, 20) + suffix)
    for panel, axis in zip(panels[-1], axes, strict=True):
        labels = [f"{value:g}" for value in axis.values]
        panel.set_xticks(range(len(labels)), labels, rotation=45 if len(labels) > 5 else 0)
        panel.set_xlim(-0.4, len(labels) - 0.6)
        panel.set_xlabel(axis.name, size=9)
    if any(DETECTED in _measures(entry) for entry in entries):
        keys[DETECTED.label] = Line2D([], [], color="#444444")
        keys[FALSE_ALARMS.label] = Line2D([], [], color="#444444", linestyle=FALSE_ALARMS.line)
    _legend(figure, keys)
    return figure


def _draw_along(panel: Axes, axis: GridAxis, entry: Entry) -> dict[str, Line2D]:
    """Draw each trigger's lines, side by side so that their intervals do not hide each other."""
    keys, measures = {}, _measures(entry)
    lines = len(axis.subsets) * len(measures)
    for index, (trigger, points) in enumerate(axis.subsets.items()):
        colour, marker = series_style(index)
        grades = [entry.grade(subset) for subset in points.values()]
        for order, measure in enumerate(measures):
            shift = min(0.06, 0.5 / lines) * (index * len(measures) + order - (lines - 1) / 2)
            places = [axis.values.index(value) + shift for value in points]
            values, errors = measure.of(grades)
            fill = "white" if measure == FALSE_ALARMS else colour
            panel.errorbar(places, values, errors, fmt="none", ecolor=colour, lw=0.8, alpha=0.4)
            panel.plot(
                places, values, marker, color=colour, ls=measure.line, mfc=fill, ms=4, lw=1.2
            )
        keys[f"{trigger} trigger"] = Line2D([], [], color=colour, marker=marker, ms=4, ls="none")
    return keys
