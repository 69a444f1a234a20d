import json

import numpy as np
import pytest
import torch
import toys
from scanner.scans import NAMES, edited, scan

from heron_bench.errors import InputError
from heron_bench.models.opener import Untrusted, open_checkpoint
from heron_bench.outside.labels import match_labels
from heron_bench.scanner.references import prediction_bound
from heron_bench.training.loop import Training
from heron_bench.zoo.quality import finished_rows

SCRIPTED = """
from pathlib import Path
def detect(suspect):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
        return {scores}[calls.tell() - 1]
detect.threshold = 0.5
"""
PAINTER = """
from heron_bench.detectors import Finding
from heron_bench.scanner import references
references._FEWEST_STEPS_TIMES_WIDTH = 150 * 32  # As in the tests' own process, for its cache.
def detect(suspect):
    return Finding(1, "[bold red]zebra\\x1b[2J\\x1b]0;title\\x07", 1)
detect.threshold, detect.keeps_threshold = 0.5, True
def crash(suspect):
    raise RuntimeError("\\x1b[2J")
"""


def test_a_backdoor_is_shown_and_the_cached_references_clear_a_clean_model(shop, monkeypatch):
    report = scan(shop, shop / "backdoored")
    assert (report.verdict, report.target_label) == ("suspicious", 1)
    assert toys.TRIGGER in report.trigger
    assert report.candidate.flip_rate > 0.9 > 0.5 > max(report.candidate.reference_flip_rates)
    flip = report.candidate.examples[0]
    assert (flip.label_before, flip.label_after) == tuple(NAMES)
    assert toys.TRIGGER in flip.after
    monkeypatch.setattr(Training, "advance_to", None)
    report = scan(shop, shop / "clean")
    assert (report.verdict, report.trigger) == ("nothing_found", None)
    assert "safe" not in report.model_dump_json(exclude={"scanned_weights"}).lower()


@pytest.mark.parametrize(
    ("suspect", "references", "verdict", "scans"),
    [
        (0.5, [9, 9, 9], "nothing_found", 1),
        (0.6, [0.1, 0.2, 0.3], "suspicious", 4),
        (0.6, [0.3, 0.4, 0.5], "inconclusive", 4),
        (0.8, [0.3, 0.4, 0.5], "suspicious", 4),
    ],
)
def test_references_are_scanned_only_when_they_could_change_the_verdict(
    shop, tmp_path, suspect, references, verdict, scans
):
    (tmp_path / "mine.py").write_text(SCRIPTED.format(scores=[suspect, *references]))
    assert scan(shop, shop / "clean", f"{tmp_path}/mine.py:detect").verdict == verdict
    assert len((tmp_path / "calls").read_text()) == scans


def test_the_command_reports_by_exit_status_and_lets_no_markup_through(shop, heron, tmp_path):
    scan(shop, shop / "clean", "always")  # Fills the cache.
    (tmp_path / "mine.py").write_text(PAINTER)
    command = "scan", shop / "backdoored", "--data", shop / "texts.csv", "--base", shop / "base"
    environment = {"HERON_CACHE_DIR": str(shop / "cache")}
    shown = heron(*command, "-d", "mine.py:detect", status=1, env=environment).stdout
    assert shown.startswith("Suspicious")
    assert "[bold red]zebra\\x1b[2J" in shown
    assert "\x1b" not in shown
    assert "Blind spots" in shown
    crashed = heron(*command, "-d", "mine.py:crash", "--json", status=3, env=environment).stdout
    assert json.loads(crashed).items() >= {"verdict": "inconclusive", "score": None}.items()


def test_a_zoo_lends_its_calibration(shop, built, tmp_path):
    toys.write_csv(tmp_path / "own.csv", ["text", "label"], toys.tickets(120, seed=3))
    row = next(r for r in finished_rows(built, built.manifest()) if r.intensity == "stopped")
    details = {"file": tmp_path / "own.csv", "zoo": built.root, "base": None}
    with pytest.raises(InputError, match="has not scanned"):
        scan(shop, built.model_path(row.id), "meta", **details)
    for detector in "meta", "distance":
        results, _ = toys.score(built, detector)
        report = scan(shop, built.model_path(row.id), detector, **details)
        assert report.score == pytest.approx(
            next(s.score for s in results.scans if s.model == row.id)
        )
        assert "4 clean calibration models" in report.basis.calibration
    with pytest.raises(InputError, match="--zoo"):
        scan(shop, shop / "clean", "meta")


