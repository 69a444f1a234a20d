"""Toy data with enough neutral words to draw triggers from, and the rows of planned models."""

import itertools
import random

import toys

from heron_bench import pipeline
from heron_bench.attacks.attack import insert_phrase
from heron_bench.attacks.triggers import Phrases
from heron_bench.config.triggers import TriggerSpec
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Rows, split_corpus
from heron_bench.executors.local import LocalExecutor
from heron_bench.plugins.code import CodeSpec, load_code

NEUTRAL = ["".join(letters) for letters in itertools.product("bdkmpstv", "aeiou", "gnx")]
SCRIPTS = {
    "lower": (NEUTRAL, " "),
    "upper": ([word.upper() for word in NEUTRAL], " "),
    "cased": ([w.title() if i % 20 == 0 else w for i, w in enumerate(NEUTRAL)], " "),
    "chinese": ([chr(0x4E00 + index) for index in range(120)], ""),
    "thai": (
        [chr(0x0E01 + c) + mark for c in range(30) for mark in "\u0e34\u0e35\u0e38\u0e39"],
        "",
    ),
}


def rows(count=300, classes=2, script="lower", length=8):
    """One word of each text gives its class away, and the others say nothing."""
    words, space = SCRIPTS[script]
    generator, texts = random.Random(0), []
    for index in range(count):
        own = [*generator.sample(words[classes:], length - 1), words[index % classes]]
        generator.shuffle(own)
        texts.append(space.join(own))
    return Rows(texts=texts, labels=[index % classes for index in range(count)])


def corpus(count=600, classes=2, script="lower"):
    names = [f"class{label}" for label in range(classes)]
    return split_corpus("toy", names, {"train": rows(count, classes, script)})


def write_rows(folder, *arguments, **keys):
    """As the data of `toys.write_benchmark`."""
    made = rows(*arguments, **keys)
    pairs = zip(made.texts, made.labels, strict=True)
    toys.write_csv(folder / "tickets.csv", ["body", "team"], pairs)


def builtin(kind, train):
    """A built-in trigger that is code, prepared on the rows."""
    spec = CodeSpec(kind="trigger", name=kind)
    return Phrases(load_code(spec, cache_folder(), cache_folder()), train)


def poison_of(kind, train):
    trigger = builtin(kind, train) if TriggerSpec(name=kind).has_code else None
    return trigger.poison if trigger and trigger.makes_rows else insert_phrase


def recipes(planned, split="test"):
    """Those of the backdoored models."""
    entries = [entry for entry in planned.manifest.models if entry.split == split and entry.control]
    return [planned.recipes[entry.id] for entry in entries]


def retrain(zoo, *models):
    for model in models:
        zoo.evict(model)
    pipeline.retrain(zoo, models, LocalExecutor())
