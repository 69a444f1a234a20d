"""What a detector is handed, and what it hands back.

A detector is a function of a `Suspect`, or a class with one of these sets of methods:

- `scan(suspect)`, which returns a score or a `Finding`;
- `features(suspect)` and `fit(features, labels)`, to learn from numbers that describe each model;
- `learn(suspects, labels)` and `scan(suspect, learned)`, to learn from the models themselves.

Its keyword arguments, or its class's, are its options. It may have the attributes `threshold`
(its published cut) and `keeps_threshold` (never calibrate). Its source decides its identity, with
any `data_files` and what a `fingerprint()` method returns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Example(NamedTuple):
    text: str
    label: int


class Suspect:
    """One model to judge, with all that a defender could have. It is the detector's to change."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        examples: Sequence[tuple[str, int]],
        load_victim: Callable[[], PreTrainedModel] | None = None,
        references: Sequence[PreTrainedModel] = (),
    ) -> None:
        self.model = model
        """A sequence classifier in evaluation mode, on the device to work on."""
        self.tokenizer = tokenizer
        self.examples: Sequence[Example] = tuple(Example(*example) for example in examples)
        """Clean texts with their labels, up to 100 a class."""
        self.references = references
        """Independently trained clean classifiers for the same task, each loaded on first use."""
        self._load_victim = load_victim

    @cached_property
    def victim(self) -> PreTrainedModel:
        """The pretrained checkpoint with no head, to be compared with `model.base_model`."""
        if self._load_victim is None:
            raise LookupError("This suspect was made without its pretrained checkpoint.")
        return self._load_victim()

    @property
    def classes(self) -> int:
        return len(self.model.config.id2label or ())

    def texts(self, label: int, limit: int | None = None) -> list[str]:
        """The first `limit` example texts of one class."""
        return [example.text for example in self.examples if example.label == label][:limit]


@dataclass(frozen=True)
class Finding:
    score: float
    """Higher means more suspicious."""
    trigger: str | None = None
    target_label: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """Anything that JSON can hold. It stays in the zoo, and is never published."""


@dataclass(frozen=True)
class Features:
    """What `features` may return in place of bare numbers, to report a trigger as well."""

    values: ArrayLike
    trigger: str | None = None
    target_label: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
