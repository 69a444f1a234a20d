"""Choosing detectors, and setting a zoo's beside published scans."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toys
from leaderboard import made_up
from leaderboard.made_up import ALWAYS, DBS, DISTANCE, PUBLIC, REVIEWS, benchmark, with_models
from leaderboard.test_output_folders import command, contents

from heron_bench.errors import InputError
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.names import choose_detectors
from heron_bench.leaderboard.records import read_records, render_records
from heron_bench.leaderboard.sources import merge
from heron_bench.scoring.results import Results

MINE = made_up.detector("mine", threshold=0.25)
FIRST = "backdoored model-reviews-word-moderate-0"
ITS_CONTROL = "control-reviews-word-moderate-0"


def results_of(*detectors, checksums=True):
    results = benchmark(detectors, datasets=[REVIEWS, PUBLIC])
    models = results.models + [
        made_up.model(f"reference-{name}", split="reference", dataset=name)
        for name in ("reviews", "public")
    ]
    if checksums:
        models = [model.model_copy(update={"checksum": f"of {model.id}"}) for model in models]
    return replace(results, models=models)


def part(results, where):
    models = list(filter(where, results.models))
    ids = {model.id for model in models}
    return Results(results.study, models, [scan for scan in results.scans if scan.model in ids])


def said(results):
    return " ".join(made_up.shown(results, width=200).split())


PUBLISHED = results_of(DBS, DISTANCE)
ZOO = results_of(MINE)


def test_detectors_are_chosen_ordered_and_named():
    results = benchmark()
    board = grade(choose_detectors(results, ["always", "dbs[steps=40]=DBS, n=40"]))
    assert list(board.table.detector.unique()) == ["always", "DBS, n=40"]
    before = grade(results).table.query("detector == 'dbs[steps=40]'")
    assert list(board.table.query("detector != 'always'").auc) == list(before.auc)
    assert choose_detectors(results, [DBS.name]).study.detectors == [DBS]
    assert choose_detectors(results, {DBS.name: "A"}).study.detectors[0].name == "A"


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["dbs[steps=4]=DBS"], r'no detector "dbs\[steps=4\]"\. Did you mean "dbs\[steps=40\]"'),
        (["always", "always=B"], "chosen twice"),
        (["always", "distance=always"], 'would be called "always"'),
        (["always="], "is empty"),
    ],
)
def test_a_wrong_choice_is_refused(choices, message):
    with pytest.raises(InputError, match=message):
        choose_detectors(benchmark(), choices)


def test_on_a_whole_zoo_every_detector_keeps_the_rows_that_it_had_alone():
    merged = merge(PUBLISHED, ZOO)
    alone = pd.concat([grade(PUBLISHED).table, grade(ZOO).table], ignore_index=True)
    pd.testing.assert_frame_equal(grade(merged).table, alone)
    assert "matched by their checksums" in said(merged)
    assert "Warning" not in said(merged)


def test_a_part_is_graded_on_the_same_models_with_the_published_calibration(tmp_path):
    zoo = part(ZOO, lambda model: "reviews-word" in model.id or model.split == "reference")
    merged = merge(PUBLISHED, zoo)
    table = grade(merged).table
    rows = table.query("trigger == intensity == 'all'").set_index("detector")
    assert list(rows.index) == [DBS.name, "distance", "mine"]
    assert set(zip(rows.dataset, rows.backdoored, rows.clean, strict=True)) == {("reviews", 6, 6)}
    published = grade(PUBLISHED).table.query(
        "dataset == 'reviews' and trigger == 'word' and intensity == 'all'"
    )
    for column in "threshold", "balanced_accuracy", "auc", "brier", "calibration_clean":
        assert list(rows[column][:2]) == list(published[column])
    assert list(rows.loc["mine", ["threshold", "threshold_source"]]) == [0.25, "own"]
    assert "graded on the same models: 12 of the 48" in said(merged)
    assert "absent from the zoo (60)" in said(merged)

    for name, content in render_records(merged).items():
        (tmp_path / name).write_text(content)
    pd.testing.assert_frame_equal(grade(read_records(tmp_path)).table, table)
    assert said(read_records(tmp_path)) == said(merged)


@pytest.mark.parametrize(("changed", "partner"), [(FIRST, ITS_CONTROL), (ITS_CONTROL, FIRST)])
@pytest.mark.parametrize(
    ("change", "reason"), [({"checksum": "other"}, "different"), ({"status": "weak"}, "unscanned")]
)
def test_a_model_that_does_not_agree_is_named_and_leaves_with_its_partner(
    changed, partner, change, reason
):
    merged = merge(PUBLISHED, with_models(ZOO, lambda model: model.id == changed, **change))
    assert merged.study.merges[0].mismatches == {reason: [changed], "partner": [partner]}
    assert not {changed, partner} & set(grade(merged).scans.model)
    assert f"(1): {changed}." in said(merged)


def test_a_new_detector_is_calibrated_only_on_models_that_agree():
    zoo = with_models(ZOO, lambda model: model.id == "reviews-1", checksum="other")
    rows = grade(merge(PUBLISHED, zoo)).table.query("dataset == 'reviews'")
    assert rows.groupby("detector").calibration_clean.first()[["distance", "mine"]].tolist() == [
        6,
        5,
    ]


@pytest.mark.parametrize(
    "zoo",
    [
        with_models(ZOO, lambda model: model.id == "reference-public", checksum="other"),
        part(ZOO, lambda model: model.id != "reference-public"),
        replace(ZOO, models=[*ZOO.models, made_up.model("x", split="reference", dataset="public")]),
    ],
)
def test_other_references_are_flagged_under_the_detectors_label(zoo):
    merged = choose_detectors(merge(PUBLISHED, zoo), ["distance", "mine=Ours"])
    assert f"public on {made_up.VICTIM}, the reference models that Ours had differ" in said(merged)
    assert "Warning: for reviews" not in said(merged)
    assert "Warning" not in said(choose_detectors(merged, ["distance"]))


@pytest.mark.parametrize(
    ("change", "agrees"),
    [
        ({"clean_accuracy": 0.902}, True),
        ({"clean_accuracy": 0.91}, False),
        ({"attack_success_rate": 0.5}, False),
        ({"steps": 11}, False),
    ],
)
def test_records_without_checksums_are_matched_on_steps_and_metrics(change, agrees):
    zoo = with_models(ZOO, lambda model: model.id == ITS_CONTROL, **change)
    merged = merge(results_of(DBS, checksums=False), zoo)
    assert (ITS_CONTROL in set(grade(merged).scans.model)) == agrees
    assert "matched on their id, their steps and their stored metrics" in said(merged)


def test_a_published_detector_is_never_replaced_or_repeated():
    edited = DISTANCE.model_copy(update={"identity": "edited"})
    merged = merge(PUBLISHED, results_of(ALWAYS, edited, DBS))
    names = [detector.name for detector in merged.study.detectors]
    assert names == [DBS.name, "distance", "always", "distance (new)"]
    assert set(PUBLISHED.scans) < set(merged.scans)


def test_a_zoo_with_nothing_in_common_is_refused():
    with pytest.raises(InputError, match=r"74 do not agree.*depend on the hardware"):
        merge(PUBLISHED, with_models(ZOO, lambda model: True, checksum="other"))


def test_the_command_adds_a_zoo_only_when_it_is_named(built, tmp_path, monkeypatch):
    def detectors(line):
        command(f"leaderboard {line} --out out")
        return [
            each["name"] for each in json.loads(Path("out/study.json").read_text())["detectors"]
        ]

    monkeypatch.chdir(tmp_path)
    toys.score(built, "always")
    command("leaderboard --zoo zoo --out site")
    assert all(model.checksum == built.checksum(model.id) for model in read_records("site").models)
    toys.score(built, "distance")
    monkeypatch.setenv("HERON_ZOO", "zoo")
    assert detectors("--records site") == ["always"]
    assert detectors("--records site --zoo zoo --detector distance=L2 always") == ["L2", "always"]
    before = contents("site")
    with pytest.raises(InputError, match="would replace the records"):
        command("leaderboard --records site --detector always=A --out site")
    assert contents("site") == before
