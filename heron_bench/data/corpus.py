"""A dataset as the benchmark uses it: four sets of rows with one job each."""

from collections.abc import Sequence
from functools import cached_property

from heron_bench.seeds import digest
from heron_bench.storage import Record, Value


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
    """The test split, as it came. Figures are measured on `unseen_report`."""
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
