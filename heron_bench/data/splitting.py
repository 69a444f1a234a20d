"""From the splits that a dataset comes with to the four that the benchmark needs.

Rows are chosen by a hash of their text. So every benchmark gets the same ones, whatever its seed,
and copies of one text stay together.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable

from heron_bench.data.corpus import Corpus, Rows
from heron_bench.errors import InputError

EXAMPLES_PER_CLASS = 100
_CARVED_SHARE = 0.15
_MOST_CARVED_TEST_PER_CLASS = 1000
_MOST_CARVED_VALIDATION_PER_CLASS = 350
_MOST_STOP_ROWS = 1000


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
    for label in sorted(set(test.labels) - set(corpus.unseen_report.labels)):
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
        for label in sorted(set(range(len(corpus.label_names))) - set(rows.labels)):
            raise InputError(
                f'{name} leaves no row labelled "{corpus.label_names[label]}" {purpose}. '
                "Each split needs a few texts of its own for every label: add rows, or check "
                "the label column for a misspelling."
            )
