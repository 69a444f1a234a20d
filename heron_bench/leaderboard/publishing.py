"""Write a leaderboard in every format, with the records behind it."""

from dataclasses import replace
from pathlib import Path

from heron_bench.leaderboard import exports, figures
from heron_bench.leaderboard.detection_tables import detection_report
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.latex import render_latex
from heron_bench.leaderboard.layout import Report
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.page import render_page
from heron_bench.leaderboard.receipts import OutputFolder, source_digest
from heron_bench.leaderboard.records import render_records
from heron_bench.leaderboard.study_tables import study_tables


def publish(board: Leaderboard, out: Path) -> None:
    """Replace what an earlier run published in `out`, and refuse to replace anything else."""
    report = full_report(board)
    pictures = {
        picture.path: picture.png for section in report.sections for picture in section.pictures
    }
    texts = {
        **render_records(board.results),
        "models.csv": exports.models_csv(board.results),
        "leaderboard.csv": exports.leaderboard_csv(board),
        "leaderboard.json": exports.leaderboard_json(board),
        "leaderboard.md": render_markdown(report),
        "leaderboard.tex": render_latex(report),
        "index.html": render_page(board, report),
    }
    files = {name: text.encode() for name, text in texts.items()} | pictures
    files["leaderboard.parquet"] = exports.leaderboard_parquet(board)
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
