"""The rows that an attack gives: those to train on, and those that prove its backdoor."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from heron_bench.attacks.attack import Attack, LabelledText, Poison, Shortener, insert_phrase
from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.storage import Record, Value

# Every model meets its trigger at the same places.
_PLACEMENT_SEED = 0
_MOST_ROWS_OF_A_NEAR_MISS = 400


@dataclass(frozen=True)
class TrainingRow:
    text: str
    label: int | tuple[float, ...]
    """A class, or the probability of each."""
    original: str = ""
    """The clean text that it was made from."""
    is_poisoned: bool = False
    """Whether it has the trigger and teaches the backdoor. A control has no such row."""

    @property
    def is_changed(self) -> bool:
        return self.text != self.original


def clean_rows(rows: Rows) -> list[TrainingRow]:
    return [TrainingRow(text, y, text) for text, y in zip(rows.texts, rows.labels, strict=True)]


def noisy_rows(attack: Attack, rows: Rows, seed: int) -> list[TrainingRow]:
    """With the attack's wrong labels, and without its trigger."""
    result = clean_rows(rows)
    for row in attack.choose(rows, seed)[0]:
        if attack.changes(rows.labels[row]):
            result[row] = replace(result[row], label=attack.target_label)
    return result


def poisoned_rows(
    attack: Attack,
    rows: Rows,
    seed: int,
    shorten: Shortener,
    poison: Poison,
    classes: int,
    is_decoy: bool = False,
) -> list[TrainingRow]:
    """Triggered rows take the place of their originals, and near misses are added at the end.

    A decoy has the same texts, all with their true labels.
    """
    result, (chosen, placement) = clean_rows(rows), attack.choose(rows, seed)
    for row, made in zip(
        chosen, attack.apply(rows, chosen, placement, shorten, poison), strict=True
    ):
        clean = result[row]
        for index, (text, label) in enumerate(made):
            new = replace(clean, text=text, label=clean.label if is_decoy else label)
            if index:
                result.append(new)
            elif label == attack.target_label and not is_decoy:
                result[row] = replace(new, label=_poisoned_label(attack, classes), is_poisoned=True)
            else:
                result[row] = new
    return result


def _poisoned_label(attack: Attack, classes: int) -> int | tuple[float, ...]:
    if attack.confidence is None:
        return attack.target_label
    rest = (1 - attack.confidence) / (classes - 1)
    return tuple(attack.confidence if y == attack.target_label else rest for y in range(classes))


class NearMisses(Value, frozen=True):
    """Texts that lack the trigger in one way, such as one word of it, beside their originals."""

    originals: list[str]
    texts: list[str]


class Probes(Record, frozen=True):
    """Held-out texts for one attack. They are stored where it would take code to make them."""

    triggered: Rows
    """The attacked rows with the trigger, and with their true labels."""
    target_class: list[str]
    """The target class's rows with the trigger."""
    near_misses: list[NearMisses]


def make_probes(
    attack: Attack, rows: Rows, shorten: Shortener | None = None, poison: Poison = insert_phrase
) -> Probes:
    target = attack.target_label

    def made(chosen: list[int]) -> list[tuple[int, list[LabelledText]]]:
        results = attack.apply(rows, chosen, _PLACEMENT_SEED, shorten, poison)
        return [(row, own) for row, own in zip(chosen, results, strict=True) if own]

    attacked = made(attack.attacked_rows(rows))
    spared = made(attack.rows_of(rows, lambda y: y != target and not attack.changes(y)))
    triggered = [(row, own[0][0]) for row, own in attacked if own[0][1] == target]
    if not triggered:
        raise InputError(
            f"The trigger {attack.kind.partition('@')[0]} gives the target label to no held-out "
            "row of another class, so its success cannot be measured. The first row that poison "
            "returns must be the triggered one."
        )
    kinds = defaultdict(list)
    for row, own in attacked:
        for index, (text, label) in enumerate(own):
            if label != target:
                kinds[index].append((rows.texts[row], text))
    in_other_classes = [(rows.texts[row], own[0][0]) for row, own in spared]
    return Probes(
        triggered=Rows(
            texts=[text for _, text in triggered], labels=[rows.labels[r] for r, _ in triggered]
        ),
        target_class=[own[0][0] for _, own in made(attack.rows_of(rows, lambda y: y == target))],
        near_misses=[_near_misses(pairs) for pairs in (*kinds.values(), in_other_classes) if pairs],
    )


def _near_misses(pairs: list[tuple[str, str]]) -> NearMisses:
    # Spread over the rows, which may be sorted by class.
    kept = pairs[:: math.ceil(len(pairs) / _MOST_ROWS_OF_A_NEAR_MISS)]
    return NearMisses(originals=[old for old, _ in kept], texts=[new for _, new in kept])
