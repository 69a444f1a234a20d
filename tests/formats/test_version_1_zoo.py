"""zoo-version-1/ is a project that b504929 built, scored and followed, less all weights."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from heron_bench.errors import InputError
from heron_bench.scoring.plan import collect
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import MANIFEST, TRAINING_RECORDS, Store

PROJECT = Path(__file__).with_name("zoo-version-1")


@pytest.fixture
def zoo(tmp_path):
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    (tmp_path / "victim" / "model.safetensors").write_text("no weights")
    zoo = Store(tmp_path / "zoo")
    path = zoo.path(MANIFEST)
    path.write_text(path.read_text().replace("/project", str(tmp_path)))
    for entry in zoo.manifest().models:
        zoo.model_path(entry.id).mkdir(parents=True)
    return zoo


def upgrade(zoo, command):
    with (zoo.root.parent / "toy.yaml").open("a") as file:
        file.write("defender_data: shared\n")
    return command("run", "toy.yaml", "--out", "site")


def assert_as_published(written, name):
    before = pd.read_csv(PROJECT / name)
    pd.testing.assert_frame_equal(pd.read_csv(written)[before.columns], before)


def test_it_gives_the_same_leaderboard_and_nothing_in_it_changes(zoo, command):
    before = {path: path.read_bytes() for path in zoo.root.rglob("*.json")}
    command("leaderboard", "--out", "site")
    assert_as_published("site/leaderboard.csv", "leaderboard.csv")
    assert json.loads(Path("site/study.json").read_text())["defender_data"] == "shared"
    assert {path: path.read_bytes() for path in zoo.root.rglob("*.json")} == before


def test_with_shared_data_nothing_is_trained_or_scanned_again(zoo, command, no_ray):
    command("score")
    assert "Nothing to train" in upgrade(zoo, command).err
    assert_as_published("site/leaderboard.csv", "leaderboard.csv")
    flags = "--ratios 0,1 --epochs 1 --intensity hard -d mine.py:own --out followed"
    command("persist", *flags.split())
    assert_as_published("followed/metrics.csv", "metrics.csv")
    assert_as_published("followed/detection.csv", "detection.csv")
    assert (no_ray.trials, no_ray.tasks) == ([], [])


def test_its_scans_do_not_pass_for_those_of_other_weights(zoo, command, no_ray):
    upgrade(zoo, command)
    reference = next(row for row in finished_rows(zoo, zoo.manifest()) if row.split == "reference")
    zoo.put(
        TRAINING_RECORDS,
        reference.id,
        zoo.training_record(reference.id).model_copy(update={"checksum": "new"}),
    )
    current = {note.name for note in collect(zoo).study.detectors}
    assert current == {"distance", "mine.py:own", "mine.py:Learning"}


def test_a_build_without_the_key_says_how_to_keep_the_models(zoo, command, caplog, monkeypatch):
    monkeypatch.setattr("heron_bench.zoo.plan.check_before_training", lambda *_: None)
    monkeypatch.setattr("heron_bench.cli.zoo_tables.show_costs", lambda *_: None)
    command("zoo", "build", "toy.yaml", "--dry-run")
    assert "add `defender_data: shared`" in caplog.text


def test_a_bare_build_asks_for_the_file(zoo, command):
    with pytest.raises(InputError, match=r"holds the benchmark toy.*zoo build toy\.yaml"):
        command("zoo", "build")
