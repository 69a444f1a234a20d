"""Write a leaderboard in every format, with the records behind it."""

from pathlib import Path

from heron_bench.leaderboard import exports
from heron_bench.leaderboard.detection_tables import detection_report
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.records import render_records
from heron_bench.storage import write_text


def publish(board: Leaderboard, out: Path) -> None:
    report = detection_report(board)
    files = {
        **render_records(board.results),
        "models.csv": exports.models_csv(board.results),
        "leaderboard.csv": exports.leaderboard_csv(board),
        "leaderboard.md": render_markdown(report, [[] for _ in report.sections]),
    }
    for name, content in files.items():
        write_text(out / name, content)
