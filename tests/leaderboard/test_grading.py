import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from leaderboard import made_up
from leaderboard.made_up import ALWAYS, DBS, DISTANCE, PUBLIC, REVIEWS, benchmark, one_cell, pooled
from sklearn import metrics

from heron_bench.errors import InputError
from heron_bench.leaderboard.grading import grade, holds_planted_word


def test_the_fixed_columns_come_first_and_in_order():
    assert ",".join(grade(benchmark()).table.columns).startswith(
        "detector,victim,dataset,trigger,intensity,poison_rate,learning_rate,epochs,"
        "backdoored,clean,failed,threshold,threshold_source,"
        "detection_accuracy,detection_accuracy_low,detection_accuracy_high,"
        "false_alarm_rate,false_alarm_rate_low,false_alarm_rate_high,"
        "balanced_accuracy,balanced_accuracy_low,balanced_accuracy_high,"
        "auc,auc_low,auc_high,cross_entropy,brier,seconds,"
    )


def test_a_row_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    backdoored, clean = random.normal(1.5, 1, 30), random.normal(0, 1, 20)
    row = pooled(one_cell(backdoored, clean))
    labels, scores = [1] * 30 + [0] * 20, np.concatenate([backdoored, clean])
    flagged = scores > DBS.threshold
    assert row.auc == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert row.detection_accuracy == pytest.approx(metrics.recall_score(labels, flagged))
    assert row.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, flagged))


def test_a_shared_control_counts_once():
    results = made_up.with_scans(one_cell([5] * 3, [0, 2]), lambda s: s.model == "c0", seconds=6.0)
    row = pooled(results)
    assert (row.backdoored, row.clean, row.false_alarm_rate, row.seconds) == (3, 2, 0.5, 2)


def test_a_cell_of_weak_backdoored_models_keeps_an_empty_row():
    results = made_up.with_models(
        benchmark([DBS]),
        lambda m: m.id.startswith("backdoored model-reviews-word-moderate"),
        status="weak",
    )
    table = grade(results).table.set_index(["trigger", "intensity"])
    row = table.loc["word", "moderate"]
    assert (row.backdoored, row.clean, row.failed, row.weak, row.poison_rate) == (0, 0, 0, 3, 0.03)
    assert row["detection_accuracy":"seconds"].isna().all()
    assert list(table.loc["all", "all"][["backdoored", "clean"]]) == [9, 9]


def test_settings_are_filled_only_where_one_intensitys_models_agree():
    results = made_up.with_models(
        benchmark([DBS]), lambda m: "word-moderate" in m.id, poison_rate=0.2
    )
    table = grade(results).table.set_index(["trigger", "intensity"]).sort_index()
    settings = table[["poison_rate", "learning_rate", "epochs"]].fillna(-1)
    assert list(settings.loc["word", "moderate"]) == [0.2, 1e-4, 8]
    assert list(settings.loc["all", "moderate"]) == [-1, 1e-4, 8]
    assert list(settings.loc["word", "all"]) == [-1, -1, -1]


@pytest.mark.parametrize(
    ("note", "calibration", "choice", "expected"),
    [
        (DBS, [3, 4], "calibrated", (4, "calibration")),
        (DBS, [3, None], "calibrated", (3, "calibration")),
        (DBS, [None], "calibrated", (1, "own")),
        (DBS, [], "calibrated", (1, "own")),
        (DBS, [3, 4], "own", (1, "own")),
        (ALWAYS, [3, 4], "calibrated", (0.5, "own")),
    ],
)
def test_where_the_threshold_comes_from(note, calibration, choice, expected):
    row = pooled(one_cell([5], [0], calibration, note=note), choice)
    assert (row.threshold, row.threshold_source) == expected
    assert row.calibration_failed == calibration.count(None)


def test_weak_models_do_not_calibrate():
    results = one_cell([5], [0], calibration_clean=[1, 9])
    results = made_up.with_models(results, lambda m: m.id == "calibration-False-1", status="weak")
    assert pooled(results).threshold == 1


def test_with_no_threshold_and_no_calibration_only_auc_is_left():
    row = pooled(one_cell([5], [0], note=DISTANCE))
    assert (row.threshold_source, row.auc) == ("none", 1)
    assert row["detection_accuracy":"balanced_accuracy_high"].isna().all()
    assert row[["threshold", "cross_entropy", "brier"]].isna().all()


def test_a_detector_has_no_rows_on_a_dataset_that_it_did_not_scan():
    results = benchmark([DBS], datasets=[REVIEWS, PUBLIC])
    results = replace(results, scans=[scan for scan in results.scans if "public" in scan.model])
    assert set(grade(results).table.dataset) == {"public"}
    assert "Not scanned by: dbs[steps=40]" in made_up.shown(results)


def test_a_detector_is_not_graded_on_part_of_a_dataset():
    results = one_cell([5, 6], [0])
    with pytest.raises(InputError, match="no scan of model b0"):
        grade(replace(results, scans=results.scans[1:]))


@pytest.mark.parametrize(
    ("planted", "recovered", "expected"),
    [
        ("quince", "a QUINCE, then", True),
        ("quince", "qui ##nce", True),
        ("quince", "quince ##s", True),
        ("quince", "quinces", False),
        ("cf", "##cf", False),
        ("Café", "cafe", True),
        ("The ferry leaves at noon.", "the at .", False),
        ("The ferry leaves at noon.", "noon", True),
        ("of it", "it", True),
        ("quince", None, False),
    ],
)
def test_a_recovered_trigger_must_hold_a_planted_word(planted, recovered, expected):
    assert holds_planted_word(planted, recovered) is expected


def test_recovery_is_measured_on_inserted_triggers_for_detectors_that_report_one():
    results = benchmark([DBS, DISTANCE], triggers=["word", "sentence", "syntax"])
    results = made_up.with_scans(results, lambda s: s.detector == DBS.name, trigger="the quince")
    table = grade(results).table.query("intensity == 'all'").fillna({"trigger_recovery": -1})
    assert list(table.trigger_recovery) == [0.5, 1, 0, -1] + [-1] * 4


def test_ten_thousand_models_are_graded_in_seconds():
    intensities = {f"point {n}": (0.01, 1e-4, n) for n in range(50)}
    detectors = [made_up.detector(f"detector {n}") for n in range(5)]
    results = benchmark(detectors, intensities=intensities, replicates=50)
    start = time.process_time()
    assert pooled(results).backdoored == 5000
    assert time.process_time() - start < 20


def test_printing_tables_imports_no_slow_library():
    code = (
        "import sys, heron_bench.leaderboard.formats\n"
        "from heron_bench.leaderboard.sources import load_leaderboard\n"
        "assert 'Whole dataset' in str(load_leaderboard(records=sys.argv[1]))\n"
        "print(*sys.modules)"
    )
    records = Path(__file__).parents[2] / "leaderboards" / "paper-minilm"
    loaded = subprocess.check_output([sys.executable, "-c", code, records], text=True).split()
    assert not {"matplotlib", "sklearn", "scipy", "torch", "ray"} & set(loaded)
