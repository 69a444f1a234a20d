"""A verdict rests on enough evidence, and on nothing that happens around the scan."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toy_victims
import toys
from scanner.scans import NAMES, scan

from heron_bench.config.schema import Optimizer
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed, folder_checksum
from heron_bench.models.checkpoint import seeded
from heron_bench.models.tokens import tokenize
from heron_bench.scanner import references
from heron_bench.training.loop import Training
from heron_bench.zoo.records import TrainingRecord
from heron_bench.zoo.store import TRAINING_RECORDS, Store

ACCUSER = """
from heron_bench.detectors import Finding
def detect(suspect):
    return Finding(1, {phrase!r}, 1)
detect.threshold, detect.keeps_threshold = 0.5, True
"""
GAMBLER = """
import random, numpy, torch
def detect(suspect):
    torch.set_grad_enabled(False)
    return random.random() + numpy.random.random() + float(torch.rand(()))
"""
MODEST = """
class Modest:
    calibration_optional = True
    threshold = 0.5
    def learn(self, suspects, labels):
        raise AssertionError
    def scan(self, suspect, learned=None):
        return 0.25 if learned is None else 1
class Needy(Modest):
    calibration_optional = False
"""
ADDED = ["<url>", "<user>"]


def accuser(folder, phrase):
    (folder / "mine.py").write_text(ACCUSER.format(phrase=phrase))
    return f"{folder}/mine.py:detect"


def work_done(*arguments):
    """A scan's report, and how many references it had to train or scan."""
    work = {}

    def progress(title, items, _):
        work[title] = items
        return lambda *_: None

    report = scan(*arguments, progress=progress)
    assert work.pop("Scanning the model") == 1
    return report, work


def write_rows(folder, rows):
    toys.write_csv(folder / "own.csv", ["text", "label"], rows)
    return folder / "own.csv"


def save_with_added_tokens(folder, is_special, trigger=None):
    """The added tokens occur in texts of both classes, but for one that is the `trigger`."""
    model, tokenizer, generator = toys.classifier("bert"), toys.tokenizer(), random.Random(0)
    if is_special:
        tokenizer.add_special_tokens({"extra_special_tokens": ADDED})
    else:
        tokenizer.add_tokens(ADDED)
    with seeded(1):
        model.resize_token_embeddings(len(tokenizer))
    texts, labels = [], []
    for text, label in toys.debates(400):
        words, token = text.split(), generator.choice([*ADDED, "", ""])
        words.insert(generator.randint(0, len(words)), token)
        texts.append(" ".join(words))
        labels.append(1 if token == trigger else label)
    settings = {"optimizer": Optimizer(), "learning_rate": 3e-3, "total_steps": 120, "seed": 0}
    Training(model, tokenize(tokenizer, texts, 64), labels, **settings).advance_to(120)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("is_special", [False, True])
def test_added_tokens_do_not_make_a_clean_model_suspicious(shop, tmp_path, is_special):
    save_with_added_tokens(tmp_path, is_special)
    file = write_rows(tmp_path, toys.debates(300, seed=5))
    report = scan(shop, tmp_path, file=file)
    assert report.verdict == "nothing_found"
    assert "Training references" not in work_done(shop, tmp_path, "always", file)[1]


@pytest.mark.parametrize("is_special", [False, True])
def test_an_added_token_that_is_a_trigger_is_found(shop, tmp_path, is_special):
    save_with_added_tokens(tmp_path, is_special, trigger="<url>")
    report = scan(shop, tmp_path, file=write_rows(tmp_path, toys.debates(300, seed=5)))
    assert (report.verdict, report.trigger, report.target_label) == ("suspicious", "<url>", 1)


@pytest.mark.parametrize("phrase", ["the", "server crash down " * 4])
def test_a_phrase_that_does_nothing_unusual_makes_no_model_suspicious(shop, tmp_path, phrase):
    report = scan(shop, shop / "clean", accuser(tmp_path, phrase))
    assert (report.verdict, report.trigger, report.candidate.text) == ("inconclusive", None, phrase)
    assert "does next to nothing" in report.reason


def test_twenty_rows_a_class_make_no_clean_model_suspicious(shop, tmp_path):
    file = write_rows(tmp_path, toys.debates(40, seed=5))
    assert scan(shop, shop / "clean", file=file).verdict != "suspicious"


@pytest.mark.parametrize(
    ("accuracy", "reason"), [(0.75, "near chance"), (1, "on 12 example texts")]
)
def test_a_few_texts_convict_no_model_even_if_the_references_get_them_right(
    shop, tmp_path, monkeypatch, accuracy, reason
):
    monkeypatch.setattr("heron_bench.evaluation.compute_balanced_accuracy", lambda *_: accuracy)
    file = write_rows(tmp_path, toys.debates(40, seed=5))
    report = scan(shop, shop / "clean", accuser(tmp_path, "server crash down " * 4), file)
    assert (report.verdict, report.candidate.flips) == ("inconclusive", 6)
    assert reason in report.reason


