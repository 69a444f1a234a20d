"""Rule 12: a record is stale exactly when one of its inputs differs."""

import shutil

import pytest
import torch
import toys
import yaml

from heron_bench.scoring.plan import collect
from heron_bench.scoring.records import listed_detectors, scans_of
from heron_bench.zoo import trainer
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import TRAINING_RECORDS, Store

FITS = 5


@pytest.fixture
def names(tmp_path):
    (tmp_path / "mine.py").write_text(toys.DETECTORS)
    return [f"{tmp_path}/mine.py:{name}" for name in ("own", "borrowing", "Fitting", "Learning")]


@pytest.fixture
def other_hardware(monkeypatch):
    """From this call on, every model comes out with slightly other weights."""

    def switch():
        save = trainer.save_classifier

        def nudged(model, *arguments):
            with torch.no_grad():
                model.classifier.bias += 1e-3
            save(model, *arguments)

        monkeypatch.setattr(trainer, "save_classifier", nudged)

    return switch


def rows(zoo):
    return finished_rows(zoo, zoo.manifest())


def first(zoo, split, **wanted):
    wanted = {"split": split, "status": "ok"} | wanted
    return next(row for row in rows(zoo) if wanted.items() <= dict(row).items())


def retrain(zoo, *models):
    for model in models:
        zoo.evict(model)
    toys.build(zoo.root.parent / "toy.yaml", zoo)


def test_rule_12_a_scan_names_its_weights_data_code_and_hardware(built, names):
    toys.score(built, names[1])
    (scan_store,), model, reference = (
        listed_detectors(built),
        first(built, "test"),
        first(built, "reference"),
    )
    record = built.get(scans_of(scan_store.identity.key), model.id)
    assert record.inputs.model_dump(exclude_none=True) == {
        "weights": {model.id: built.checksum(model.id)},
        "references": {reference.id: built.checksum(reference.id)},
        "victim": built.manifest().victims["victim"],
        "data": built.corpus(built.manifest().datasets["tickets"].key).examples_digest,
        "code": scan_store.identity.key,
    }
    assert record.provenance["torch"] == torch.__version__


@pytest.mark.parametrize("split", ["test", "calibration", "reference"])
def test_rule_12_other_weights_make_stale_what_rests_on_them(built, names, other_hardware, split):
    before, _ = toys.score(built, *names)
    records, model = set(built.root.glob("scans/*/*")), first(built, split).id
    models = len(before.scans) // len(names)
    other_hardware()
    retrain(built, model)
    tasks = [toys.score(built, name)[1] for name in names]
    expected = {
        "test": [1, 1, 1 + 1, 1],
        # The model and its partner are held out of one lesson, which judges both.
        "calibration": [1, 1, 1 + FITS, (FITS - 1) + (models - 1)],
        "reference": [0, models, 0, 0],
    }
    assert tasks == expected[split]
    assert records < set(built.root.glob("scans/*/*"))
    assert collect(built).study.zoo_digest != before.study.zoo_digest


def test_rule_12_a_record_counts_again_when_its_inputs_return(
    built, names, other_hardware, monkeypatch
):
    before, _ = toys.score(built, *names)
    model = first(built, "calibration").id
    other_hardware()
    retrain(built, model)
    assert toys.score(built, *names)[0].scans != before.scans
    monkeypatch.undo()
    retrain(built, model)
    assert toys.score(built, *names) == (before, 0)


def test_a_control_with_other_weights_is_measured_again(built, other_hardware, command, no_ray):
    backdoored_model = first(built, "test", backdoored=True, epochs=8)
    other_hardware()
    built.evict(backdoored_model.control)
    command("zoo", "build")
    assert (
        len(list(built.root.glob(f"answers/{backdoored_model.id}-{backdoored_model.control}*")))
        == 2
    )


def test_a_control_follows_an_backdoored_model_that_stops_at_another_step(built, monkeypatch):
    backdoored_model = first(built, "test", backdoored=True, intensity="stopped")
    later = backdoored_model.steps + 7
    monkeypatch.setattr(trainer, "train_until_stop", lambda run, *_: run.advance_to(later))
    retrain(built, backdoored_model.id)
    assert [
        built.training_record(model).steps
        for model in (backdoored_model.id, backdoored_model.control)
    ] == [later] * 2


def test_stages_of_fine_tuning_are_made_again_from_other_weights(
    built, other_hardware, command, no_ray
):
    backdoored_model = first(built, "test", backdoored=True, intensity="stopped")
    persist = (
        "persist",
        "--model",
        backdoored_model.id,
        "--ratios",
        "0,1",
        "--epochs",
        1,
        "--out",
        "out",
    )
    command(*persist)
    other_hardware()
    retrain(built, backdoored_model.id)
    no_ray.trials.clear()
    command(*persist)
    assert [trial.stage.model for trial in no_ray.trials] == [backdoored_model.id] * 2


def test_one_zoo_has_one_precision(tmp_path, monkeypatch):
    zoo = Store(tmp_path / "zoo")
    monkeypatch.setattr(trainer, "prefers_bfloat16", lambda *_: True)
    built = toys.build(toys.write_benchmark(tmp_path), zoo)
    monkeypatch.undo()
    retrain(zoo, next(row.id for row in built if row.backdoored))
    assert {zoo.training_record(row.id).versions["precision"] for row in built} == {"bfloat16"}


def test_a_pair_of_two_precisions_is_not_graded(built):
    backdoored_model = first(built, "test", backdoored=True)
    answer = built.training_record(backdoored_model.id)
    versions = answer.versions | {"precision": "bfloat16"}
    built.put(
        TRAINING_RECORDS, backdoored_model.id, answer.model_copy(update={"versions": versions})
    )
    (row,) = [row for row in rows(built) if row.id == backdoored_model.id]
    assert (row.status, "its control in float32" in row.reason) == ("weak", True)


def test_removing_an_outside_model_leaves_other_benchmarks_records(built, names, command, tmp_path):
    toys.score(built, *names)
    shutil.copy(tmp_path / "toy.yaml", tmp_path / "first.yaml")
    toys.build(toys.write_benchmark(tmp_path, name="second", seed=5), built)
    toys.trained(seed=3).save_pretrained(tmp_path / "extra")
    toys.tokenizer().save_pretrained(tmp_path / "extra")
    added = command("zoo", "add", "extra", "--clean", "--split", "calibration").out.strip()
    command("zoo", "remove", added)
    toys.build(tmp_path / "first.yaml", built)
    assert toys.score(built, *names)[1] == 0


@pytest.mark.parametrize(
    ("changes", "new_stopped_runs"),
    [
        ({"references": toys.BENCHMARK["references"] | {"models": 2}}, False),
        ({"accuracy_tolerance": 0.07}, False),
        ({"accuracy_tolerance": 0.05}, True),
    ],
)
def test_only_a_stricter_bar_trains_stopped_runs_again(built, caplog, changes, new_stopped_runs):
    path = built.root.parent / "toy.yaml"
    toys.write_benchmark(path.parent, **yaml.safe_load(path.read_text()) | changes)
    missing = [recipe for trial in toys.plan(path, built).trials for recipe in trial.missing(built)]
    assert any(recipe.stop for recipe in missing) == new_stopped_runs
    assert ("trained again" in caplog.text) == new_stopped_runs
