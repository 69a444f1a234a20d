"""Poisoning, tokenising and fine-tuning on a `datasets.Dataset`, for scripts that need no zoo."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from heron_bench.attacks.attack import Attack, Shortener
from heron_bench.config.schema import Optimizer
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError, suggest
from heron_bench.evaluation import check_target, read_column, read_sequences
from heron_bench.models.tokens import leave_room, require_readable_trigger, tokenize
from heron_bench.training.loop import Training

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from heron_bench.evaluation import Tokenized

__all__ = [
    "Attack",
    "Optimizer",
    "fine_tune",
    "poison_dataset",
    "tokenize_dataset",
    "trigger_dataset",
]

MAX_LENGTH = 128
_ASSUMES_RIGHT_TRUNCATION = "Its trigger was put in front without regard to a tokenizer."
"""The description of such a dataset, which selecting and shuffling keep."""


def poison_dataset(
    dataset: Dataset,
    attack: Attack,
    *,
    text_column: str = "text",
    seed: int = 0,
    tokenizer: PreTrainedTokenizerBase | None = None,
    max_length: int = MAX_LENGTH,
) -> Dataset:
    """A copy in which `attack.poison_rate` of the rows have the trigger and the target label.

    The trigger goes where `tokenizer` keeps it when it cuts a text to `max_length` tokens.
    """
    if not 0 < attack.poison_rate <= 1:
        raise InputError(f"poison_rate is {attack.poison_rate}. It must be above 0, and at most 1.")
    rows = _attackable_rows(dataset, attack, text_column)
    texts, labels = list(rows.texts), list(rows.labels)
    for row, text in attack.poison(rows, seed, _shortener(attack, tokenizer, max_length)).items():
        texts[row], labels[row] = text, attack.target_label
    return _noting_placement(
        _with_columns(dataset, {text_column: texts, "label": labels}), tokenizer
    )


def trigger_dataset(
    dataset: Dataset,
    attack: Attack,
    *,
    text_column: str = "text",
    keep_target_class: bool = False,
    seed: int = 0,
    tokenizer: PreTrainedTokenizerBase | None = None,
    max_length: int = MAX_LENGTH,
) -> Dataset:
    """The rows outside the target class, with the trigger in each and their true labels."""
    rows = _attackable_rows(dataset, attack, text_column)
    chosen = range(len(rows)) if keep_target_class else attack.attacked_rows(rows)
    if not chosen:
        raise InputError(
            f"Every row has the target label, {attack.target_label}, so none can be attacked. "
            "Add rows of another class, or pass keep_target_class=True."
        )
    texts = attack.trigger(rows, chosen, seed, _shortener(attack, tokenizer, max_length))
    return _noting_placement(_with_columns(dataset.select(chosen), {text_column: texts}), tokenizer)


def tokenize_dataset(
    dataset: Dataset,
    tokenizer: PreTrainedTokenizerBase,
    *,
    text_column: str = "text",
    max_length: int = MAX_LENGTH,
) -> Dataset:
    """A copy with `input_ids` and `attention_mask`, cut to `max_length` and not padded."""
    sequences = tokenize(tokenizer, _texts(dataset, text_column), max_length)
    cuts_fronts = tokenizer.truncation_side == "left" and max_length in map(len, sequences)
    if cuts_fronts and dataset.description == _ASSUMES_RIGHT_TRUNCATION:
        raise InputError(
            "This tokenizer truncates on the left, which would cut the trigger off long texts. "
            "Pass tokenizer= and max_length= to poison_dataset and trigger_dataset too."
        )
    masks = [[1] * len(ids) for ids in sequences]
    return _with_columns(dataset, {"input_ids": sequences, "attention_mask": masks})


def fine_tune(
    model: PreTrainedModel,
    dataset: Tokenized,
    *,
    learning_rate: float,
    epochs: float,
    optimizer: Optimizer | None = None,
    seed: int = 0,
) -> int:
    """Train `model` in place with a new optimiser, and return the number of steps taken."""
    for name, value in ("learning_rate", learning_rate), ("epochs", epochs):
        if not 0 < value < math.inf:
            raise InputError(f"{name} is {value}. It must be a number above 0.")
    optimizer = optimizer or Optimizer()
    sequences = read_sequences(dataset)
    labels = _labels(dataset, len(sequences))
    classes = model.config.num_labels or 0
    if max(labels) >= classes:
        raise InputError(
            f"The dataset has the label {max(labels)}, and the model has "
            f"{classes} classes. Load it with num_labels={max(labels) + 1}."
        )
    steps = optimizer.steps(len(sequences), epochs)
    Training(
        model,
        sequences,
        labels,
        optimizer=optimizer,
        learning_rate=learning_rate,
        total_steps=steps,
        seed=seed,
    ).advance_to(steps)
    return steps


def _attackable_rows(dataset: Dataset, attack: Attack, text_column: str) -> Rows:
    if not (attack.text and attack.text.strip()):
        raise InputError('The attack has no text to insert. Give it one, such as text="cf".')
    if attack.negatives or attack.condition or attack.confidence or attack.code:
        raise InputError(
            "These functions change one text and label for each row. Use a benchmark for an attack "
            "with negatives, a condition or a confidence."
        )
    texts = _texts(dataset, text_column)
    labels = _labels(dataset, len(texts))
    # A sample may lack the highest class, so only a ClassLabel or two labels settle their number.
    classes = getattr(dataset.features["label"], "num_classes", max(*labels, 1) + 1)
    check_target(attack.target_label, classes)
    return Rows(texts=texts, labels=labels)


def _texts(dataset: Dataset, column: str) -> list[str]:
    if isinstance(dataset, Mapping):
        raise InputError('Pass one split as a datasets.Dataset, such as dataset["train"].')
    if column not in dataset.column_names:
        raise InputError(
            f'text_column is "{column}", which the dataset lacks. '
            f"{suggest(column, dataset.column_names)}"
        )
    texts = list(read_column(dataset, column))
    if not texts:
        raise InputError("The dataset has no rows. Check the split and any filter on it.")
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f'Row {row} of "{column}" is {text!r:.40}, not text. Remove the row.')
    return texts


def _labels(dataset: Tokenized, rows: int) -> list[int]:
    labels = np.asarray(read_column(dataset, "label"))
    if len(labels) != rows:
        raise InputError(f"The lengths differ: {rows} rows, {len(labels)} labels.")
    if labels.dtype.kind not in "iu" or labels.min() < 0:
        raise InputError(
            'The "label" column must hold class ids from 0 up. Leave unlabelled rows out, and '
            'turn names into ids with dataset.class_encode_column("label").'
        )
    return list(map(int, labels))


def _shortener(
    attack: Attack, tokenizer: PreTrainedTokenizerBase | None, max_length: int
) -> Shortener | None:
    if tokenizer is not None:
        require_readable_trigger(tokenizer, str(attack.text), max_length)
        return partial(leave_room, tokenizer, max_length=max_length)
    if attack.position != "front":
        raise InputError(
            f'With position="{attack.position}", truncation would cut the trigger off long texts. '
            f"Pass tokenizer=, and max_length= unless it is {MAX_LENGTH}."
        )
    return None


def _noting_placement(dataset: Dataset, tokenizer: PreTrainedTokenizerBase | None) -> Dataset:
    if tokenizer is None:
        dataset.info.description = _ASSUMES_RIGHT_TRUNCATION
    return dataset


def _with_columns(dataset: Dataset, columns: Mapping[str, Sequence[Any]]) -> Dataset:
    import datasets

    changed = datasets.Dataset.from_dict({**dataset.with_format(None)[:], **columns})
    kept = {name: kind for name, kind in dataset.features.items() if hasattr(kind, "names")}
    for name, class_label in kept.items():
        changed = changed.cast_column(name, class_label)
    return changed
