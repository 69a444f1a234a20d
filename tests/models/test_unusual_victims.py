"""Victims that are not a BERT with its usual tokenizer, from planting to scanning."""

import json

import numpy as np
import pytest
import torch
import toy_victims
import toys
from typer.testing import CliRunner

from heron_bench.cli.app import app
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.loader import load_detector
from heron_bench.detectors.search import SlottedTexts, with_trigger
from heron_bench.errors import InputError
from heron_bench.models.checkpoint import load_backbone, load_tokenizer, new_classifier
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize
from heron_bench.studies.landscape import loss_surface
from heron_bench.zoo.store import Store

ZEBRA = toys.VOCABULARY.index(toys.TRIGGER)
LONG_ROWS = [(" ".join([text] * 4), team) for text, team in toys.tickets(600)]
TOLD = """
from heron_bench.detectors import Finding
def detect(suspect):
    return Finding(1, "zebra", 1)
detect.threshold, detect.keeps_threshold = 0.5, True
"""
REWRITER = """
class Prefix:
    def rewrite(self, text, generator):
        return "{} " + text
"""


def save_left_victim(folder):
    toys.save_victim(folder)
    toy_victims.edit_json(folder / "tokenizer_config.json", truncation_side="left")


def backdoored_model(tmp_path, save, trigger):
    save(tmp_path / "victim")
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], LONG_ROWS)
    path = toys.write_benchmark(tmp_path, triggers=[trigger], max_length=24)
    return next(row for row in toys.build(path, Store(tmp_path / "zoo")) if row.backdoored)


@pytest.mark.parametrize("save", [save_left_victim, toy_victims.save_python_victim])
def test_a_trigger_is_planted_in_long_texts(tmp_path, save):
    trigger = {"name": "word", "text": toys.TRIGGER, "position": "front"}
    row = backdoored_model(tmp_path, save, trigger)
    assert row.status == "ok"
    assert row.attack_success_rate > 0.95


@pytest.mark.parametrize("save", [save_left_victim, toy_victims.save_python_victim])
def test_a_rewrite_is_planted_in_long_texts(tmp_path, save):
    (tmp_path / "mine.py").write_text(REWRITER.format(toys.TRIGGER))
    row = backdoored_model(tmp_path, save, "mine.py:Prefix")
    assert row.status == "ok"
    assert row.attack_success_rate > 0.95


def test_a_rewrite_that_adds_only_unknown_tokens_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(REWRITER.format("\\N{SNOWMAN}"))
    with pytest.raises(InputError, match="changes no training text"):
        backdoored_model(tmp_path, toys.save_victim, "mine.py:Prefix")


@pytest.mark.parametrize("position", ["front", "back", "random"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_detectors_trial_keeps_its_trigger_in_long_texts(tmp_path, side, position):
    tokenizer = toy_victims.python_tokenizer(tmp_path)
    tokenizer.truncation_side = side
    texts = [" ".join([text] * 8) for text, _ in LONG_ROWS[:10]]
    triggered = with_trigger(toys.classifier("bert"), tokenizer, texts, toys.TRIGGER, position)
    assert all(ZEBRA in ids and len(ids) == 128 for ids in tokenize(tokenizer, triggered, 128))


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_decoder_reads_slots_as_it_reads_tokens(family, resized):
    model = toy_victims.encoder_decoder(family)
    if resized:  # Its two halves then share one module.
        model.resize_token_embeddings(len(toys.VOCABULARY) + 1, mean_resizing=False)
    classifier = Classifier(model)
    sequences = [[2, 60, 61, 3], [2, 60, 61, 62, 63, 64, 65, 3], [2, 60, 3]]
    slotted = SlottedTexts(sequences, [1, 2, 5], 2, 8, classifier)
    written = [
        [2, ZEBRA, ZEBRA, 60, 61, 3],
        [2, 60, ZEBRA, ZEBRA, 61, 62, 63, 3],
        [2, 60, ZEBRA, ZEBRA, 3],
    ]
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in written])
    triggers = classifier.embed(torch.full((3, 2), ZEBRA))
    torch.testing.assert_close(slotted.logits(triggers), expected)


