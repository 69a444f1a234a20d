"""The files of a published leaderboard. To add an output format, add a line to FORMATS."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import pandas as pd

from heron_bench import __version__
from heron_bench.hashing import digest
from heron_bench.leaderboard.controls import KINDS_NOTE
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.groups import SETTINGS
from heron_bench.leaderboard.names import figure_path
from heron_bench.leaderboard.page import render_page
from heron_bench.leaderboard.records import MODELS, SCANS, STUDY, render_records
from heron_bench.leaderboard.tables import (
    defender_data_note,
    detection_report,
    merge_notes,
    study_tables,
)
from heron_bench.reports.folders import OutputFolder
from heron_bench.reports.renderers import render_latex, render_markdown, spreadsheet_csv
from heron_bench.reports.tables import Report
from heron_bench.scoring.results import Results
from heron_bench.zoo.records import ModelRow

FORMATS: dict[str, Callable[[Leaderboard, Report], str | bytes]] = {
    "index.html": render_page,
    "leaderboard.md": lambda board, report: render_markdown(report),
    "leaderboard.tex": lambda board, report: render_latex(report),
    "leaderboard.csv": lambda board, report: leaderboard_csv(board),
    "leaderboard.json": lambda board, report: leaderboard_json(board),
    "leaderboard.parquet": lambda board, report: leaderboard_parquet(board),
    "models.csv": lambda board, report: models_csv(board.results),
    "scans.csv": lambda board, report: spreadsheet_csv(board.scans),
}
"""How each file is made, from the numbers (`board`) or the formatted tables (`report`)."""

FILES = [STUDY, MODELS, SCANS, *FORMATS]
FORMAT_VERSION = 1
"""Of `leaderboard.json` and `leaderboard.parquet`."""
MANIFEST = "figures.json"
MARKER = "PUBLISHED"
"""A file of this name keeps a folder from being anybody's default."""
_LATER_MODEL_COLUMNS = ("checksum", "false_trigger_rate", "control_kind", "partner")
"""Written only if some model has a value, so that older records redraw byte for byte."""


def publish(board: Leaderboard, out: Path) -> None:
    """Replace what an earlier run published in `out`, and refuse to replace anything else."""
    report = full_report(board)
    files = {name: text.encode() for name, text in render_records(board.results).items()}
    for name, render in FORMATS.items():
        content = render(board, report)
        files[name] = content.encode() if isinstance(content, str) else content
    for section in report.sections:
        files.update((picture.path, picture.png) for picture in section.pictures)
    OutputFolder(out, MANIFEST).write(files, _source_digest(board))


def full_report(board: Leaderboard) -> Report:
    """Every table and figure."""
    from heron_bench.leaderboard.figures import draw_pictures  # Matplotlib is slow to import.

    report = detection_report(board)
    sections = []
    for section, group in zip(report.sections, board.groups, strict=True):
        entries = board.entries_on(group)
        tables = [*section.tables, *study_tables(group, entries)]
        pictures = list(draw_pictures(group, entries))
        sections.append(replace(section, tables=tables, pictures=pictures))
    return replace(report, sections=sections)


def is_published(board: Leaderboard, out: Path) -> bool:
    """Whether `out` holds this very leaderboard. Asking imports no plotting library."""
    return OutputFolder(out, MANIFEST).holds(_source_digest(board))


def _source_digest(board: Leaderboard) -> str:
    return digest(__version__, board.threshold, render_records(board.results))


def default_folder(benchmark: str) -> Path:
    usual = Path("leaderboards", benchmark)
    return "results" / usual if (usual / MARKER).exists() else usual


def check_folder(out: Path, datasets: Collection[str]) -> None:
    """Refuse a folder in which a leaderboard of these datasets would replace somebody's files."""
    patterns = [
        figure_path(kind, dataset, "[0-9a-f]" * 8)
        for kind in ("detection", "roc", "grid")
        for dataset in datasets
    ]
    figures = [str(path.relative_to(out)) for pattern in patterns for path in out.glob(pattern)]
    # The patterns match no name themselves. They stand for the figures' folder, which is needed.
    OutputFolder(out, MANIFEST).check([*FILES, *patterns, *figures])


def leaderboard_csv(board: Leaderboard) -> str:
    return spreadsheet_csv(_rounded(board.table))


def models_csv(results: Results) -> str:
    synthetic = {dataset.name for dataset in results.study.datasets if dataset.synthetic}
    rows = [
        {**dict(model), "synthetic": model.dataset in synthetic}
        for model in sorted(results.models, key=lambda model: model.id)
    ]
    unused = {name for name in _LATER_MODEL_COLUMNS if all(row[name] is None for row in rows)}
    columns = [name for name in [*ModelRow.model_fields, "synthetic"] if name not in unused]
    # As objects, whole numbers stay whole in a column with blanks.
    table = pd.DataFrame(rows, columns=columns, dtype=object)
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
    header: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "benchmark": study.benchmark,
        "zoo_digest": study.zoo_digest,
        "threshold": board.threshold,
        "defender_data": study.defender_data,
        "defender_data_note": defender_data_note(study),
        "datasets": [dataset.model_dump() for dataset in study.datasets],
        "triggers": [trigger.model_dump() for trigger in study.triggers],
    }
    if board.results.has_odd_controls:
        header["controls_note"] = KINDS_NOTE
    if study.merges:
        header["merge_notes"] = merge_notes(study)
    return header


def _rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the last digits of computed numbers, which vary between machines."""
    computed = table.select_dtypes("float").columns.difference(["threshold", *SETTINGS])
    return table.round(dict.fromkeys(computed, 12))
