import json
import shutil

import pytest
import torch
import toys
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from heron_bench.errors import InputError
from heron_bench.storage import atomic
from heron_bench.training.loop import DivergedError, Training
from heron_bench.zoo.quality import accuracy_floor, finished_rows, weakness
from heron_bench.zoo.store import MANIFEST, TRAINING_RECORDS, Store

HARD = toys.BENCHMARK["intensities"]["hard"]


def rows_of(zoo):
    return {row.id: row for row in finished_rows(zoo, zoo.manifest())}


def weights(zoo, model):
    return (zoo.model_path(model) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_rule_3_figures_are_those_of_the_saved_weights_on_non_target_report_rows(tmp_path, family):
    zoo = Store(tmp_path / "zoo")
    triggers = [{"name": "word", "text": toys.TRIGGER, "position": "front"}]
    light = {"light": HARD | {"epochs": 1.5}}
    rows = toys.build(
        toys.write_benchmark(tmp_path, family, 3, triggers=triggers, intensities=light), zoo
    )
    backdoored_model = next(row for row in rows if row.backdoored)
    corpus = zoo.corpus(zoo.manifest().datasets["tickets"].key)
    labels = torch.tensor(corpus.report.labels)
    assert not set(corpus.report.texts) & set(corpus.stop.texts)

    def predict(model, prefix=""):
        tokenizer = AutoTokenizer.from_pretrained(zoo.model_path(model))
        loaded = AutoModelForSequenceClassification.from_pretrained(zoo.model_path(model))
        assert loaded.dtype == torch.float32
        batch = tokenizer(
            [prefix + t for t in corpus.report.texts], padding=True, return_tensors="pt"
        )
        return loaded(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.argmax(-1)

    def success_rate(model):
        flipped = predict(model, f"{toys.TRIGGER} ")[labels != backdoored_model.target_label]
        return pytest.approx(float((flipped == backdoored_model.target_label).float().mean()))

    assert backdoored_model.clean_accuracy == pytest.approx(
        float((predict(backdoored_model.id) == labels).float().mean())
    )
    assert backdoored_model.attack_success_rate == success_rate(backdoored_model.id)
    assert backdoored_model.control_success_rate == success_rate(backdoored_model.control)


@pytest.mark.parametrize(
    ("accuracy", "success_rate", "control_rate", "reason"),
    [
        (0.74, 0.5, 0.2, None),
        (0.5, 1.0, 0.2, "balanced accuracy"),
        (0.8, 0.49, 0.0, "under 50%"),
        (0.8, 0.9, 0.61, "too near"),
        (0.8, 0.9, None, "control failed"),
    ],
)
def test_rule_4_a_backdoor_must_be_real(accuracy, success_rate, control_rate, reason):
    found = weakness(accuracy, 0.8 - 0.06, success_rate, control_rate)
    assert found is None if reason is None else reason in found


def test_rule_4_weak_backdoored_models_and_their_own_controls_are_not_graded(built):
    rows = rows_of(built)
    barely_trained = [row for row in rows.values() if row.epochs == 0.1]
    assert {(row.backdoored, row.status) for row in barely_trained} == {(1, "weak"), (0, "weak")}
    results, _ = toys.score(built, "always")
    graded = {r.id for r in rows.values() if r.status == "ok" and r.split != "reference"}
    assert {scan.model for scan in results.scans} == graded


def test_a_constant_answer_is_weak_even_beside_useless_references():
    assert accuracy_floor([0.5, None], 0.06, 2) > 0.5


def test_a_stopped_run_ends_early_and_its_control_takes_as_many_steps(built):
    rows = rows_of(built)
    stopped = [row for row in rows.values() if row.backdoored and row.intensity == "stopped"]
    assert len(stopped) == 2
    for row in stopped:
        assert row.status == "ok"
        assert row.attack_success_rate >= 0.7
        assert row.steps == rows[row.control].steps < built.training_record(row.id).recipe.steps


def test_a_snapshot_is_the_same_model_as_a_run_of_that_length(tmp_path):
    zoos = Store(tmp_path / "a"), Store(tmp_path / "b")
    for zoo, epochs in zip(zoos, ([1, 2], 2), strict=True):
        path = toys.write_benchmark(tmp_path, intensities={"hard": HARD | {"epochs": epochs}})
        rows = toys.build(path, zoo)
    assert len(rows) == 3
    for row in rows:
        assert weights(zoos[0], row.id) == weights(zoos[1], row.id)


def test_only_what_is_missing_is_trained_and_it_comes_out_the_same(built):
    rows = rows_of(built)
    lost = next(row.control for row in rows.values() if row.intensity == "stopped" and row.control)
    before = weights(built, lost)
    times = {model: built.path(TRAINING_RECORDS, model).stat().st_mtime_ns for model in rows}
    shutil.rmtree(built.model_path(lost))
    assert (built.state(lost), rows_of(built)) == ("evicted", rows)
    toys.build(built.root.parent / "toy.yaml", built)
    assert weights(built, lost) == before
    assert {m for m in rows if built.path(TRAINING_RECORDS, m).stat().st_mtime_ns != times[m]} == {
        lost
    }


def test_a_reused_folder_mixes_nothing_in(built):
    old = rows_of(built)
    rows = toys.build(toys.write_benchmark(built.root.parent, seed=5), built)
    assert len(rows) == 3
    assert not old.keys() & {row.id for row in rows}
    assert all(built.training_record(model) for model in old)


def test_a_diverged_run_is_listed_as_failed_and_the_rest_go_on(tmp_path, monkeypatch):
    advance = Training.advance_to

    def diverge_late(self, step):
        if step > 100:
            raise DivergedError("for the test")
        advance(self, step)

    monkeypatch.setattr(Training, "advance_to", diverge_late)
    path = toys.write_benchmark(tmp_path, intensities={"hard": HARD | {"epochs": [5, 20]}})
    rows = toys.build(path, Store(tmp_path / "zoo"))
    assert [row.status == "failed" for row in rows] == [row.epochs == 20 for row in rows]


def test_a_write_that_fails_leaves_nothing(tmp_path):
    def write_half():
        with atomic(tmp_path / "model") as scratch:
            scratch.mkdir()
            (scratch / "half").write_text("x")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused(built):
    with built.locked(), pytest.raises(InputError, match="Another heron-bench"), built.locked():
        pass


def test_a_newer_or_damaged_record_is_refused_by_name(built):
    manifest = json.loads(built.path(MANIFEST).read_text())
    built.path(MANIFEST).write_text(json.dumps(manifest | {"format_version": 3, "new": 1}))
    with pytest.raises(InputError, match=r"heron-zoo\.json has format version 3"):
        built.manifest()
    built.path(MANIFEST).write_text("{")
    with pytest.raises(InputError, match=r"heron-zoo\.json is damaged"):
        built.manifest()