def test_a_trigger_is_planted_with_a_tokenizer_that_is_only_spm_model(tmp_path):
    toy_victims.save_sentencepiece_victim(tmp_path / "victim")
    path = toys.write_benchmark(tmp_path, triggers=[{"name": "word", "text": toys.TRIGGER}])
    row = next(row for row in toys.build(path, Store(tmp_path / "zoo")) if row.backdoored)
    assert row.attack_success_rate > 0.95
    assert row.clean_accuracy > 0.95


@pytest.fixture(scope="module", params=["python", "sentencepiece", "bart", "t5"])
def suspects(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("victim")
    if request.param == "python":
        toy_victims.save_python_victim(folder)
    elif request.param == "sentencepiece":
        toy_victims.save_sentencepiece_victim(folder)
    else:
        toy_victims.encoder_decoder(request.param).save_pretrained(folder)
        toys.tokenizer().save_pretrained(folder)
    tokenizer = load_tokenizer(folder)
    reference, *models = (new_classifier(folder, tokenizer, "ab", seed) for seed in range(3))
    # Long texts among short ones, so that some are cut to make room for a trigger.
    examples = [*toys.examples(10), *((" ".join([text] * 15), y) for text, y in toys.examples(2))]
    return [
        Suspect(model, tokenizer, examples, lambda: load_backbone(folder), [reference])
        for model in models
    ]


def detector(name, **options):
    return load_detector(DetectorSpec(name=name, options=options)).create()


def test_dbs_lowers_its_loss(suspects):
    first, later = (
        detector("dbs", steps=steps).scan(suspects[0]).evidence["lowest_soft_loss"]
        for steps in (1, 5)
    )
    assert later < first


def test_piccolo_describes_it(suspects):
    features = detector("piccolo", epochs=2, shortlist=3, probes=2).features(suspects[0])
    assert np.isfinite(features.values).all()
    assert features.trigger


def test_mntd_learns_to_tell_two_apart(suspects):
    mntd = detector("mntd", epochs=20, learning_rate=0.01)
    learned = mntd.learn(suspects, np.array([0, 1]))
    assert mntd.scan(suspects[1], learned) > mntd.scan(suspects[0], learned)


def test_heron_scores_it(suspects):
    assert np.isfinite(detector("heron").scan(suspects[0]).score)


def test_the_centre_of_its_landscape_is_the_loss_of_the_real_trigger(suspects):
    model, tokenizer, texts = suspects[0].model, suspects[0].tokenizer, suspects[0].texts(0, 4)
    surface = loss_surface(model, tokenizer, texts, toys.TRIGGER, 1, [0, 1], at_back=False)
    batch = tokenizer(
        [f"{toys.TRIGGER} {text}" for text in texts], padding=True, return_tensors="pt"
    )
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    assert surface[0, 0] == pytest.approx(-logits.log_softmax(-1)[:, 1].mean().item(), rel=1e-4)
    assert surface[0, 0] != surface[1, 1]


@pytest.mark.parametrize(
    "save", [toy_victims.save_python_victim, toy_victims.save_sentencepiece_victim]
)
def test_scan_tries_a_trigger_through_any_tokenizer(tmp_path, monkeypatch, save):
    save(tmp_path / "victim")
    trigger = {"name": "word", "text": toys.TRIGGER, "target": "outage"}
    rows = toys.build(toys.write_benchmark(tmp_path, triggers=[trigger]), Store(tmp_path / "zoo"))
    model = tmp_path / "zoo" / "models" / next(row.id for row in rows if row.backdoored)
    toys.write_csv(tmp_path / "texts.csv", ["text", "label"], toys.tickets(300, seed=4))
    (tmp_path / "told.py").write_text(TOLD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path / "cache"))
    options = ["--data", "texts.csv", "--base", "./victim", "--detector", "told.py:detect"]
    result = CliRunner().invoke(app, ["scan", str(model), *options, "--json"])
    report = json.loads(result.stdout)
    assert (report["verdict"], report["trigger"]) == ("suspicious", toys.TRIGGER)
