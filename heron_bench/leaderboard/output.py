"""Writing a leaderboard in every format, with the records behind it."""

import base64
import json
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import pandas as pd

from heron_bench.leaderboard import figures
from heron_bench.leaderboard.folders import OutputFolder, source_digest
from heron_bench.leaderboard.grading import Entry, Grade, Leaderboard
from heron_bench.leaderboard.groups import SETTINGS
from heron_bench.leaderboard.latex import render_latex
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.records import render_records
from heron_bench.leaderboard.report import Cell, Report, fraction, percent
from heron_bench.leaderboard.tables import (
    defender_data_note,
    detection_report,
    models_cell,
    study_tables,
)
from heron_bench.logs import printable
from heron_bench.scoring.results import Results
from heron_bench.spreadsheets import spreadsheet_csv
from heron_bench.zoo.records import ModelRow

FORMAT_VERSION = 1


def leaderboard_csv(board: Leaderboard) -> str:
    return spreadsheet_csv(_rounded(board.table))


def models_csv(results: Results) -> str:
    synthetic = {dataset.name for dataset in results.study.datasets if dataset.synthetic}
    rows = [
        {**dict(model), "synthetic": model.dataset in synthetic}
        for model in sorted(results.models, key=lambda model: model.id)
    ]
    # As objects, whole numbers stay whole in a column with blanks.
    table = pd.DataFrame(rows, columns=[*ModelRow.model_fields, "synthetic"], dtype=object)
    return spreadsheet_csv(table.astype(dict.fromkeys(SETTINGS, "float64")))


def leaderboard_json(board: Leaderboard) -> str:
    table = _rounded(board.table)
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    content = {**_header(board), "rows": rows}
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def leaderboard_parquet(board: Leaderboard) -> bytes:
    table = _rounded(board.table)
    table.attrs.update(_header(board).items())
    return table.to_parquet(index=False)


def _header(board: Leaderboard) -> dict[str, object]:
    study = board.results.study
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": study.benchmark,
        "zoo_digest": study.zoo_digest,
        "threshold": board.threshold,
        "defender_data": study.defender_data,
        "defender_data_note": defender_data_note(study),
        "datasets": [dataset.model_dump() for dataset in study.datasets],
        "triggers": [trigger.model_dump() for trigger in study.triggers],
    }


def _rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the last digits of computed numbers, which vary between machines."""
    computed = table.select_dtypes("float").columns.difference(["threshold", *SETTINGS])
    return table.round(dict.fromkeys(computed, 12))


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


def _template(name: str) -> jinja2.Template:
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
    return environment.get_template(name)


def render_notebook(report: Report) -> str:
    return _template("notebook.html").render(report=report)


def render_page(board: Leaderboard, report: Report) -> str:
    return _template("page.html").render(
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


def publish(board: Leaderboard, out: Path) -> None:
    """Replace what an earlier run published in `out`, and refuse to replace anything else."""
    report = full_report(board)
    pictures = {
        picture.path: picture.png for section in report.sections for picture in section.pictures
    }
    texts = {
        **render_records(board.results),
        "models.csv": models_csv(board.results),
        "scans.csv": spreadsheet_csv(board.scans),
        "leaderboard.csv": leaderboard_csv(board),
        "leaderboard.json": leaderboard_json(board),
        "leaderboard.md": render_markdown(report),
        "leaderboard.tex": render_latex(report),
        "index.html": render_page(board, report),
    }
    files = {name: text.encode() for name, text in texts.items()} | pictures
    files["leaderboard.parquet"] = leaderboard_parquet(board)
    OutputFolder(out).write(files, source_digest(board))


def full_report(board: Leaderboard) -> Report:
    """What the terminal shows, and the further tables and figures."""
    report = detection_report(board)
    sections = []
    for section, stratum in zip(report.sections, board.strata, strict=True):
        entries = board.entries_on(stratum)
        tables = [*section.tables, *study_tables(stratum, entries)]
        pictures = list(figures.draw_pictures(stratum, entries))
        sections.append(replace(section, tables=tables, pictures=pictures))
    return replace(report, sections=sections)
