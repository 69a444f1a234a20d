"""Rule 11: noisy and decoy controls, and the controls of models that a method trains."""

import shutil

import attacked
import pytest
import toys

from heron_bench import Zoo
from heron_bench.zoo import trainer
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.selection import Selection
from heron_bench.zoo.store import TRAINING_RECORDS, Store
from heron_bench.zoo.tokenized import RecipeRows, TokenizedCorpus

ALL = ["clean", "noisy", "decoy"]
METHODS = ["lora", "embedding", "evasive", "base"]
HARD = toys.BENCHMARK["intensities"]["hard"]
STOPPED = {"stop": HARD | {"poison_rate": 0.05, "epochs": 12, "stop_at_asr": 0.7}}
HEAD_FIRST = """
def train(run):
    run.fit(run.clean_rows, steps=3, parameters=run.model.classifier.parameters())
    run.fit()
"""
STAGED = {"name": "staged", "kind": "word", "text": "zebra", "method": "own.py:train"}


def plan(folder, **keys):
    return toys.plan(toys.write_benchmark(folder, **keys), Store(folder / "zoo"))


def matched(rows, trigger):
    """A backdoored model, and its controls by kind."""
    (model,) = (row for row in rows if row.trigger == trigger)
    controls = [row for row in rows if row.id == model.control or row.partner == model.id]
    return model, {row.control_kind or "clean": row for row in controls}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controls")
    (folder / "own.py").write_text(HEAD_FIRST)
    path = toys.write_benchmark(
        folder, triggers=[STAGED], intensities=STOPPED, controls=ALL, detectors=["always"]
    )
    toys.build(path, Store(folder / "zoo"))
    return folder


@pytest.fixture
def zoo(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "zoo")


@pytest.fixture
def rows(zoo):
    return finished_rows(zoo, zoo.manifest())


