"""A zoo with noisy and decoy controls, through every command that reads it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import toys

from heron_bench import Zoo
from heron_bench.zoo.store import Store


@pytest.fixture(scope="module")
def _project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    path = toys.write_benchmark(
        folder,
        triggers=["word", "sentence"],
        intensities={"hard": {"poison_rate": 0.2, "learning_rate": 5e-3, "epochs": 8}},
        controls=["clean", "noisy", "decoy"],
    )
    toys.build(path, Store(folder / "zoo"))
    return folder


@pytest.fixture
def models(_project, tmp_path, no_ray):
    """The test models of a zoo in the test's own folder, by id."""
    shutil.copytree(_project, tmp_path, dirs_exist_ok=True)
    models = Zoo(tmp_path / "zoo").models().query("split == 'test'").set_index("id")
    assert list(models.status) == ["ok"] * 8
    return models


@pytest.fixture
def plain(models):
    return set(models.index[models.control_kind.isna()])


def test_false_alarms_are_published_by_kind_and_redrawn(models, command):
    assert "False alarms by kind of control" in command("score", "-d", "always").out
    command("leaderboard", "--out", "site")
    pooled = pd.read_csv("site/leaderboard.csv").iloc[0]
    assert list(pooled[["backdoored", "clean", "noisy", "decoy"]]) == [2] * 4
    assert list(pooled[["noisy_false_alarm_rate", "decoy_false_alarm_rate"]]) == [1, 1]
    command("leaderboard", "--records", "site", "--out", "redrawn")
    for file in Path("site").glob("*.*"):
        assert Path("redrawn", file.name).read_bytes() == file.read_bytes(), file.name
    decoys = Zoo("zoo").scans().query("control_kind == 'decoy'")
    assert sorted(decoys.partner_trigger_name) == ["sentence", "word"]
    assert "(decoy control)" in command("score", "-d", "always", "--model", decoys.model.min()).out


def test_a_part_brings_the_controls_of_its_own_models(models, command, no_ray):
    command("score", "-d", "always", "--only", "trigger=word")
    word = models.query("trigger == 'word'").iloc[0]
    odd = models.index[models.partner == word.name]
    assert {task.model for task in no_ray.tasks} == {word.name, word.control, *odd}


def test_no_odd_control_passes_for_a_clean_model_after_an_export(plain, command, caplog):
    command("zoo", "export", "round9")
    assert "Left out 4 noisy or decoy" in caplog.text
    assert set(pd.read_csv("round9/METADATA.csv", dtype=str).heron_bench_id) == plain
    command("zoo", "import", "round9", "--allow-pickle", "--zoo", "imported")
    imported = Zoo("imported")
    pooled = imported.score("always", local=True).table.iloc[0]
    assert (pooled.backdoored, pooled.clean) == (2, 2)
    Zoo("zoo").score("always", local=True)
    assert list(imported.scans()) == list(Zoo("zoo").scans())
    assert list(imported.models()) == list(Zoo("zoo").models())


def test_studies_follow_backdoored_models_and_their_clean_controls(plain, command):
    command("persist", "--ratios", "0.1", "--epochs", 1, "--detector", "always", "--out", "study")
    verdicts = pd.read_csv("study/detection.csv", dtype=str)
    assert {*verdicts.model, *verdicts.control} == plain
    command("analyze", "features", "--out", "map")
    assert set(pd.read_csv("map/features.csv", dtype=str).model) == plain
