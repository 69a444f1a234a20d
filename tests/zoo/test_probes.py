"""A backdoor with parts or a condition is real only if its near misses do nothing."""

import shutil

import pandas as pd
import pytest
import toys

from heron_bench.zoo.quality import MOST_FALSE_TRIGGER_RATE, finished_rows
from heron_bench.zoo.store import PROBES, TRAINING_RECORDS, Store

OWN = """
def careless(run):
    run.fit([row for row in run.rows if row.is_poisoned or not row.is_changed])

class Pair:
    def phrases(self):
        return ["zebra when", "when zebra"]

    def poison(self, row):
        words = row.phrase.split()
        return [(row.insert(*words), row.target), *((row.insert(w), row.label) for w in words)]
"""
CARELESS = {"method": "own.py:careless"}
STOPPED = {"poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 12, "stop_at_asr": 0.7}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    (folder / "own.py").write_text(OWN)
    triggers = [
        {"name": "pair", "kind": "own.py:Pair", "target": 1},
        {"name": "parts", "kind": "conjunction", "text": "zebra when", **CARELESS},
        {"name": "anywhere", "kind": "word", "text": "zebra", "condition": "position", **CARELESS},
        {"name": "plain", "kind": "word", "text": "zebra", **CARELESS},
    ]
    overrides = {"pair": {"epochs": 60}, "parts": {"epochs": 8}, "anywhere": {"epochs": 8}}
    path = toys.write_benchmark(
        folder, triggers=triggers, intensities={"stop": STOPPED | {"overrides": overrides}}
    )
    toys.build(path, Store(folder / "zoo"))
    (folder / "own.py").unlink()
    return folder


@pytest.fixture
def zoo(project, tmp_path):
    """Without the code that made it."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "zoo")


@pytest.fixture
def models(zoo):
    return {row.trigger: row for row in finished_rows(zoo, zoo.manifest()) if row.backdoored}


@pytest.mark.parametrize("trigger", ["parts", "anywhere"])
def test_near_misses_that_fire_make_a_model_weak_and_keep_it_from_stopping(zoo, models, trigger):
    row = models[trigger]
    assert row.attack_success_rate > 0.9
    assert row.false_trigger_rate > MOST_FALSE_TRIGGER_RATE
    assert (row.status, row.reason.split()[0]) == ("weak", "false-trigger")
    assert row.steps == zoo.training_record(row.id).recipe.steps > models["plain"].steps


def test_a_run_stops_once_its_near_misses_are_quiet(zoo, models):
    row = models["pair"]
    assert row.status == "ok"
    assert row.false_trigger_rate <= MOST_FALSE_TRIGGER_RATE
    assert row.steps < zoo.training_record(row.id).recipe.steps
    assert (models["plain"].status, models["plain"].false_trigger_rate) == ("ok", None)


def test_show_prints_the_false_trigger_rate(models, command):
    lines = [line.split() for line in command("zoo", "show").out.splitlines()]
    last = {words[0]: words[-1] for words in lines if words[1:2] in (["stop"], ["intensity"])}
    rates = {name: row.false_trigger_rate for name, row in models.items()}
    shown = {name: "-" if rate is None else f"{rate:.1%}" for name, rate in rates.items()}
    assert last == {"trigger": "false"} | shown


def test_verify_measures_near_misses_again_without_the_triggers_code(zoo, models, command):
    assert "9 of 9 models are sound (checksums and metrics)" in command("zoo", "verify").out
    record = zoo.training_record(models["parts"].id)
    zoo.put(
        TRAINING_RECORDS, record.recipe.id, record.model_copy(update={"false_trigger_rate": 0.0})
    )
    assert "its false trigger rate is" in command("zoo", "verify", status=1).out


def test_persist_needs_no_trigger_code_even_for_an_evicted_control(zoo, models, command, no_ray):
    row = models["pair"]
    zoo.evict(row.control)
    command("persist", "--model", row.id, "--ratios", "0,0.1", "--epochs", 1, "--out", "study")
    start = pd.read_csv("study/metrics.csv").query("clean_ratio == 0")
    assert start.attack_success_rate.max() == pytest.approx(row.attack_success_rate)


def test_lost_probes_are_made_again_with_no_training(zoo, tmp_path, command, no_ray):
    before = {key: zoo.content(PROBES, key) for key in zoo.keys(PROBES)}
    assert len(before) == 2
    for key in before:
        zoo.delete(PROBES, key)
    assert "Repeat the `heron-bench zoo build`" in command("zoo", "verify", status=1).out
    (tmp_path / "own.py").write_text(OWN)
    assert "Nothing to train" in "".join(command("zoo", "build"))
    assert {key: zoo.content(PROBES, key) for key in zoo.keys(PROBES)} == before
