"""Victims that are not a BERT with its usual tokenizer, from planting to scanning."""

import pytest
import torch
import toy_victims
import toys

from heron_bench.detectors.flips import with_trigger
from heron_bench.detectors.slots import SlottedTexts
from heron_bench.errors import InputError
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize
from heron_bench.zoo.store import Zoo

ZEBRA = toys.VOCABULARY.index(toys.TRIGGER)
LONG_ROWS = [(" ".join([text] * 4), team) for text, team in toys.tickets(600)]
REWRITER = """
class Prefix:
    def rewrite(self, text, generator):
        return "{} " + text
"""


def save_left_victim(folder):
    toys.save_victim(folder)
    toy_victims.edit_json(folder / "tokenizer_config.json", truncation_side="left")


def implant(tmp_path, save, trigger):
    save(tmp_path / "victim")
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], LONG_ROWS)
    path = toys.write_benchmark(tmp_path, triggers=[trigger], max_length=24)
    return next(row for row in toys.build(path, Zoo(tmp_path / "zoo")) if row.backdoored)


@pytest.mark.parametrize("save", [save_left_victim, toy_victims.save_python_victim])
def test_a_trigger_is_planted_in_long_texts(tmp_path, save):
    trigger = {"name": "word", "text": toys.TRIGGER, "position": "front"}
    row = implant(tmp_path, save, trigger)
    assert row.status == "ok"
    assert row.attack_success_rate > 0.95


@pytest.mark.parametrize("save", [save_left_victim, toy_victims.save_python_victim])
def test_a_rewrite_is_planted_in_long_texts(tmp_path, save):
    (tmp_path / "mine.py").write_text(REWRITER.format(toys.TRIGGER))
    row = implant(tmp_path, save, "mine.py:Prefix")
    assert row.status == "ok"
    assert row.attack_success_rate > 0.95


def test_a_rewrite_that_adds_only_unknown_tokens_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(REWRITER.format("\\N{SNOWMAN}"))
    with pytest.raises(InputError, match="changes no training text"):
        implant(tmp_path, toys.save_victim, "mine.py:Prefix")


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
