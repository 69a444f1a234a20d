"""The report as one HTML page that asks for nothing outside itself."""

import base64
from dataclasses import dataclass

import jinja2

from heron_bench.leaderboard.detection_tables import models_cell
from heron_bench.leaderboard.grading import Entry, Grade, Leaderboard
from heron_bench.leaderboard.layout import Cell, Report, fraction, percent
from heron_bench.text import printable

LONGEST_OPEN_TABLE = 40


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
    triggers: list[str | None]
    intensities: list[str | None]
    tiles: dict[tuple[str | None, str | None], Tile]


def render_page(board: Leaderboard, report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("heron_bench.leaderboard"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spell_out_controls,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html").render(
        report=report,
        study=board.results.study,
        heat_maps=[list(map(_heat_map, board.entries_on(stratum))) for stratum in board.strata],
        longest_open_table=LONGEST_OPEN_TABLE,
    )


def _spell_out_controls(value: object) -> object:
    # A macro's output is a subclass of str. It is finished markup, with line breaks of its own.
    return printable(value) if type(value) is str else value


def _heat_map(entry: Entry) -> HeatMap:
    has_rates = entry.calibration.threshold is not None
    return HeatMap(
        entry.detector,
        "balanced accuracy" if has_rates else "AUC",
        [group.trigger for group in entry.stratum.at("trigger")],
        [group.intensity for group in entry.stratum.at("intensity")],
        {
            (grade.group.trigger, grade.group.intensity): _tile(grade, has_rates)
            for grade in entry.at("cell")
        },
    )


def _tile(grade: Grade, has_rates: bool) -> Tile:
    rates = ""
    if grade.detection:
        rates = f"{percent(grade.detection).text} / {percent(grade.false_alarms).text}"
    failures = f", {grade.failed} failed" if grade.failed else ""
    headline = percent(grade.balanced_accuracy) if has_rates else fraction(grade.auc)
    return Tile(headline, rates, f"{models_cell(grade.group)}{failures}")
