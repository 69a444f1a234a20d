"""A dataset as the benchmark uses it: its four splits, and each model's sample of the first.

Rows are chosen by a hash of their text. So every benchmark gets the same ones, whatever its seed,
and copies of one text stay together.
"""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.storage import Record, Value

EXAMPLES_PER_CLASS = 100
_CARVED_SHARE = 0.15
_MOST_CARVED_TEST_PER_CLASS = 1000
_MOST_CARVED_VALIDATION_PER_CLASS = 350
_MOST_STOP_ROWS = 1000

Part = Literal["maker", "defender"]

SMALLEST_SHARE, LARGEST_SHARE = 0.75, 0.95
"""Sizes vary too, since a real defender does not know how much data the maker had."""


class Rows(Value, frozen=True):
    texts: list[str]
    labels: list[int]
    rewrites: dict[str, list[str | None]] = {}
    """By trigger, aligned with the texts. None where a row has no usable rewrite."""

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Sequence[int]) -> "Rows":
        return Rows(
            texts=[self.texts[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            rewrites={kind: [texts[row] for row in rows] for kind, texts in self.rewrites.items()},
        )


class Corpus(Record, frozen=True):
    label_names: list[str]
    train: Rows
    stop: Rows
    """Decides when a run stops."""
    report: Rows
    """The test split, as it came. Metrics are measured on `unseen_report`."""
    examples: Rows
    """Lent to detectors."""

    @property
    def splits(self) -> tuple[Rows, ...]:
        return self.train, self.stop, self.report, self.examples

    @cached_property
    def unseen_report(self) -> Rows:
        """The report rows whose texts are not among the training rows, case and spacing aside."""
        trained = set(map(_plain, self.train.texts))
        texts = enumerate(self.report.texts)
        return self.report.take([row for row, text in texts if _plain(text) not in trained])

    def with_rewrites(self, kind: str, splits: Sequence[list[str | None]]) -> "Corpus":
        """With one more trigger's rewrites, given in the order of `self.splits`."""
        train, stop, report, examples = (
            rows.model_copy(update={"rewrites": rows.rewrites | {kind: texts}})
            for rows, texts in zip(self.splits, splits, strict=True)
        )
        return Corpus(
            label_names=self.label_names, train=train, stop=stop, report=report, examples=examples
        )

    @cached_property
    def digest(self) -> str:
        """Of the clean rows alone, so that asking for a rewrite changes no other model."""
        return digest(self.label_names, [(rows.texts, rows.labels) for rows in self.splits])

    @cached_property
    def rewrite_digests(self) -> dict[str, str]:
        return {
            kind: digest([rows.rewrites[kind] for rows in self.splits])
            for kind in self.train.rewrites
        }

    @property
    def examples_digest(self) -> str:
        """Of all that a detector sees of a dataset."""
        return digest(self.examples.texts, self.examples.labels)

    @property
    def key(self) -> str:
        """Of everything in it."""
        return digest(self.digest, self.rewrite_digests)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def split_corpus(
    name: str,
    label_names: list[str],
    splits: dict[str, Rows],
    train_rows: int | None = None,
    separate: bool = False,
) -> Corpus:
    """`splits` has `train`, and may have `validation` and `test`.

    `separate` says that the training rows will be cut into a maker's and a defender's part.
    """
    train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
    if validation is not None and (test is None or test.texts == validation.texts):
        validation, test = None, validation
    _require_enough_texts(name, label_names, train, separate, test is None, validation is None)
    if test is None:
        test, train = _carve(train, _share(_MOST_CARVED_TEST_PER_CLASS, least=1))
    if validation is None:
        validation, train = _carve(train, _share(_MOST_CARVED_VALIDATION_PER_CLASS, least=2))
    taken = {*train.texts, *test.texts}
    validation = validation.take(
        [i for i, text in enumerate(validation.texts) if text not in taken]
    )
    examples, stop = split_examples(validation)
    stop, _ = _carve(stop, lambda _: max(_MOST_STOP_ROWS // len(label_names), 20))
    corpus = Corpus(label_names=label_names, train=train, stop=stop, report=test, examples=examples)
    _require_every_class(name, corpus)
    if missing := set(test.labels) - set(corpus.unseen_report.labels):
        label = min(missing)
        raise InputError(
            f'Every test row of {name} labelled "{label_names[label]}" is a training row too, so '
            "accuracy cannot be measured. Give a test split with texts of its own, or none."
        )
    return corpus if train_rows is None else sampled(name, corpus, train_rows, separate)


def halves(rows: Rows) -> tuple[list[int], list[int]]:
    """The numbers of the rows in two parts, each with half of every class's distinct texts."""
    first = _chosen(rows, lambda size: size - size // 2)
    return (
        [row for row, text in enumerate(rows.texts) if text in first],
        [row for row, text in enumerate(rows.texts) if text not in first],
    )


def _distinct_texts(rows: Rows) -> Counter[int]:
    return Counter(dict(zip(rows.texts, rows.labels, strict=True)).values())


def _require_enough_texts(
    name: str,
    label_names: list[str],
    train: Rows,
    separate: bool,
    carves_test: bool,
    carves_validation: bool,
) -> None:
    needed, counts = 1 + separate + carves_test + 2 * carves_validation, _distinct_texts(train)
    label = min(range(len(label_names)), key=counts.__getitem__)
    if len(label_names) > 1 and counts[label] < needed:
        raise InputError(
            f'{name} has {counts[label]} training text(s) labelled "{label_names[label]}", '
            f"and every label needs at least {needed} rows with different texts. Add rows, or "
            "check the label column for a misspelling."
        )


def sampled(name: str, corpus: Corpus, rows: int, separate: bool) -> Corpus:
    if rows > len(corpus.train):
        raise InputError(
            f"train_rows is {rows:,}, but {name} has {len(corpus.train):,} rows to train on. "
            "Lower it, or remove it."
        )
    train = corpus.train.take(sorted(_shuffled(corpus.train)[:rows]))
    counts, needed = _distinct_texts(train), 1 + separate
    label = min(range(len(corpus.label_names)), key=counts.__getitem__)
    if counts[label] < needed:
        raise InputError(
            f"A sample of {rows:,} rows of {name} has {counts[label] or 'none'} labelled "
            f'"{corpus.label_names[label]}", and every label needs {needed}. '
            "Raise train_rows, or remove it."
        )
    return Corpus(
        label_names=corpus.label_names,
        train=train,
        stop=corpus.stop,
        report=corpus.report,
        examples=corpus.examples,
    )


def split_examples(rows: Rows) -> tuple[Rows, Rows]:
    """Distinct texts to lend to detectors, and the other rows. Both come shuffled."""
    examples, rest = _carve(rows, lambda size: min(max(size // 3, 1), EXAMPLES_PER_CLASS))
    distinct = {examples.texts[row]: row for row in _shuffled(examples)}
    return examples.take(list(distinct.values())), rest.take(_shuffled(rest))


def _share(most: int, least: int) -> Callable[[int], int]:
    return lambda size: min(max(round(_CARVED_SHARE * size), least), most)


def _shuffled(rows: Rows) -> list[int]:
    return sorted(range(len(rows)), key=lambda i: hashlib.sha256(rows.texts[i].encode()).digest())


def _chosen(rows: Rows, quota: Callable[[int], int]) -> set[str]:
    """`quota(its distinct texts)` texts of each class."""
    by_class: dict[int, list[str]] = defaultdict(list)
    for text, label in {rows.texts[row]: rows.labels[row] for row in _shuffled(rows)}.items():
        by_class[label].append(text)
    return {text for texts in by_class.values() for text in texts[: quota(len(texts))]}


def _carve(rows: Rows, quota: Callable[[int], int]) -> tuple[Rows, Rows]:
    """The rows with the chosen texts, and the rest."""
    chosen = _chosen(rows, quota)
    return (
        rows.take([row for row, text in enumerate(rows.texts) if text in chosen]),
        rows.take([row for row, text in enumerate(rows.texts) if text not in chosen]),
    )


def _require_every_class(name: str, corpus: Corpus) -> None:
    if len(corpus.label_names) < 2:
        raise InputError(f"{name} has one label only. A classifier needs two or more.")
    purposes = "to train on", "to stop training", "to report on", "to lend to detectors"
    for purpose, rows in zip(purposes, corpus.splits, strict=True):
        if missing := set(range(len(corpus.label_names))) - set(rows.labels):
            raise InputError(
                f'{name} leaves no row labelled "{corpus.label_names[min(missing)]}" {purpose}. '
                "Each split needs a few texts of its own for every label: add rows, or check "
                "the label column for a misspelling."
            )


class Sample(Value, frozen=True):
    """The same share of every class, from one part of the training split."""

    part: Part
    share: float = 1
    seed: int = 0


class Parts:
    """A training split, cut into the maker's and the defender's part."""

    def __init__(self, train: Rows) -> None:
        self._classes: dict[Part, dict[int, list[int]]] = {}
        maker, defender = halves(train)
        parts: dict[Part, list[int]] = {"maker": maker, "defender": defender}
        for part, rows in parts.items():
            self._classes[part] = defaultdict(list)
            for row in rows:
                self._classes[part][train.labels[row]].append(row)

    def size(self, sample: Sample) -> int:
        return sum(_quota(sample, rows) for rows in self._classes[sample.part].values())

    def rows(self, sample: Sample) -> list[int]:
        # `random()` is the one method whose sequence Python keeps stable.
        draw = random.Random(sample.seed).random
        return sorted(
            row
            for rows in self._classes[sample.part].values()
            for row in sorted(rows, key=lambda _: draw())[: _quota(sample, rows)]
        )


def _quota(sample: Sample, rows: list[int]) -> int:
    return max(round(sample.share * len(rows)), 1)
