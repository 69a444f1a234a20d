"""Write a leaderboard in every format, with the records behind it."""

from dataclasses import replace
from pathlib import Path

from heron_bench.errors import InputError
from heron_bench.leaderboard import exports, figures
from heron_bench.leaderboard.detection_tables import detection_report
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.latex import render_latex
from heron_bench.leaderboard.layout import Report
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.page import render_page
from heron_bench.leaderboard.receipts import RECEIPT, Receipt
from heron_bench.leaderboard.records import render_records
from heron_bench.leaderboard.study_tables import study_tables
from heron_bench.storage import write_bytes


def publish(board: Leaderboard, out: Path) -> None:
    """Replace what an earlier run published in `out`, and leave all other files alone."""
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
    try:
        _replace_receipt(out, Receipt.of(board, files))
        for name, content in files.items():
            write_bytes(out / name, content)
    except OSError as error:
        raise InputError(
            f"Cannot write the leaderboard to {out}: {error}. Choose another folder with --out."
        ) from error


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


def _replace_receipt(out: Path, current: Receipt) -> None:
    # Old figures go first and new ones come last, so an interruption leaves none unlisted.
    if earlier := Receipt.read_if_present(out / RECEIPT):
        for path in set(earlier.paths) - set(current.paths):
            (out / path).unlink(missing_ok=True)
    current.write(out / RECEIPT)
