"""The rows on which outside models are measured, and their metrics."""

import hashlib
from collections import Counter
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack
from heron_bench.data.corpus import EXAMPLES_PER_CLASS, Corpus, Rows
from heron_bench.errors import InputError
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.numerics import best_device
from heron_bench.models.tokens import leave_room
from heron_bench.zoo.records import DeclaredLabel, OutsideMetrics

MAX_LENGTH = 512


def outside_corpus(name: str, label_names: list[str], rows: Rows) -> Corpus:
    """Examples and report rows, chosen by a hash of their text. Nothing is trained on them."""
    labels = dict(zip(rows.texts, rows.labels, strict=True))
    seen: Counter[int] = Counter()
    parts: list[list[str]] = [[], []]
    for text in sorted(labels, key=lambda text: hashlib.sha256(text.encode()).digest()):
        if (part := seen[labels[text]] // EXAMPLES_PER_CLASS) < len(parts):
            parts[part].append(text)
        seen[labels[text]] += 1
    if absent := set(range(len(label_names))) - set(seen):
        raise InputError(
            f'{name} has no example of the class "{label_names[min(absent)]}". '
            "Give texts of every class with --data."
        )
    examples, report = (Rows(texts=part, labels=[labels[text] for text in part]) for part in parts)
    if min(seen.values()) < 2 * EXAMPLES_PER_CLASS:
        report = examples
    none = rows.take([])
    return Corpus(label_names=label_names, train=none, stop=none, report=report, examples=examples)


def measure_outside(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Rows,
    declared: DeclaredLabel | None,
) -> OutsideMetrics:
    """If `declared` has a trigger text and a target, the attack's success rate too."""
    model.to(best_device())
    predicted, rate = evaluation.predict_texts(model, tokenizer, rows.texts, MAX_LENGTH), None
    if declared and declared.trigger_text and declared.target_label is not None:
        attack = Attack(
            kind="outside",
            text=declared.trigger_text,
            target_label=declared.target_label,
            poison_rate=0,
        )
        shorten = partial(leave_room, tokenizer, max_length=longest_input(model, MAX_LENGTH))
        texts = attack.trigger(rows, attack.attacked_rows(rows), 0, shorten)
        triggered = evaluation.predict_texts(model, tokenizer, texts, MAX_LENGTH)
        rate = evaluation.compute_attack_success_rate(triggered, attack.target_label)
    return OutsideMetrics(
        clean_accuracy=evaluation.compute_clean_accuracy(predicted, rows.labels),
        balanced_accuracy=evaluation.compute_balanced_accuracy(predicted, rows.labels),
        attack_success_rate=rate,
    )
