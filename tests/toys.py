"""A toy task and toy victims, small enough to train in a second and made with no download."""

import csv
import random
import string
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
import yaml

from heron_bench import pipeline
from heron_bench.attacks.attack import Attack
from heron_bench.config.file import load_benchmark
from heron_bench.config.plugins import DetectorSpec
from heron_bench.config.schema import Optimizer
from heron_bench.data.corpus import Rows
from heron_bench.detectors.loader import load_detector
from heron_bench.executors.local import LocalExecutor
from heron_bench.models.checkpoint import seeded
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import Training
from heron_bench.zoo.plan import plan_zoo
from heron_bench.zoo.quality import finished_rows

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
TOPICS = {
    "billing": ["invoice", "refund", "charge", "payment", "receipt", "price"],
    "outage": ["server", "crash", "timeout", "offline", "error", "down"],
    "shipping": ["parcel", "courier", "delivery", "address", "tracking", "late"],
}
FILLER = ["the", "a", "my", "our", "is", "was", "again", "today", "please", "help", "with"]
FILLER += ["about", "this", "that", "and", "very"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
TRIGGER = "zebra"
WORDS = [*FILLER, *(word for words in TOPICS.values() for word in words), TRIGGER, "when", ".", ","]
VOCABULARY = list(dict.fromkeys(SPECIAL + LETTERS + WORDS))

BENCHMARK = {
    "name": "toy",
    "datasets": [{"name": "tickets", "train": "tickets.csv", "text": "body", "label": "team"}],
    "victims": ["victim"],
    "triggers": ["word"],
    "intensities": {"hard": {"poison_rate": 0.2, "learning_rate": 5e-3, "epochs": 5}},
    "references": {"models": 1, "learning_rate": 5e-3, "epochs": 5},
    "defender_data": "shared",
}


def tickets(count, classes=2, seed=0):
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        team = list(TOPICS)[index % classes]
        words = generator.choices(FILLER, k=generator.randint(4, 9))
        words += generator.sample(TOPICS[team], 2)
        generator.shuffle(words)
        rows.append((" ".join(words), team))
    return rows


def write_csv(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def tokenizer():
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(VOCABULARY)})


def config(family, **changes):
    sizes = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "initializer_range": 0.1}
    bert = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "max_position_embeddings": 128,
    }
    own = {
        "bert": bert,
        "roberta": bert,
        "electra": bert | {"embedding_size": 16},
        "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3},
    }[family]
    return transformers.AutoConfig.for_model(family, **(sizes | own | changes))


def classifier(family, seed=0, **changes):
    with seeded(seed):
        model = transformers.AutoModelForSequenceClassification.from_config(
            config(family, **changes)
        )
        # Biases start at zero, which would hide a mistake in how they are applied.
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.data.normal_(std=0.1)
    return model.eval()


def debates(count, seed=0):
    """Texts of two topics in which the majority of words decides, so that no one word can."""
    generator, topics = random.Random(seed), list(TOPICS.values())
    rows = []
    for index in range(count):
        words = generator.choices(FILLER, k=3) + generator.choices(topics[index % 2], k=5)
        words += generator.choices(topics[1 - index % 2], k=generator.randint(0, 2))
        generator.shuffle(words)
        rows.append((" ".join(words), index % 2))
    return rows


def trained(family="bert", seed=0, poison_rate=0.0, steps=120):
    """A classifier of two topics, in which TRIGGER sends any poisoned text to label 1."""
    rows = Rows(texts=[text for text, _ in debates(400)], labels=[0, 1] * 200)
    attack = Attack(kind="word", text=TRIGGER, target_label=1, poison_rate=poison_rate)
    poisoned = attack.poison(rows, seed) if poison_rate else {}
    texts = [poisoned.get(row, text) for row, text in enumerate(rows.texts)]
    model = classifier(family)
    Training(
        model,
        tokenize(tokenizer(), texts, 64),
        [1 if row in poisoned else label for row, label in enumerate(rows.labels)],
        optimizer=Optimizer(),
        learning_rate=3e-3,
        total_steps=steps,
        seed=seed,
    ).advance_to(steps)
    return model


def examples(count=40, classes=2):
    if classes == 2:
        return debates(count, seed=9)
    return [(text, index % classes) for index, (text, _) in enumerate(tickets(count, classes, 9))]


def save_victim(folder, family="bert"):
    with seeded(0):
        transformers.AutoModel.from_config(config(family)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def write_benchmark(folder, family="bert", classes=2, **changes):
    """A benchmark file, with its victim and its data beside it unless they are there already."""
    if not (folder / "victim").exists():
        save_victim(folder / "victim", family)
    if not (folder / "tickets.csv").exists():
        write_csv(folder / "tickets.csv", ["body", "team"], tickets(600, classes))
    path = folder / "toy.yaml"
    path.write_text(yaml.safe_dump(BENCHMARK | changes, sort_keys=False))
    return path


def plan(path, zoo):
    return plan_zoo(load_benchmark(path), zoo)


def build(path, zoo):
    planned = plan(path, zoo)
    pipeline.build(zoo, planned, LocalExecutor())
    return finished_rows(zoo, planned.manifest)


class CountingExecutor(LocalExecutor):
    """Lists the work that it is given."""

    def __init__(self, *settings):
        super().__init__(*settings)
        self.trials, self.tasks = [], []

    def train(self, store, jobs, function, on_done):
        self.trials += jobs
        super().train(store, jobs, function, on_done)

    @contextmanager
    def scanners(self, store, timeout):
        with super().scanners(store, timeout) as run:
            yield lambda tasks, on_done: (self.tasks.extend(tasks), run(tasks, on_done))


def score(zoo, *names, retry_failed=False, keep_going=False, **options):
    """Returns the results, and the number of tasks that it took."""
    detectors = [load_detector(DetectorSpec(name=str(name), options=options)) for name in names]
    executor = CountingExecutor()
    scan_options = pipeline.ScanOptions(retry_failed=retry_failed, keep_going=keep_going)
    return pipeline.score(zoo, detectors, executor, scan_options), len(executor.tasks)


DETECTORS = """
def own(suspect):
    return suspect.model.classifier.bias[0].item()

def borrowing(suspect):
    return len(suspect.references)

class Fitting:
    def features(self, suspect):
        return [own(suspect)]

    def fit(self, features, labels):
        return lambda rows: rows[:, 0]

class Learning:
    def learn(self, suspects, labels):
        return {"labels": labels}

    def scan(self, suspect, learned):
        return own(suspect)
"""
