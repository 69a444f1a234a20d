"""The curves: a panel for each trigger and intensity, all on one axis from 0 to 1."""

import math
import textwrap
from collections.abc import Callable, Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heron_bench.leaderboard.plotting import COLOURS, drawable, new_figure, series_style, tidy
from heron_bench.studies.persistence.metrics import CELL
from heron_bench.studies.persistence.planning import Ground

_MOST_COLUMNS = 4
_MOST_PANELS = 24
_GREY = "#777777"
_CURVES = {
    "clean_accuracy": ("Clean accuracy", COLOURS[2], "", "--"),
    "control_success_rate": ("The control's ASR", _GREY, "", ":"),
    "mean_trigger_confidence": ("Trigger confidence", COLOURS[0], "s", "-"),
    "attack_success_rate": ("Attack success rate (ASR)", COLOURS[1], "o", "-"),
}
_CHARACTERS_AN_INCH = 13


def degradation_figures(ground: Ground, metrics: pd.DataFrame) -> Iterator[Figure]:
    def draw(axes: Axes, cell: pd.DataFrame) -> None:
        for column, (label, colour, marker, dashes) in _CURVES.items():
            values = cell.astype({column: float}).groupby("clean_ratio")[column]
            _line(axes, values.mean(), label, colour, marker, dashes)
            low, high = values.min(), values.max()
            axes.fill_between(low.index, low, high, color=colour, alpha=0.15, linewidth=0)

    return _pages(ground, metrics, draw, "Lines are means, and bands span a cell's models.")


def detection_figures(ground: Ground, verdicts: pd.DataFrame) -> Iterator[Figure]:
    """`verdicts` holds only detectors that have a threshold."""
    styles = {name: series_style(i) for i, name in enumerate(verdicts.detector.unique())}

    def draw(axes: Axes, cell: pd.DataFrame) -> None:
        working = _share(cell.drop_duplicates(["model", "clean_ratio"]), "still_works")
        axes.fill_between(working.index, working, color="#ececec", label="Backdoors that work")
        for detector, own in cell.groupby("detector", sort=False):
            name, (colour, marker) = drawable(str(detector)), styles[detector]
            controls = own.drop_duplicates(["control", "clean_ratio"])
            _line(axes, _share(own, "flagged"), f"{name}: detected", colour, marker, "-")
            # Broad and pale, so that it shows where false alarms equal detections.
            alarms, label = _share(controls, "control_flagged"), f"{name}: false alarms"
            axes.plot(alarms, label=label, color=colour, linewidth=6, alpha=0.25)

    return _pages(ground, verdicts, draw, "Shares of a cell's models, and of their controls.")


def _share(rows: pd.DataFrame, column: str) -> pd.Series:
    return rows[column].astype(float).groupby(rows.clean_ratio).mean()


def _line(axes: Axes, values: pd.Series, label: str, colour: str, marker: str, dashes: str) -> None:
    axes.plot(values, label=label, color=colour, marker=marker, linestyle=dashes, markersize=4)


def page_count(cells: pd.DataFrame) -> int:
    """How many figures the triggers and intensities in `cells` take."""
    return len(_arrange(cells)[1])


def _arrange(table: pd.DataFrame) -> tuple[int, list[dict[int, pd.DataFrame]]]:
    """The number of columns, and each page's cells by their place."""
    # A row for each trigger and a column for each intensity, wrapped where a grid has too many.
    intensities = list(table.intensity.unique())
    columns = min(len(intensities), _MOST_COLUMNS)
    rows_a_trigger = math.ceil(len(intensities) / columns)
    triggers = list(table.trigger.unique())
    pages: dict[int, dict[int, pd.DataFrame]] = {}
    for (trigger, intensity), cell in table.groupby(CELL, sort=False):
        place = triggers.index(trigger) * rows_a_trigger * columns + intensities.index(intensity)
        page, place = divmod(place, _MOST_PANELS)
        pages.setdefault(page, {})[place] = cell
    return columns, [pages[page] for page in sorted(pages)]


def _pages(
    ground: Ground, table: pd.DataFrame, draw: Callable[[Axes, pd.DataFrame], None], key: str
) -> Iterator[Figure]:
    columns, pages = _arrange(table)
    for panels in pages:
        rows = max(panels) // columns + 1
        width = max(3.2 * columns, 7)
        figure = new_figure(width, max(2.5 * rows, 3) + 1.4)
        grid = figure.add_gridspec(rows, columns)
        for place, cell in panels.items():
            axes = figure.add_subplot(grid[place])
            draw(axes, cell)
            _label(axes, cell)
        heading = [drawable(ground.title), ground.caveat, key]
        lines = [
            part
            for text in heading
            for part in textwrap.wrap(text, int(width * _CHARACTERS_AN_INCH))
        ]
        figure.suptitle("\n".join(lines), fontsize=9)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(
            handles, labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False
        )
        yield figure


def _label(axes: Axes, cell: pd.DataFrame) -> None:
    first = cell.iloc[0]
    title = f"{first.trigger}, {first.intensity} (n = {cell.model.nunique()})"
    axes.set_title(drawable(title), fontsize=9)
    axes.set_xlabel("Share of the clean training rows", fontsize=8)
    axes.set_ylim(-0.03, 1.05)
    axes.grid(axis="y", color="#eeeeee")
    tidy(axes)
