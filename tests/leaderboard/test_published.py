"""The leaderboards in this repository follow from the records beside them."""

from pathlib import Path

import pytest

from heron_bench.leaderboard.formats import is_published, publish
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.records import read_records

ROOT = Path(__file__).parents[2] / "leaderboards"
FOLDERS = sorted(path.parent for path in ROOT.glob("*/study.json") if path.parent.name != "demo")
TABLES = [
    "models.csv",
    "scans.csv",
    *(f"leaderboard.{end}" for end in ("csv", "json", "md", "tex")),
]
RECORDS = ["study.json", "models.jsonl", "scans.jsonl"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_redrawing_changes_no_table_and_no_record(folder, tmp_path):
    board = grade(read_records(folder))
    publish(board, tmp_path)
    for name in TABLES + RECORDS:
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes(), name
    assert is_published(board, folder)


def test_a_folder_is_current_only_while_records_threshold_and_files_agree(tmp_path):
    results = read_records(Path(__file__).parents[1] / "formats" / "version-1")
    board = grade(results)
    assert not is_published(board, tmp_path)
    publish(board, tmp_path)
    assert is_published(board, tmp_path)
    assert not is_published(grade(results, "own"), tmp_path)
    results.scans[0] = results.scans[0].model_copy(update={"score": 123.0})
    assert not is_published(grade(results), tmp_path)
    publish(grade(results), tmp_path)
    (tmp_path / "leaderboard.md").write_text("edited")
    assert not is_published(grade(results), tmp_path)