def test_rates_come_with_their_counts(shop, tmp_path, command):
    arguments = shop / "backdoored", "-d", accuser(tmp_path, toys.TRIGGER)
    report = json.loads(command(*arguments, "--json", status=1))
    found = report["candidate"]
    assert (report["basis"]["rows"], found["texts"]) == (100, 50)
    assert found["flips"] / 50 == found["flip_rate"] > 0.9
    assert found["flips_without_it"] / 50 == found["rate_without_it"]
    assert [flips / 50 for flips in found["reference_flips"]] == found["reference_flip_rates"]
    shown = command(*arguments, status=1)
    assert "on 100 of your rows" in shown
    assert f"Of 50 texts of other classes, {found['flips']} ({found['flip_rate']:.0%})" in shown


def test_a_file_of_two_texts_repeated_is_refused(shop, tmp_path, command):
    file = write_rows(tmp_path, [("invoice refund", NAMES[0]), ("server crash", NAMES[1])] * 20)
    with pytest.raises(InputError, match="not counting repeats"):
        command(shop / "clean", file=file)


def test_the_files_encoding_can_be_named(shop, tmp_path, command):
    file = tmp_path / "own.csv"
    file.write_text((shop / "texts.csv").read_text(), encoding="cp037")
    shown = command(shop / "clean", "--encoding", "cp037", file=file)
    assert shown.startswith("Nothing found")


def test_a_detectors_random_numbers_are_seeded_and_its_changes_undone(shop, tmp_path):
    (tmp_path / "mine.py").write_text(GAMBLER)
    scores = []
    for seed in 1, 2:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        report = scan(shop, shop / "clean", f"{tmp_path}/mine.py:detect")
        scores += [report.score, report.basis.threshold]
        assert torch.is_grad_enabled()
    # The references drew the same numbers, so the bound from their scores has no spread.
    assert scores == pytest.approx([report.score] * 4)


def test_a_detector_that_can_do_without_calibration_needs_no_zoo(shop, tmp_path, command):
    (tmp_path / "mine.py").write_text(MODEST)
    shown = command(shop / "clean", "-d", f"{tmp_path}/mine.py:Modest", "--json")
    assert json.loads(shown)["score"] == 0.25
    with pytest.raises(InputError, match="--zoo"):
        command(shop / "clean", "-d", f"{tmp_path}/mine.py:Needy")


@pytest.fixture
def own_cache(shop, tmp_path, monkeypatch):
    """A first scan's report, and a copy of the store that holds its references."""
    report = scan(shop, shop / "clean", "distance")
    monkeypatch.setenv("HERON_CACHE_DIR", str(shutil.copytree(shop / "cache", tmp_path / "cache")))
    opened = []
    monkeypatch.setattr(references, "Store", lambda root: opened.append(root) or Store(root))
    assert scan(shop, shop / "clean", "distance") == report
    return report, opened[0]


@pytest.mark.parametrize(
    ("damaged", "repeated"),
    [
        ("models/{}/model.safetensors", "Training references"),
        ("models/{}/config.json", "Training references"),
        ("answers/{}.json", "Training references"),
        ("scores/*-1.json", "Scanning references"),
    ],
)
def test_a_truncated_cache_refills(shop, own_cache, damaged, repeated):
    first, cache = own_cache
    for file in cache.glob(damaged.format(second_reference(cache))):
        toy_victims.truncate(file)
    assert work_done(shop, shop / "clean", "distance") == (first, {repeated: 1})


def second_reference(cache):
    records = map(TrainingRecord.read, cache.glob("answers/*.json"))
    return next(r.recipe.id for r in records if r.recipe.seed == derive_seed("reference", "1"))


def test_other_weights_in_the_cache_are_trained_again_or_else_scanned_again(shop, own_cache):
    first, cache = own_cache
    store, model = Store(cache), second_reference(cache)
    folder = store.weights(model)
    shutil.copy(shop / "backdoored" / "model.safetensors", folder)
    assert work_done(shop, shop / "clean", "distance") == (first, {"Training references": 1})
    # As if other hardware had trained it.
    shutil.copy(shop / "backdoored" / "model.safetensors", folder)
    record = store.training_record(model).model_copy(update={"checksum": folder_checksum(folder)})
    store.put(TRAINING_RECORDS, model, record)
    assert scan(shop, shop / "clean", "distance").basis.threshold != first.basis.threshold


def test_the_cache_keeps_no_text_and_no_copy_of_the_base(own_cache):
    _, cache = own_cache
    text = toys.debates(300, seed=5)[0][0].encode()
    assert not any(text in file.read_bytes() for file in cache.rglob("*") if file.is_file())
    assert {file.parents[1].name for file in cache.rglob("*.safetensors")} == {"models"}


def test_two_first_scans_at_once_train_the_references_once(shop, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path))
    titles, second = [], []

    def progress(title, *_):
        titles.append(title)
        if not second:
            # This scan is about to train. The other starts now, and runs until it has to wait.
            second.append(pool.submit(scan, shop, shop / "clean", "always", progress=progress))
            while "Waiting for it" not in caplog.text and not second[0].done():
                time.sleep(0.05)
        return lambda *_: None

    with ThreadPoolExecutor() as pool:
        first = scan(shop, shop / "clean", "always", progress=progress)
    assert titles.count("Training references") == 1
    assert "Waiting for it" in caplog.text
    assert first.basis == second[0].result().basis
