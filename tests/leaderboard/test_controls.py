"""Noisy and decoy controls have false alarms of their own, and change no other number."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from leaderboard import made_up
from leaderboard.made_up import DISTANCE, benchmark, one_cell, with_models, with_odd_controls

from heron_bench.errors import InputError
from heron_bench.leaderboard.comparison import compare
from heron_bench.leaderboard.controls import KINDS_NOTE
from heron_bench.leaderboard.formats import models_csv
from heron_bench.leaderboard.grading import grade, scan_table
from heron_bench.leaderboard.records import read_records
from heron_bench.leaderboard.sources import merge
from heron_bench.leaderboard.tables import merge_notes, study_tables
from heron_bench.statistics import wilson

PLAIN = benchmark()


def fooled_by_decoys(results):
    return with_odd_controls(results, lambda scan, kind: 99.0 if kind == "decoy" else -99.0)


def without(results, *ids):
    models = [row for row in results.models if row.id not in ids]
    return replace(results, models=models, scans=[s for s in results.scans if s.model not in ids])


def test_odd_controls_change_no_other_number():
    plain, odd = grade(PLAIN), grade(fooled_by_decoys(PLAIN))
    pd.testing.assert_frame_equal(odd.table[plain.table.columns], plain.table)
    pd.testing.assert_frame_equal(*(compare(each, "distance", "always") for each in (plain, odd)))
    further = [study_tables(each.groups[0], each.entries) for each in (plain, odd)]
    assert further[0] == further[1]


def test_an_outside_model_is_never_set_against_odd_controls():
    results = one_cell([5], [0])
    outside = made_up.backdoored_model("outside", None, trigger="unknown")
    scan = results.scans[0].model_copy(update={"model": "outside"})
    results = replace(results, models=[*results.models, outside], scans=[*results.scans, scan])
    table = grade(fooled_by_decoys(results)).table
    assert set(table.clean) == {1}
    assert set(table.false_alarm_rate) == {0}
    assert set(table.query("trigger == 'unknown'").decoy) == {0}


def test_each_level_counts_the_controls_of_its_own_backdoored_models():
    results = with_odd_controls(
        PLAIN, lambda scan, kind: 99.0 if kind == "decoy" and "word-mod" in scan.model else -99.0
    )
    table = grade(results).table.query("detector == 'distance'").set_index(["trigger", "intensity"])
    assert table.noisy.equals(table.backdoored)
    assert set(table.noisy_false_alarm_rate) == {0}
    assert table.decoy_false_alarm_rate[lambda rate: rate > 0].to_dict() == {
        ("all", "all"): 0.25,
        ("word", "all"): 0.5,
        ("all", "moderate"): 0.5,
        ("word", "moderate"): 1,
    }


def test_a_failed_scan_is_a_false_alarm_and_an_inaccurate_control_is_left_out():
    results = with_odd_controls(one_cell([5, 5, 5], [0, 0, 0]), kinds=["noisy"])
    results = made_up.with_scans(results, lambda scan: scan.model == "noisy-b0", score=None)
    results = with_models(results, lambda row: row.id == "noisy-b1", status="weak")
    row = made_up.pooled(results)
    assert (row.backdoored, row.failed, row.false_alarm_rate) == (3, 0, 0)
    assert (row.noisy, row.noisy_failed, row.noisy_left_out, row.decoy) == (2, 1, 1, 0)
    rate = row.filter(like="noisy_false_alarm_rate")
    assert tuple(rate) == pytest.approx(tuple(wilson(0.5, 2)))
    table = grade(results).report.sections[0].tables[1]
    assert table.cell_headings == ["Clean", "Noisy", "Failed"]
    assert str(table.rows[0].cells[1]) == "50% (9\N{EN DASH}91; 1 of 2)"
    assert table.note.endswith("1 noisy.")


def test_snapshots_of_one_run_count_once_in_the_interval():
    results = with_odd_controls(one_cell([5, 5, 5], [0, 0, 0]))
    row = made_up.pooled(with_models(results, lambda m: m.control_kind == "decoy", family="run"))
    assert (row.decoy, row.decoy_families) == (3, 1)
    assert row.decoy_false_alarm_rate_high == pytest.approx(wilson(0, 1).high)


def test_without_a_threshold_there_are_counts_and_no_rates():
    results = with_odd_controls(one_cell([5], [0], note=DISTANCE))
    row = made_up.pooled(results)
    assert row.noisy == 1
    assert pd.isna(row.noisy_false_alarm_rate)
    assert "False alarms by kind of control" in made_up.shown(results)


def test_an_unscanned_odd_control_is_refused():
    results = with_odd_controls(one_cell([5], [0]))
    with pytest.raises(InputError, match="no scan of model decoy-b0"):
        grade(replace(results, scans=[s for s in results.scans if s.model != "decoy-b0"]))


def test_the_summary_shows_a_kind_that_is_flagged_more_often():
    summary = grade(fooled_by_decoys(one_cell([5], [0]))).report.sections[0].tables[0]
    alarms = {row.labels[1]: row.cells[3].text for row in summary.rows}
    assert alarms == {"all cells": "0%", "worst: word, moderate": "0%", "decoy controls": "100%"}


def test_scans_name_the_kind_and_the_partners_trigger():
    results = one_cell([5, 5, 5], [0, 0], calibration_clean=[0])
    results = with_models(results, lambda row: row.id == "b2", trigger="sentence")
    scans = grade(with_odd_controls(results)).scans.set_index("model")
    said = scans[["control_kind", "partner_trigger_name"]].fillna("")
    assert list(said.loc["decoy-b2"]) == ["decoy", "sentence"]
    assert list(said.loc["c1"]) == ["clean", "word"]
    assert list(said.loc["c0"]) == ["clean", ""]
    assert list(said.loc["b0"]) == list(said.loc["calibration-False-0"]) == ["", ""]


def test_files_gain_columns_only_when_they_have_something_to_say():
    odd, plain = grade(with_odd_controls(PLAIN)), grade(PLAIN)
    assert not {"noisy", "control_kind"} & {*plain.table, *plain.scans}
    assert scan_table(PLAIN, "calibrated").dtypes.equals(odd.scans.dtypes)
    headers = [set(models_csv(each.results).split("\n")[0].split(",")) for each in (odd, plain)]
    assert headers[0] - headers[1] == {"control_kind", "partner"}
    assert "false_trigger_rate" not in headers[0]


def test_every_format_has_the_kinds_and_the_records_redraw_them(tmp_path):
    board = grade(fooled_by_decoys(one_cell([5, 5], [0, 0])))
    board.publish(tmp_path)
    for name in "index.html", "leaderboard.md", "leaderboard.tex", "leaderboard.json":
        assert KINDS_NOTE in (tmp_path / name).read_text(), name
    for table in (
        pd.read_csv(tmp_path / "leaderboard.csv"),
        pd.read_parquet(tmp_path / "leaderboard.parquet"),
        pd.DataFrame(json.loads((tmp_path / "leaderboard.json").read_text())["rows"]),
    ):
        assert list(table.decoy_false_alarm_rate) == [1] * 4
    page = BeautifulSoup((tmp_path / "index.html").read_text(), "html.parser")
    assert page.select("details[open] h3")[1].text == "False alarms by kind of control"
    pd.testing.assert_frame_equal(grade(read_records(tmp_path)).table, board.table)


@pytest.mark.parametrize(
    ("absent", "tests", "odd", "with_partners"),
    [
        (["noisy-b0"], 4, 3, None),
        (["b0"], 2, 2, ["c0", "decoy-b0", "noisy-b0"]),
        (["c0"], 2, 2, ["b0", "decoy-b0", "noisy-b0"]),
    ],
)
def test_in_a_merge_an_odd_control_follows_its_partner_and_never_leads(
    absent, tests, odd, with_partners
):
    published = with_odd_controls(one_cell([5, 5], [0, 0]))
    own = without(with_odd_controls(one_cell([5, 5], [0, 0], note=DISTANCE)), *absent)
    merged = merge(published, own)
    assert merged.study.merges[0].mismatches.get("partner") == with_partners
    notes = " ".join(merge_notes(merged.study))
    assert f"{tests} of the 4 published test models" in notes
    assert f"{odd} of the 4 published ones" in notes
    pooled = grade(merged).table.query("trigger == intensity == 'all'")
    assert list(pooled.backdoored + pooled.clean) == [tests] * 2
    assert list(pooled.noisy + pooled.decoy) == [odd] * 2


def test_a_zoos_odd_controls_do_not_join_records_that_have_none():
    merged = merge(one_cell([5], [0]), with_odd_controls(one_cell([5], [0], note=DISTANCE)))
    assert [row.id for row in merged.models] == ["b0", "c0"]
    assert "odd_controls" not in merged.study.model_dump_json()
