"""A benchmark with many triggers, of which some run at one intensity only."""

import pytest
from bs4 import BeautifulSoup
from leaderboard import made_up
from leaderboard.made_up import MANY_TRIGGERS, many_triggers, shown
from rich.cells import cell_len

from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.page import render_page
from heron_bench.leaderboard.tables import detection_report, study_tables

RESULTS = made_up.with_odd_controls(many_triggers([made_up.DBS, made_up.ALWAYS], replicates=1))


@pytest.mark.parametrize("width", [80, 120])
def test_the_terminal_breaks_no_name_and_repeats_the_headings_of_long_tables(width):
    output = shown(RESULTS, width)
    assert max(map(cell_len, output.splitlines())) <= width
    cells = output.partition("By cell")[2]
    assert set(MANY_TRIGGERS) <= set(cells.replace(",", " ").split())
    assert cells.count("Trigger, Intensity") == 2


def test_pooled_rows_say_when_they_hold_different_cells():
    note = "Not every trigger was run at every intensity"
    assert shown(RESULTS).count(note) == 2
    assert note not in shown(made_up.benchmark([made_up.ALWAYS]))


def test_a_very_long_table_of_cells_is_left_to_the_files():
    board = grade(many_triggers(list(map(made_up.detector, "abcde")), replicates=1))
    brief, whole = board.report.sections[0], detection_report(board).sections[0]
    assert [table.title for table in whole.tables if table not in brief.tables] == ["By cell"]
    assert "145 rows by cell" in brief.notes[-1]


def test_the_heat_map_has_a_row_for_each_trigger():
    board = grade(RESULTS)
    heat_map = BeautifulSoup(render_page(board, board.report), "html.parser").select_one(".heat")
    tiles = {row.th.text: len(row.select(".tile")) for row in heat_map.select("tr")[1:]}
    assert tiles == dict(zip(MANY_TRIGGERS, [2] * 12 + [1] * 5, strict=True))


def test_the_mean_false_trigger_rate_stands_beside_attack_success_and_counts_weak_models():
    results = made_up.benchmark([made_up.ALWAYS], replicates=2)
    for id, rate in ("word-moderate-0", 0.1), ("word-moderate-1", 0.3):
        results = made_up.with_models(
            results, lambda row, id=id: row.backdoored and id in row.id, false_trigger_rate=rate
        )
    results = made_up.with_models(results, lambda row: row.false_trigger_rate == 0.3, status="weak")
    board = grade(results)
    tables = {table.title: table for table in study_tables(board.groups[0], board.entries)}
    table = tables["Attack success rate"]
    assert table.cell_headings[-1] == "False triggers"
    assert [row.cells[-1].value for row in table.rows] == [0.2, None, None, None]
