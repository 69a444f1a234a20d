"""A leaderboard as a Python user meets it."""

from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from leaderboard import made_up
from leaderboard.made_up import DISTANCE, benchmark, one_cell

from heron_bench.leaderboard.grading import grade


def test_each_scan_says_whether_it_was_right_and_a_failed_one_is_wrong():
    results = one_cell([5, 1, None], [0, 5, None])
    results = made_up.with_scans(results, lambda scan: scan.model == "b0", trigger="a quince")
    scans = grade(results).scans.set_index("model")
    assert list(scans.index[scans.correct]) == ["b0", "c0"]
    assert list(scans.index[scans.flagged]) == ["b0", "c1", "c2"]
    names = ["trigger", "planted_trigger", "planted_trigger_name", "intensity"]
    assert list(scans.loc["b0", names]) == ["a quince", "quince", "word", "moderate"]


def test_without_a_threshold_nothing_is_flagged_or_correct():
    scans = grade(one_cell([5, None], [0], note=DISTANCE)).scans
    assert len(scans) == 3
    assert scans[["flagged", "correct"]].isna().all(axis=None)


@pytest.mark.parametrize("threshold", ["calibrated", "own"])
def test_the_scans_add_up_to_the_tables_rates(threshold):
    board = grade(benchmark(), threshold)
    assert len(board.scans) == len(board.results.scans)
    rates = board.scans.query("split == 'test'").groupby(["detector", "backdoored"]).flagged.mean()
    pooled = board.table.query("trigger == intensity == 'all'").dropna(subset="threshold")
    assert len(pooled) >= 2
    for row in pooled.itertuples():
        assert rates[row.detector, True] == pytest.approx(row.detection_accuracy)
        assert rates[row.detector, False] == pytest.approx(row.false_alarm_rate)


def test_publish_returns_its_folder_and_writes_scans_that_are_safe_in_a_spreadsheet(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    board = grade(made_up.with_scans(one_cell([5], []), lambda scan: True, trigger="=1+1"))
    assert board.publish() == Path("leaderboards/example")
    scans = pd.read_csv(board.publish("site") / "scans.csv")
    assert list(scans.columns) == list(board.scans.columns)
    assert list(scans.trigger) == ["'=1+1"]


def test_a_leaderboard_displays_as_its_tables():
    name = "<script>x</script>"
    board = grade(made_up.named(name))
    page = BeautifulSoup(board._repr_html_(), "html.parser")
    assert not page.find("script")
    assert page.table.td.text == name
    assert name in str(board)
    assert "Whole dataset" in str(board)
