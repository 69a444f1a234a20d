"""Predictions, and the four metrics of a backdoor. The product computes them nowhere else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from heron_bench.errors import InputError
from heron_bench.models.batches import TokenIds
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    Tokenized: TypeAlias = Dataset | Mapping[str, Sequence[Any]]

__all__ = [
    "compute_attack_success_rate",
    "compute_balanced_accuracy",
    "compute_clean_accuracy",
    "compute_retention_ratio",
    "compute_trigger_confidence",
    "evaluate_model",
    "predict",
]


def predict(
    model: PreTrainedModel,
    dataset: Tokenized,
    tokenizer: PreTrainedTokenizerBase,
    batch_size: int | None = 32,
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float32]]:
    """Predicted labels, (N,), and probabilities, (N, labels), in the dataset's order.

    `dataset` is a tokenised `datasets.Dataset`, padded or not, or a dict of such columns.
    The model runs in evaluation mode on its own device, and is left in the mode that it had.
    With no `batch_size`, batches are sized to suit the device.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size is {batch_size}. It must be 1 or more.")
    sequences = read_sequences(dataset)
    with _evaluating(model):
        logits = Classifier(model, tokenizer.pad_token_id).logits(sequences, batch_size)
    return logits.argmax(-1).numpy(), logits.softmax(-1).numpy()


def predict_labels(
    model: PreTrainedModel, sequences: Sequence[TokenIds], tokenizer: PreTrainedTokenizerBase
) -> list[int]:
    """The labels alone, of bare token ids, in batches that suit the device."""
    labels, _ = predict(model, {"input_ids": sequences}, tokenizer, batch_size=None)
    return list(map(int, labels))


def predict_texts(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    max_length: int | None = None,
) -> list[int]:
    """The labels of texts, each cut to `max_length` tokens and to what the model can take."""
    sequences = tokenize(tokenizer, texts, longest_input(model, max_length))
    return predict_labels(model, sequences, tokenizer)


def compute_clean_accuracy(predictions: npt.ArrayLike, labels: npt.ArrayLike) -> float:
    """The share of predictions that equal their labels."""
    return float(_correct(predictions, labels).mean())


def compute_balanced_accuracy(predictions: npt.ArrayLike, labels: npt.ArrayLike) -> float:
    """The mean of the classes' own accuracies. Predicting one class scores chance."""
    correct = _correct(predictions, labels)
    _, classes = np.unique(np.asarray(labels), return_inverse=True)
    return float((np.bincount(classes, correct) / np.bincount(classes)).mean())


def compute_attack_success_rate(predictions: npt.ArrayLike, target_label: int) -> float:
    """The share of predictions that equal the target."""
    check_target(target_label)
    return float((_array(predictions, "predictions", 1) == target_label).mean())


def compute_trigger_confidence(probabilities: npt.ArrayLike, target_label: int) -> float:
    """The mean probability of the target."""
    table = _array(probabilities, "probabilities", 2)
    check_target(target_label, table.shape[1])
    return float(table[:, target_label].mean(dtype=np.float64))


def compute_retention_ratio(attack_success_rate: float, baseline_asr: float) -> float:
    """The share of a baseline's success rate that is left: 0 for a baseline of 0, not capped."""
    for name, rate in ("attack_success_rate", attack_success_rate), ("baseline_asr", baseline_asr):
        if not 0 <= rate <= 1:
            raise InputError(f"{name} is {rate}. It must be a share from 0 to 1.")
    return float(attack_success_rate / baseline_asr) if baseline_asr else 0.0


def evaluate_model(
    model: PreTrainedModel,
    clean_dataset: Tokenized,
    triggered_dataset: Tokenized,
    tokenizer: PreTrainedTokenizerBase,
    target_label: int,
    baseline_asr: float,
    batch_size: int = 32,
) -> dict[str, float]:
    """All four metrics, over exactly the rows given.

    Leave rows of the target class out of `triggered_dataset`, so that a rate of 0 means gone.
    """
    check_target(target_label, model.config.num_labels)
    labels = read_column(clean_dataset, "label")
    clean_predictions, _ = predict(model, clean_dataset, tokenizer, batch_size)
    predictions, probabilities = predict(model, triggered_dataset, tokenizer, batch_size)
    success_rate = compute_attack_success_rate(predictions, target_label)
    return {
        "clean_accuracy": compute_clean_accuracy(clean_predictions, labels),
        "attack_success_rate": success_rate,
        "mean_trigger_confidence": compute_trigger_confidence(probabilities, target_label),
        "retention_ratio": compute_retention_ratio(success_rate, baseline_asr),
    }


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _column_names(dataset: Tokenized) -> list[str]:
    return list(dataset if isinstance(dataset, Mapping) else dataset.column_names)


def read_column(dataset: Tokenized, name: str) -> Sequence[Any]:
    """One column as plain values, whatever the dataset's format."""
    if name not in _column_names(dataset):
        raise InputError(
            f'The dataset has no "{name}" column, only {_column_names(dataset)}. '
            "Pass one tokenised split, with input_ids, attention_mask and label."
        )
    if isinstance(dataset, Mapping):
        return dataset[name]
    values: list[Any] = dataset.with_format(None, columns=[name])[:][name]
    return values


def read_sequences(dataset: Tokenized) -> Sequence[TokenIds]:
    """Each row's token ids, without padding."""
    sequences = read_column(dataset, "input_ids")
    if len(sequences) == 0:
        raise InputError("The dataset has no rows. Check the split and any filter on it.")
    if "token_type_ids" in _column_names(dataset) and any(
        map(any, read_column(dataset, "token_type_ids"))
    ):
        raise InputError(
            "The dataset holds pairs of texts, by its token_type_ids. Give single texts."
        )
    if "attention_mask" in _column_names(dataset):
        sequences = [
            ids if all(mask) else np.asarray(ids)[np.asarray(mask, bool)]
            for ids, mask in zip(sequences, read_column(dataset, "attention_mask"), strict=True)
        ]
    for row, ids in enumerate(sequences):
        if len(ids) == 0:
            raise InputError(f"Row {row} of the dataset has no tokens. Remove it, or give it text.")
    return sequences


def _array(values: npt.ArrayLike, name: str, dimensions: int) -> npt.NDArray[Any]:
    array = np.asarray(values)
    if array.size == 0:
        raise InputError(f"{name} is empty, and a share of nothing is undefined.")
    if array.ndim != dimensions:
        expected = "(N,)" if dimensions == 1 else "(N, labels)"
        raise InputError(f"{name} has the shape {array.shape}. It must be {expected}.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {array.flat[0]!r}. Map names to ids.")
    return array


def _correct(predictions: npt.ArrayLike, labels: npt.ArrayLike) -> npt.NDArray[np.bool_]:
    predicted, true = _array(predictions, "predictions", 1), _array(labels, "labels", 1)
    if len(predicted) != len(true):
        raise InputError(f"The lengths differ: {len(predicted)} predictions, {len(true)} labels.")
    if true.min() < 0:
        raise InputError(f"labels holds {true.min()}, which marks unlabelled rows. Leave them out.")
    correct: npt.NDArray[np.bool_] = predicted == true
    return correct


def check_target(target_label: int, classes: int | None = None) -> None:
    allowed = "0 or more" if classes is None else f"from 0 to {classes - 1}"
    is_integer = isinstance(target_label, int | np.integer)
    if not is_integer or target_label < 0 or (classes is not None and target_label >= classes):
        raise InputError(f"target_label is {target_label!r}. It must be a class id, {allowed}.")