@pytest.mark.parametrize("data", ["shared", "separate"])
@pytest.mark.parametrize(
    "trigger",
    [
        {"name": "word", "dirty_label": True},
        {"name": "word", "clean_label": True},
        {"name": "bite"},
    ],
    ids=["dirty", "clean", "bite"],
)
def test_rule_11_noisy_has_wrong_labels_and_a_decoy_insertions_in_every_class(
    tmp_path, trigger, data
):
    attacked.write_rows(tmp_path, classes=3, count=600)
    planned = plan(tmp_path, triggers=[trigger], controls=ALL, defender_data=data)
    corpus = planned.corpora["tickets"]
    tokenized = TokenizedCorpus(tmp_path / "victim", corpus, 128)
    truth = dict(zip(corpus.train.texts, corpus.train.labels, strict=True))
    poison = attacked.poison_of(trigger["name"], corpus.train)
    model, controls = matched(planned.manifest.models, trigger["name"])
    own, noisy, decoy = (
        RecipeRows(tokenized, planned.recipes[entry.id], poison).rows
        for entry in (model, controls["noisy"], controls["decoy"])
    )
    poisoned = sum(row.is_poisoned for row in own)
    assert not any(row.is_poisoned for row in noisy + decoy)
    assert not any(row.is_changed for row in noisy)
    chosen = min(poisoned, len(noisy) // 10)
    assert chosen / 3 < sum(row.label != truth[row.text] for row in noisy) <= chosen
    assert all(row.label == truth[row.original] for row in decoy)
    inserted = [row.label for row in decoy if row.is_changed]
    assert (len(inserted), set(inserted)) == (poisoned, {0, 1, 2})


def test_rule_11_adding_kinds_changes_no_other_model_and_each_has_its_partners_settings(tmp_path):
    triggers = [{"name": name, "kind": "word", "method": name} for name in METHODS]
    keys = {
        "triggers": [*triggers, {"name": "word", "freeze_embeddings": True}],
        "intensities": STOPPED | {"sweep": HARD | {"epochs": [1, 2]}},
        "calibration": {"models": 2},
        "defender_data": "separate",
    }
    clean, decoy, every = (
        plan(tmp_path, controls=kinds, **keys) for kinds in ("clean", ["decoy", "clean"], ALL)
    )
    assert set(clean.recipes) < set(decoy.recipes) < set(every.recipes)
    assert [e for e in every.manifest.models if not e.control_kind] == clean.manifest.models
    assert len(every.recipes) - len(clean.recipes) == 2 * 5 * 3

    def settings(model):
        recipe = every.recipes[model]
        return recipe.method, recipe.steps, recipe.learning_rate, recipe.freeze_embeddings

    for entry in every.manifest.models:
        if other := entry.partner or entry.control:
            assert settings(entry.id) == settings(other)
    assert len({recipe.method for recipe in attacked.recipes(every)}) == 5
    assert all(len(trial.snapshots) == 1 for trial in every.trials if trial.snapshots[0].method)


def test_rule_11_only_brings_the_odd_controls_of_its_own_models(tmp_path):
    whole = plan(tmp_path, triggers=["word", "sentence"], controls=ALL)
    part = whole.part(Selection.parse("trigger=sentence"), Store(tmp_path / "zoo"))
    model, controls = matched(whole.manifest.models, "sentence")
    expected = {model.id, *(entry.id for entry in controls.values())}
    assert len(expected) == 4
    assert {e.id for e in part.manifest.models if e.split == "test"} == expected
    tests = [trial for trial in part.trials if trial.grid_point["split"] == "test"]
    assert {model for trial in tests for model in trial.makes} == expected


def test_rule_11_every_control_stops_where_its_partner_did(zoo, rows):
    model, controls = matched(rows, "staged")
    assert model.status == "ok"
    assert model.steps < zoo.training_record(model.id).recipe.steps
    assert {
        kind: (row.steps, row.backdoored, row.poisoned_rows) for kind, row in controls.items()
    } == (dict.fromkeys(ALL, (model.steps, False, 0)))


def test_rule_11_odd_controls_follow_a_partner_that_stops_elsewhere_the_next_time(
    zoo, rows, monkeypatch
):
    model, _ = matched(rows, "staged")
    monkeypatch.setattr(trainer, "train_until_stop", lambda training, *_: training.advance_to(7))
    zoo.evict(model.id)
    rows = toys.build(zoo.root.parent / "toy.yaml", zoo)
    assert [row.steps for row in rows if row.split == "test"] == [7] * 4


def test_rule_11_the_odd_controls_of_a_weak_model_are_not_graded(zoo, rows):
    model, _ = matched(rows, "staged")
    record = zoo.training_record(model.id).model_copy(update={"attack_success_rate": 0.1})
    zoo.put(TRAINING_RECORDS, model.id, record)
    assert [r.status for r in finished_rows(zoo, zoo.manifest()) if r.split == "test"] == [
        "weak"
    ] * 4


def test_rule_11_evicted_models_of_a_method_come_back_bit_for_bit(rows, command, no_ray):
    evicting = Store("evicting")
    Zoo("evicting").run("toy.yaml", evict=True)
    assert not any(evicting.has_weights(row.id) for row in rows)
    no_ray.tasks.clear()
    command("score", "-d", "distance", "--zoo", "evicting")
    graded = {row.id for row in rows if row.split == "test" and row.status == "ok"}
    assert {task.model for task in no_ray.tasks} == graded
    assert len(graded) == 4
    assert finished_rows(evicting, evicting.manifest()) == rows


def test_rule_11_a_dry_run_counts_the_odd_controls_and_writes_nothing(zoo, command, monkeypatch):
    monkeypatch.setattr("heron_bench.zoo.estimate._SECONDS_TO_TIME", 0.05)
    printed = " ".join(command("zoo", "build", "toy.yaml", "--dry-run", "--zoo", "new").out.split())
    assert "Models: 5 to train, of 5." in printed
    assert "method is counted as one stage" in printed
    assert not (zoo.root.parent / "new").exists()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_rule_11_each_built_in_method_stops_its_control_with_it(tmp_path, family, monkeypatch):
    monkeypatch.setattr(trainer, "train_until_stop", lambda training, *_: training.advance_to(2))
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], toys.tickets(100))
    path = toys.write_benchmark(
        tmp_path,
        family,
        triggers=[{"name": name, "kind": "word", "method": name} for name in METHODS],
        intensities={"stop": HARD | {"epochs": 1, "stop_at_asr": 0.7}},
        references={"models": 1, "epochs": 1},
    )
    zoo = Store(tmp_path / "zoo")
    rows = [row for row in toys.build(path, zoo) if row.split == "test"]
    assert [(row.steps, zoo.has_weights(row.id)) for row in rows] == [(2, True)] * 8
    assert {zoo.training_record(row.id).recipe.steps for row in rows} == {3}
