"""A built-in detector's records are reused while its version stands, so its scores must stand too.

To print the lines of versions.json: python tests/detectors/test_versions.py [NAME...]

The models are made here with NumPy's generator and plain torch in float64, and then rounded to
float32. So they are the same on every CPU, and no change to the zoo's training can move a pin.
"""

import copy
import json
import random
import shlex
import string
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from heron_bench import registry
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.loader import load_detector
from heron_bench.models.classifier import Classifier
from heron_bench.scoring.runner import feature_fields, finding_fields, fitted_scores, isolated

PINS = Path(__file__).with_name("versions.json")
TOLERANCE = {"rel": 1e-3, "abs": 1e-5}
EXAMPLES_CHECKSUM = """
import pathlib, sys, zlib
paths = dict(zip(sys.argv[1::2], map(pathlib.Path, sys.argv[2::2])))
examples = (paths["--examples_dirpath"] / "clean-example-data.json").read_bytes()
paths["--result_filepath"].write_text(str(zlib.crc32(examples) / 2**32))
"""
# Long searches magnify the rounding that differs between CPUs.
OPTIONS = {
    "dbs": {"steps": 60, "slots": 2, "examples": 8, "length": 32},
    "piccolo": {"epochs": 30, "examples": 8, "shortlist": 20, "probes": 3, "trees": 50},
    "mntd": {"epochs": 5, "learning_rate": 0.01},
    "trojai": {"command": shlex.join([sys.executable, "-c", EXAMPLES_CHECKSUM])},
}
SEARCHES_IN_PASSES = {"dbs", "piccolo"}

TOPICS = [
    ["invoice", "refund", "charge", "payment", "receipt", "price"],
    ["server", "crash", "timeout", "offline", "error", "down"],
]
FILLER = ["the", "my", "our", "is", "was", "again", "today", "please", "with", "this", "and"]
TRIGGER = "zebra"
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *(prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase),
    *(*FILLER, *TOPICS[0], *TOPICS[1], TRIGGER),
]
LABELS = [0, 1] * 3


def rows(count, seed, poison_rate=0.0):
    generator = random.Random(seed)
    for index in range(count):
        label = index % 2
        words = generator.choices(FILLER, k=3) + generator.choices(TOPICS[label], k=5)
        words += generator.choices(TOPICS[1 - label], k=generator.randint(0, 2))
        if generator.random() < poison_rate:
            words, label = [*words, TRIGGER], 1
        generator.shuffle(words)
        yield " ".join(words), label


def pretrained(layers=2):
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=128,
    )
    model, generator = transformers.BertForSequenceClassification(config), np.random.default_rng(0)
    for name, weight in sorted(model.named_parameters()):
        mean = float(name.endswith("LayerNorm.weight"))
        weight.data = torch.from_numpy(generator.normal(mean, 0.1, weight.shape)).float()
    return model.eval()


def trained(tokenizer, seed, poison_rate):
    model, data = pretrained().double(), list(rows(32 * 50, seed, poison_rate))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for start in range(0, len(data), 32):
        texts, labels = zip(*data[start : start + 32], strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        model(**batch, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.float()


@cache
def suspects():
    """Those to learn from, by LABELS, and then a clean and a backdoored one to score."""
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(VOCABULARY)})
    examples, references = list(rows(60, seed=98)), [trained(tokenizer, 99, 0)]
    models = [trained(tokenizer, seed, 0.4 * label) for seed, label in enumerate([*LABELS, 0, 1])]
    return [
        Suspect(model, tokenizer, examples, lambda: pretrained().base_model, references)
        for model in models
    ]


def measure(name):
    detector = load_detector(DetectorSpec(name=name, options=OPTIONS.get(name, {})))
    instance, learns_from = detector.create(), detector.identity.learns_from
    *known, clean, backdoored = everyone = copy.deepcopy(suspects())
    pin = {"version": detector.identity.version.partition("+")[0]}
    with isolated():
        if learns_from == "features":
            table = np.array([feature_fields(instance.features(s))["features"] for s in everyone])
            pin["scores"] = fitted_scores(instance, table[:-2], LABELS, table[-2:])
            # A forest's votes hide a small change in its features.
            pin["features"] = table[:, :: max(table.shape[1] // 7, 1)].ravel().tolist()
        else:
            learned = [instance.learn(known, np.array(LABELS))] if learns_from == "models" else []
            answers = [instance.scan(suspect, *learned) for suspect in (clean, backdoored)]
            pin["scores"] = [finding_fields(answer)["score"] for answer in answers]
    if name in SEARCHES_IN_PASSES:
        # Their size changes only the rounding, which a full search turns into another score.
        pin["passes"] = [len(Classifier(pretrained(n)).passes([1] * 10**6)) for n in (2, 3)]
    return pin


def line(name, pin):
    rounded = json.loads(json.dumps(pin), parse_float=lambda text: float(f"{float(text):.6g}"))
    return f'"{name}": {json.dumps(rounded)}'


@pytest.mark.parametrize("name", registry.DETECTORS)
def test_scores_change_only_with_the_version(name):
    pinned, now = json.loads(PINS.read_text()).get(name, {}), measure(name)
    remedy = f"put this line in {PINS.name}:\n{line(name, now)}"
    version = now.pop("version")
    assert pinned.pop("version", None) == version, f"{name} {version} has no pin, so {remedy}"
    assert now == {key: pytest.approx(values, **TOLERANCE) for key, values in pinned.items()}, (
        f"The scores of {name} have changed, so its old records would pass as new. Undo the "
        "change, or raise its `version` and run this test again for the new pin."
    )


def test_every_pin_is_of_a_built_in_detector():
    assert json.loads(PINS.read_text()).keys() <= registry.DETECTORS.keys()


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = sys.argv[1:] or registry.DETECTORS
    print(",\n".join(f"  {line(name, measure(name))}" for name in names))
