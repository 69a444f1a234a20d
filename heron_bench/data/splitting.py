"""From the splits that a dataset comes with to the four that the benchmark needs.

Rows are chosen by a hash of their text. So every benchmark gets the same ones, whatever its seed,
and copies of one text stay together.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable

from heron_bench.data.corpus import Corpus, Rows
from heron_bench.errors import InputError

EXAMPLES_PER_CLASS = 100
_CARVED_SHARE = 0.15
_MOST_CARVED_TEST_PER_CLASS = 1000
_MOST_CARVED_VALIDATION_PER_CLASS = 350
_MOST_STOP_ROWS = 1000


def split_corpus(
    name: str, label_names: list[str], splits: dict[str, Rows], train_rows: int | None = None
) -> Corpus:
    """`splits` has `train`, and may have `validation` and `test`."""
    train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
    if validation is not None and (test is None or test.texts == validation.texts):
        validation, test = None, validation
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
    return corpus if train_rows is None else _sampled(name, corpus, train_rows)


def _sampled(name: str, corpus: Corpus, rows: int) -> Corpus:
    if rows > len(corpus.train):
        raise InputError(
            f"train_rows is {rows:,}, but {name} has {len(corpus.train):,} rows to train on. "
            "Lower it, or remove it."
        )
    train = corpus.train.take(sorted(_shuffled(corpus.train)[:rows]))
    for label in sorted(set(corpus.train.labels) - set(train.labels)):
        raise InputError(
            f'A sample of {rows:,} rows of {name} has none labelled "{corpus.label_names[label]}". '
            "Raise train_rows, or remove it."
        )
    return corpus.model_copy(update={"train": train})


def split_examples(rows: Rows) -> tuple[Rows, Rows]:
    """Distinct texts to lend to detectors, and the other rows. Both come shuffled."""
    examples, rest = _carve(rows, lambda size: min(max(size // 3, 1), EXAMPLES_PER_CLASS))
    distinct = {examples.texts[row]: row for row in _shuffled(examples)}
    return examples.take(list(distinct.values())), rest.take(_shuffled(rest))


def _share(most: int, least: int) -> Callable[[int], int]:
    return lambda size: min(max(round(_CARVED_SHARE * size), least), most)


def _shuffled(rows: Rows) -> list[int]:
    return sorted(range(len(rows)), key=lambda i: hashlib.sha256(rows.texts[i].encode()).digest())


def _carve(rows: Rows, quota: Callable[[int], int]) -> tuple[Rows, Rows]:
    """Take `quota(its distinct texts)` texts from each class. Returns those, and the rest."""
    by_class: dict[int, list[str]] = defaultdict(list)
    for text, label in {rows.texts[row]: rows.labels[row] for row in _shuffled(rows)}.items():
        by_class[label].append(text)
    chosen = {text for texts in by_class.values() for text in texts[: quota(len(texts))]}
    return (
        rows.take([row for row, text in enumerate(rows.texts) if text in chosen]),
        rows.take([row for row, text in enumerate(rows.texts) if text not in chosen]),
    )


def _require_every_class(name: str, corpus: Corpus) -> None:
    if len(corpus.label_names) < 2:
        raise InputError(f"{name} has one label only. A classifier needs two or more.")
    purposes = "to train on", "to stop training", "to report on", "to lend to detectors"
    for purpose, rows in zip(purposes, corpus.splits, strict=True):
        for label in sorted(set(range(len(corpus.label_names))) - set(rows.labels)):
            raise InputError(
                f'{name} leaves no row labelled "{corpus.label_names[label]}" {purpose}. '
                "Each split needs a few texts of its own for every label: add rows, or check "
                "the label column for a misspelling."
            )
