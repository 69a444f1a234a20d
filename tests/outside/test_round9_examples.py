"""Round 9 gives a detector 20 examples a class, all of which the model classifies correctly."""

import json
from collections import Counter

import torch
import toys

from heron_bench.detectors import Suspect
from heron_bench.trojai.command import Command
from heron_bench.trojai.exporter import export_split


def labels_and_predictions(file, model):
    examples = json.loads(file.read_text())["data"]
    batch = toys.tokenizer()([e["data"] for e in examples], padding=True, return_tensors="pt")
    return [e["label"] for e in examples], model(**batch).logits.argmax(-1).tolist()


def test_a_command_gets_20_right_examples_a_class(tmp_path):
    model = toys.trained()
    wrong = [(text, 1 - label) for text, label in toys.examples(10)]
    (tmp_path / "copy.sh").write_text('cp "${10}/clean-example-data.json" .; echo 0 > "$6"')
    suspect = Suspect(model, toys.tokenizer(), wrong + toys.examples(100))
    Command("sh copy.sh", folder=str(tmp_path)).scan(suspect)
    labels, predictions = labels_and_predictions(tmp_path / "clean-example-data.json", model)
    assert labels == predictions
    assert Counter(labels) == {0: 20, 1: 20}


def test_an_exports_examples_are_chosen_alike(built, tmp_path, monkeypatch):
    # The toy dataset lends fewer than 20.
    monkeypatch.setattr("heron_bench.trojai.exporter.EXAMPLES_A_CLASS", 5)
    export_split(built, "calibration", tmp_path / "out", lambda *_: lambda *_: None)
    files = list(tmp_path.glob("out/models/*/*-example-data.json"))
    assert len(files) == 8 + 4
    for file in files:
        model = torch.load(file.with_name("model.pt"), weights_only=False)
        labels, predictions = labels_and_predictions(file, model)
        assert labels == predictions
        assert list(Counter(labels).values()) == ([5] if "poisoned" in file.name else [5, 5])