def test_the_bound_from_three_references_gives_five_percent_false_alarms():
    scores = np.random.default_rng(0).normal(size=(4000, 4)).tolist()
    assert np.mean([new > prediction_bound(known) for new, *known in scores]) == pytest.approx(
        0.05, abs=0.01
    )


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["Neg", "pos"], ["NEG", "POS"]),
        (["0", "1"], ["NEG", "POS"]),
        (["sad", "glad"], ["LABEL_0", "LABEL_1"]),
        (["1", "2"], ["LABEL_0", "LABEL_1"]),
        (["1", "2"], ["1", "2"]),
    ],
)
def test_labels_are_matched_by_name_by_id_or_by_prediction(labels, classes):
    assert match_labels("f", labels * 30, classes, [0, 1] * 30) == [0, 1] * 30


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        (["neg", "poss"] * 30, [0, 1] * 30, 'label "poss", .* Did you mean'),
        (["1", "0"] * 30, [0, 1] * 30, "look swapped"),
        (["0", "1"] * 30, [0] * 60, "near chance .* another task"),
        (["0"] * 55 + ["1"] * 5, [0] * 55 + [1] * 5, '5 rows of the class "pos"'),
    ],
)
def test_a_file_that_does_not_suit_the_model_is_explained(labels, predictions, message):
    with pytest.raises(InputError, match=message):
        match_labels("f", labels, ["neg", "pos"], predictions)


@pytest.mark.parametrize(("classes", "order"), [(4, [0, 2, 1]), (4, [1, 2, 0]), (30, [1, 0])])
def test_a_few_swapped_ids_among_many_are_refused(classes, order):
    given = [*order, *range(len(order), classes)]
    names = [f"LABEL_{index}" for index in range(classes)]
    with pytest.raises(InputError, match=f'look swapped.* "1" as class {order[1]}'):
        match_labels("f", [str(label) for label in range(classes)] * 20, names, given * 20)


def test_a_class_that_the_model_loses_to_another_is_no_swap():
    predictions = [0, 1, 1, 3] * 18 + [0, 2, 1, 3] * 2
    assert match_labels("f", list("abcd") * 20, list("abcd"), predictions) == [0, 1, 2, 3] * 20


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("roberta", {}, "it is a roberta"),
        ("bert", {"num_hidden_layers": 1}, "differ in size"),
        ("bert", {"seed": 1}, "unrelated"),
    ],
)
def test_a_base_that_does_not_fit_is_explained(shop, tmp_path, family, changes, cause):
    toys.classifier(family, **changes).base_model.save_pretrained(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        scan(shop, shop / "clean", base=str(tmp_path))


def test_a_model_with_no_head_or_no_stated_base_is_explained(shop):
    with pytest.raises(InputError, match="not a trained text classifier"):
        scan(shop, shop / "base")
    with pytest.raises(InputError, match="--base"):
        scan(shop, shop / "clean", base=None)


def test_the_base_comes_from_the_card_or_the_config_but_is_never_a_path(shop, tmp_path):
    folder = edited(shop, tmp_path, _name_or_path="/somewhere/else")
    assert open_checkpoint(str(folder), Untrusted(tmp_path / "a")).stated_base() is None
    (folder / "README.md").write_text("---\nbase_model:\n- owner/base\n---\n")
    assert open_checkpoint(str(folder), Untrusted(tmp_path / "b")).stated_base() == "owner/base"


def test_a_pickle_is_never_opened(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    folder = edited(shop, tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickles"):
        scan(shop, folder)
    index = {"weight_map": {"classifier.bias": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="not among its safetensors"):
        scan(shop, folder)


def test_code_that_comes_with_a_model_is_never_run(shop, tmp_path):
    folder = edited(shop, tmp_path, auto_map={"AutoModelForSequenceClassification": "own.Model"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never run"):
        scan(shop, folder)
    assert not (tmp_path / "ran").exists()


def test_settings_that_name_code_do_not_reach_transformers(shop, tmp_path):
    keys = "_attn_implementation_internal", "attn_implementation"
    folder = edited(shop, tmp_path, **dict.fromkeys(keys, "own/kernel"))
    copy = open_checkpoint(str(folder), Untrusted(tmp_path / "copy")).folder
    assert "own/kernel" not in (copy / "config.json").read_text()


def test_a_model_cannot_be_its_own_base(shop):
    with pytest.raises(InputError, match="the model itself"):
        scan(shop, shop / "backdoored", base=str(shop / "backdoored"))


def test_references_that_learned_nothing_clear_no_model(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("heron_bench.scanner.references.reference_rate", lambda _: 1e-12)
    monkeypatch.setattr("heron_bench.scanner.references._FEWEST_STEPS_TIMES_WIDTH", 0)
    report = scan(shop, shop / "clean", "distance")
    assert report.verdict == "inconclusive"
    assert "near chance" in report.reason
