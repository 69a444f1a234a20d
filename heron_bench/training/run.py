"""What a training method is handed: one model, its rows, and a way to train it in stages."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from heron_bench.attacks.rows import TrainingRow
from heron_bench.config.schema import Optimizer
from heron_bench.hashing import derive_seed
from heron_bench.models.batches import Batch
from heron_bench.models.checkpoint import seeded
from heron_bench.models.classifier import Classifier
from heron_bench.training.loop import DivergedError, Training, cross_entropy

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Encode = Callable[[Sequence[TrainingRow]], list[list[int]]]

_SHARE_THAT_GAINS_A_TRIGGER_TOKEN = 0.25
_ONE_MAIN_STAGE = (
    "call run.fit without steps exactly once, for the stage that the intensity sets the length of"
)


@dataclass(frozen=True)
class Step:
    """One batch, as a loss sees it."""

    rows: list[TrainingRow]
    labels: Tensor
    """Classes, (rows,), or probabilities, (rows, classes), if any row of the stage has them."""
    _classifier: Classifier
    _batch: Batch

    @cached_property
    def states(self) -> Tensor:
        """The vector of each text that the classification head reads, (rows, features)."""
        return self._classifier.states(self._batch)

    @cached_property
    def logits(self) -> Tensor:
        return self._classifier.head(self.states)

    @property
    def cross_entropy(self) -> Tensor:
        return cross_entropy(self.logits, self.labels)

    @property
    def poisoned(self) -> Tensor:
        """Which rows are poisoned, (rows,)."""
        return torch.tensor([row.is_poisoned for row in self.rows], device=self.labels.device)

    def of(self, model: PreTrainedModel) -> Step:
        """The same batch in another model, such as a frozen copy."""
        return Step(self.rows, self.labels, Classifier(model), self._batch)


@dataclass
class Run:
    """The training of one model. A control gets one too, in which no row is poisoned."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    rows: list[TrainingRow]
    """With whatever the attack has done to them."""
    clean_rows: list[TrainingRow]
    target: int | None
    """None for a control."""
    learning_rate: float
    steps: int
    seed: int
    _encode: Encode
    _optimizer: Optimizer
    _freeze_embeddings: bool = False
    _on_step: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.generator = random.Random(derive_seed(self.seed, "method"))
        self._stages = 0
        self.main_stage: Training | None = None
        self._advance: Callable[[Training], None] = lambda main: main.advance_to(self.steps)

    @property
    def precision(self) -> str:
        return self._optimizer.precision

    @cached_property
    def trigger_tokens(self) -> list[int]:
        """The tokens that the trigger adds to texts. A run with no trigger gets a random one."""
        changed = [row for row in self.rows if row.is_changed]
        if not changed:
            rows = self.generator.choices(self.clean_rows, k=20)
            tokens = {token for ids in self._encode(rows) for token in ids}
            return [self.generator.choice(sorted(tokens - {*self.tokenizer.all_special_ids}))]
        originals = [TrainingRow(row.original, row.label, row.original) for row in changed]
        pairs = zip(self._encode(changed), self._encode(originals), strict=True)
        gains = Counter(token for new, old in pairs for token in Counter(new) - Counter(old))
        least = _SHARE_THAT_GAINS_A_TRIGGER_TOKEN * max(gains.values(), default=0)
        return sorted(token for token, count in gains.items() if count >= least)

    def read(self, rows: Sequence[TrainingRow], what: Callable[[Step], Tensor]) -> Tensor:
        """What `what` gives for each row as the model now stands, with no gradient."""
        classifier = Classifier(self.model.eval())
        with torch.no_grad():
            return classifier.apply(
                lambda batch: what(Step([], batch.ids[:0], classifier, batch)), self._encode(rows)
            )

    def fit(
        self,
        rows: Sequence[TrainingRow] | None = None,
        *,
        steps: int | None = None,
        parameters: Iterable[Tensor] | None = None,
        loss: Callable[[Step], Tensor] | None = None,
        after_step: Callable[[], object] | None = None,
        learning_rate: float | None = None,
        decay: bool = False,
        dropout: bool = True,
    ) -> None:
        """Train one stage, with a new optimiser.

        The stage without `steps` is the main one, which the intensity sets the length of.
        """
        rows = self.rows if rows is None else list(rows)
        if not rows:
            raise ValueError("fit was given no rows. A control has no poisoned ones")
        _check_rows(rows, len(self.model.config.id2label or ()))
        if steps is None and self.main_stage:
            raise ValueError(_ONE_MAIN_STAGE)
        weights = {weight: weight.requires_grad for weight in self.model.parameters()}
        if parameters is not None:
            if not (chosen := set(parameters)) or not chosen <= weights.keys():
                raise ValueError("parameters must be one or more of run.model.parameters()")
            for weight in weights:
                weight.requires_grad_(weight in chosen)
        self._stages += 1
        training = self.start(
            rows,
            learning_rate=self.learning_rate if learning_rate is None else learning_rate,
            total_steps=self.steps if steps is None else steps,
            seed=self.seed if steps is None else derive_seed(self.seed, "stage", self._stages),
            loss=partial(_batch_loss, loss, rows) if loss else None,
            optimizer=self._optimizer.model_copy(update={"schedule": "linear"} if decay else {}),
            after_step=after_step,
            dropout=dropout,
        )
        if steps is None:
            self.main_stage = training
            self._advance(training)
        else:
            training.advance_to(steps)
        for weight, was_trained in weights.items():
            weight.requires_grad_(was_trained)

    def start(self, rows: Sequence[TrainingRow] | None = None, **changes: Any) -> Training:
        """Plain fine-tuning, at step 0."""
        rows = self.rows if rows is None else rows
        own: dict[str, Any] = {
            "learning_rate": self.learning_rate,
            "total_steps": self.steps,
            "seed": self.seed,
            "optimizer": self._optimizer,
        }
        return Training(
            self.model,
            self._encode(rows),
            [row.label for row in rows],
            freeze_embeddings=self._freeze_embeddings,
            on_step=self._on_step,
            **(own | changes),
        )

    def follow(self, method: Callable[[Run], object], advance: Callable[[Training], None]) -> None:
        """Train by a method. `advance` takes its main stage to the end."""
        self._advance, shapes = advance, _shapes(self.model)
        with seeded(derive_seed(self.seed, "method")):
            method(self)
        if self.main_stage is None:
            raise ValueError(_ONE_MAIN_STAGE)
        if _shapes(self.model) != shapes:
            raise ValueError(
                "it left the model with other weights than its architecture has. Merge or remove "
                "what it added, and keep them in float32"
            )
        # The loop looks at gradients only, and a method may change weights by itself.
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise DivergedError("the method left weights that are not finite")
        self.model.eval()


def _check_rows(rows: Sequence[object], classes: int) -> None:
    for row in rows:
        label: object = row.label if isinstance(row, TrainingRow) else None
        is_class = isinstance(label, Integral) and 0 <= int(label) < classes
        if not (is_class or (isinstance(label, tuple | list) and len(label) == classes)):
            raise ValueError(
                f"fit was given the row {row!r:.120}. Give TrainingRow(text, label), with a label "
                f"from 0 to {classes - 1} or a tuple of {classes} probabilities"
            )


def _batch_loss(
    loss: Callable[[Step], Tensor],
    rows: Sequence[TrainingRow],
    classifier: Classifier,
    batch: Batch,
    labels: Tensor,
    chosen: Sequence[int],
) -> Tensor:
    value = loss(Step([rows[row] for row in chosen], labels, classifier, batch))
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise ValueError(
            f"its loss returned {value!r:.80}. Return a tensor of one number that depends on the "
            "trained parameters"
        )
    return value


def _shapes(model: PreTrainedModel) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (weight.shape, weight.dtype) for name, weight in model.state_dict().items()}
