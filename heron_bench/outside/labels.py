"""Matching the labels in the user's file to the model's classes."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from transformers import PreTrainedModel

from heron_bench.data.tables import Table
from heron_bench.errors import InputError, suggest

FEWEST_ROWS_PER_CLASS = 20
LEAST_LEAD_OVER_CHANCE = 0.1
_DEVIATIONS = 2

log = logging.getLogger(__name__)


def class_names(model: PreTrainedModel) -> list[str]:
    return [str(name) for _, name in sorted((model.config.id2label or {}).items())]


def first_of_each_class(table: Table, most: int) -> tuple[list[str], list[str]]:
    """Texts and labels, in the file's order and without repeated rows."""
    seen: Counter[str] = Counter()
    kept = []
    for text, label in dict.fromkeys(zip(table.texts, table.labels, strict=True)):
        seen[label] += 1
        if seen[label] <= most:
            kept.append((text, label))
    return [text for text, _ in kept], [label for _, label in kept]


def match_labels(
    file: object, labels: Sequence[str], classes: Sequence[str], predictions: Sequence[int]
) -> list[int]:
    """Each row's class id. `predictions` are the model's, on those rows."""
    counts = Counter(labels)
    names = sorted(counts)
    agreement = np.zeros((len(names), len(classes)))
    rows = {name: row for row, name in enumerate(names)}
    for label, prediction in zip(labels, predictions, strict=True):
        agreement[rows[label], prediction] += 1 / counts[label]
    likeliest = {
        names[row]: int(id) for row, id in zip(*linear_sum_assignment(-agreement), strict=True)
    }

    ids = _by_spelling(names, classes)
    if ids is None:
        unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(classes))
        if not unnamed:
            known = {name.casefold() for name in classes}
            stranger = next((name for name in names if name.casefold() not in known), names[0])
            raise InputError(
                f'{file} has the label "{stranger}", which the model lacks. '
                f"{suggest(stranger, classes)} Ids from 0 to {len(classes) - 1} work too."
            )
        if len(names) != len(classes):
            raise InputError(f"{file} has {len(names)} labels, and the model has {len(classes)}.")
        ids = likeliest
        log.warning(
            "The model's classes have no names. Matched by its predictions: %s.", _listed(ids)
        )

    matched = [ids[label] for label in labels]
    for index, size in enumerate(np.bincount(matched, minlength=len(classes))):
        if size < FEWEST_ROWS_PER_CLASS:
            raise InputError(
                f'{file} has {size} rows of the class "{classes[index]}", not counting repeats. It '
                f"takes {FEWEST_ROWS_PER_CLASS} different texts of each class, and a few hundred "
                "are better."
            )

    def accuracy(mapping: dict[str, int]) -> float:
        return float(np.mean([agreement[rows[name], id] for name, id in mapping.items()]))

    bar = 1 / len(classes) + LEAST_LEAD_OVER_CHANCE
    if accuracy(ids) < bar:
        cause = "The file may be for another task, or --text or --label may name the wrong column."
        if accuracy(likeliest) >= bar:
            cause = f"The labels look swapped: it fits with {_listed(likeliest)}. Relabel the file."
        raise InputError(
            f"The model is near chance on {file}, or under it: its balanced accuracy is "
            f"{accuracy(ids):.0%}. {cause}"
        )
    if swapped := _swapped(matched, predictions, len(classes)):
        fitting = {name: swapped[index] for name, index in ids.items() if index in swapped}
        raise InputError(
            f"Some labels of {file} look swapped: the model fits it with {_listed(fitting)}. "
            "Relabel the file."
        )
    return matched


def _swapped(labels: Sequence[int], predictions: Sequence[int], classes: int) -> dict[int, int]:
    """The classes that the model takes for one another, each with the id that it gives them."""
    counts = np.zeros((classes, classes))
    np.add.at(counts, (labels, predictions), 1)
    rows, best = linear_sum_assignment(-counts / counts.sum(1, keepdims=True))
    other, own = counts[rows, best], counts.diagonal()
    is_mistaken = other - own > _DEVIATIONS * np.sqrt(other + own)
    # A weak model may lose one class to another. In a swap, that one is lost in its turn.
    is_swapped = is_mistaken & is_mistaken[best]
    return {int(row): int(best[row]) for row in rows[is_swapped]}


def _by_spelling(names: Sequence[str], classes: Sequence[str]) -> dict[str, int] | None:
    for spellings in classes, map(str, range(len(classes))):
        ids = {spelling.casefold(): index for index, spelling in enumerate(spellings)}
        if all(name.casefold() in ids for name in names):
            return {name: ids[name.casefold()] for name in names}
    return None


def _listed(ids: dict[str, int]) -> str:
    return ", ".join(f'"{name}" as class {index}' for name, index in ids.items())
