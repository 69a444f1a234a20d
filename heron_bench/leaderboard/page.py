"""A leaderboard as one web page, with a heat map of each detector's cells."""

from dataclasses import dataclass

from heron_bench.leaderboard.grading import Entry, Grade, Leaderboard
from heron_bench.leaderboard.tables import headline_tables, models_cell
from heron_bench.reports.renderers import render_template
from heron_bench.reports.tables import Cell, Report, fraction, percent

LONGEST_OPEN_TABLE = 40
MOST_TRIGGERS_ACROSS = 8
"""More would not fit the page's width, and go down the side of a heat map."""


@dataclass(frozen=True)
class Tile:
    headline: Cell
    rates: str
    counts: str


@dataclass(frozen=True)
class HeatMap:
    """One detector's cells."""

    detector: str
    measure: str
    columns: list[str | None]
    rows: list[str | None]
    tiles: dict[tuple[str | None, str | None], Tile]
    """By column and row."""


def render_page(board: Leaderboard, report: Report) -> str:
    return render_template(
        "heron_bench.leaderboard",
        "page.html",
        report=report,
        study=board.results.study,
        heat_maps=[list(map(_heat_map, board.entries_on(group))) for group in board.groups],
        headlines=[len(headline_tables(board.entries_on(group))) for group in board.groups],
        longest_open_table=LONGEST_OPEN_TABLE,
    )


def _heat_map(entry: Entry) -> HeatMap:
    has_rates = entry.calibration.threshold is not None
    measure = "balanced accuracy" if has_rates else "AUC"
    triggers = [subset.trigger for subset in entry.group.at("trigger")]
    intensities = [subset.intensity for subset in entry.group.at("intensity")]
    tiles = {
        (grade.subset.trigger, grade.subset.intensity): _tile(grade, has_rates)
        for grade in entry.at("cell")
    }
    if len(triggers) <= max(MOST_TRIGGERS_ACROSS, len(intensities)):
        return HeatMap(entry.detector, measure, triggers, intensities, tiles)
    turned = {(intensity, trigger): tile for (trigger, intensity), tile in tiles.items()}
    return HeatMap(entry.detector, measure, intensities, triggers, turned)


def _tile(grade: Grade, has_rates: bool) -> Tile:
    rates = ""
    if grade.detection:
        rates = f"{percent(grade.detection).text} / {percent(grade.false_alarms).text}"
    failures = f", {grade.failed} failed" if grade.failed else ""
    headline = percent(grade.balanced_accuracy) if has_rates else fraction(grade.auc)
    return Tile(headline, rates, f"{models_cell(grade.subset)}{failures}")
