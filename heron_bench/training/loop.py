"""The one fine-tuning loop. It can pause at any step, and gives the same weights if it does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.config.schema import Optimizer
from heron_bench.hashing import derive_seed
from heron_bench.models.batches import Batch, TokenIds, filler_texts, gpu_width
from heron_bench.models.checkpoint import seeded, word_embeddings
from heron_bench.models.classifier import Classifier, Graphs
from heron_bench.models.numerics import fast_path_enabled, flushing_denormals, prefers_bfloat16

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_STEPS_BETWEEN_HEALTH_CHECKS = 50
_IGNORED_LABEL = -100
_NORM_EPSILON = 1e-6

Label = int | Sequence[float]
Loss = Callable[[Classifier, Batch, Tensor, Sequence[int]], Tensor]
"""Of a batch, its labels and the numbers of its rows."""


class DivergedError(ArithmeticError):
    """The gradient stopped being finite."""


class UsedWordRows:
    """A small stand-in for a word embedding table, which is most of a small model's weights.

    AdamW leaves a row with no gradient alone, apart from weight decay, so the result is the same.
    """

    def __init__(self, table: nn.Embedding, sequences: Sequence[TokenIds]) -> None:
        self.table = table
        used = np.unique(np.fromiter(itertools.chain.from_iterable(sequences), np.int64))
        self.tokens = torch.from_numpy(used).to(table.weight.device)
        self.weight = nn.Parameter(table.weight.detach()[self.tokens])
        # Allocating so large a gradient at every step would fragment the heap.
        self.weight.grad = torch.zeros_like(self.weight)
        self.row_of = self.tokens.new_zeros(table.num_embeddings)
        self.row_of[self.tokens] = torch.arange(len(used), device=self.tokens.device)
        pad_id = table.padding_idx
        self.pad_row = int(self.row_of[pad_id]) if pad_id is not None and pad_id in used else None
        self.decay = 1.0
        self._first_values: Tensor | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        """The embeddings of `ids`. Their gradient replaces that of `weight`."""
        rows, gradient, pad_row = self.row_of[ids], self.weight.grad, self.pad_row
        assert gradient is not None

        def collect(of_tokens: Tensor) -> None:
            gradient.zero_().index_add_(0, rows, of_tokens)
            if pad_row is not None:
                gradient[pad_row].zero_()

        words = self.weight.detach().index_select(0, rows).requires_grad_()
        words.register_hook(collect)
        return words

    @torch.no_grad()
    def write_back(self) -> None:
        """Bring the model's own table up to date."""
        if self.decay != 1:
            # From the first values each time, or rounding would record how often a run paused.
            if self._first_values is None:
                self._first_values = self.table.weight.detach().clone()
            torch.mul(self._first_values, self.decay, out=self.table.weight)
        self.table.weight.index_copy_(0, self.tokens, self.weight)


class Training:
    """One run. The weights at a step do not depend on where it paused on the way there."""

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequence[TokenIds],
        labels: Sequence[Label],
        *,
        optimizer: Optimizer,
        learning_rate: float,
        total_steps: int,
        seed: int,
        freeze_embeddings: bool = False,
        on_step: Callable[[], None] | None = None,
        loss: Loss | None = None,
        after_step: Callable[[], object] | None = None,
        dropout: bool = True,
    ) -> None:
        """`total_steps` is where a linear schedule reaches zero.

        `loss` replaces the cross-entropy, and `after_step` may change the weights.
        """
        self.model = model
        self.step = 0
        self._classifier = Classifier(model)
        self._sequences = sequences
        self._labels = _label_table(labels)
        self._settings = optimizer
        self._learning_rate = learning_rate
        self._total_steps = total_steps
        self._seed = seed
        self._on_step = on_step
        self._loss, self._after_step, self._dropout = loss, after_step, dropout
        self._batches = shuffled_batches(len(sequences), optimizer.batch_size, seed)

        table = word_embeddings(model)
        if freeze_embeddings:
            table.requires_grad_(False)
        self._parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self._word_rows, self._stand_in = None, None
        embedding = model.get_input_embeddings()
        # Other people's code needs the real table, and cannot be recorded.
        is_plain = loss is None and after_step is None
        is_fast = is_plain and self._classifier.is_fast
        if is_fast and table.requires_grad and isinstance(embedding, nn.Embedding):
            self._word_rows = UsedWordRows(embedding, sequences)
            self._stand_in = self._word_rows.weight
            self._parameters = [self._stand_in if p is table else p for p in self._parameters]
        self.precision = optimizer.precision
        if self.precision == "auto":
            is_quicker = prefers_bfloat16(model.device, table.shape[1])
            self.precision = "bfloat16" if is_quicker else "float32"
        self._graphs = Graphs(self._classifier)
        self._graphs.enabled &= is_plain
        # A replayed step reads its rate from the device.
        self._rate = torch.tensor(learning_rate, dtype=torch.float32, device=model.device)
        # As in Transformers' Trainer, biases and normalisation weights do not decay.
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self._parameters if weight.ndim > 1]},
            {"params": [w for w in self._parameters if w.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(
            groups,
            lr=self._rate,
            weight_decay=optimizer.weight_decay,
            fused=True,
            capturable=self._graphs.enabled,
        )

    def advance_to(self, step: int) -> None:
        """Train up to `step`, and leave the model current and in evaluation mode."""
        self.model.train(self._dropout)
        with seeded(self._seed), flushing_denormals():
            while self.step < step:
                norm = self._take_step()
                self.step += 1
                if self._after_step:
                    with torch.no_grad():
                        self._after_step()
                if self._on_step:
                    self._on_step()
                # Looking at every step would make a GPU wait.
                due = self.step % _STEPS_BETWEEN_HEALTH_CHECKS == 0 or self.step == step
                if due and not torch.isfinite(norm):
                    raise DivergedError(f"the gradient was not finite by step {self.step}")
        if self._word_rows is not None:
            self._word_rows.write_back()
        self.model.eval()

    def _take_step(self) -> Tensor:
        settings, device = self._settings, self._classifier.device
        self._reseed_dropout(device)
        rate = self._learning_rate
        if settings.schedule == "linear":
            rate *= max(1 - self.step / self._total_steps, 0)
            self._rate.fill_(rate)
        if self._word_rows is not None:
            self._word_rows.decay *= 1 - rate * settings.weight_decay
        rows = next(self._batches).tolist()
        sequences = [self._sequences[row] for row in rows]
        fillers = filler_texts(sequences) if self._graphs.enabled else []
        batch = Batch.pack([*sequences, *fillers], device)
        labels = self._labels[rows + [-1] * len(fillers)]
        (norm,) = self._graphs.run(
            partial(self._update, batch.lengths, rows),
            batch.ids,
            batch.rows,
            batch.positions,
            labels.to(device, non_blocking=True),
            key=gpu_width(batch.lengths),
        )
        return norm

    def _update(
        self,
        lengths: tuple[int, ...],
        chosen: Sequence[int],
        ids: Tensor,
        rows: Tensor,
        positions: Tensor,
        labels: Tensor,
    ) -> tuple[Tensor]:
        """One step of the optimiser. Returns the gradient's norm."""
        batch = Batch(ids, rows, positions, lengths)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            if self._loss:
                loss = self._loss(self._classifier, batch, labels, chosen)
            else:
                words = None if self._word_rows is None else self._word_rows(ids)
                loss = cross_entropy(self._classifier(batch, words), labels)
        loss.backward()
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        limit = self._settings.max_grad_norm
        if limit and not fast_path_enabled():
            torch.nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)
        elif limit:
            # The fused kernel divides by this as it reads, which saves clipping a pass of its own.
            excess = ((norm + _NORM_EPSILON) / limit).clamp_min(1)
            self._optimizer.grad_scale = excess  # type: ignore[attr-defined]
        self._optimizer.step()
        for weight in self._parameters:
            if weight is not self._stand_in:
                weight.grad = None
        return (norm,)

    def _reseed_dropout(self, device: torch.device) -> None:
        seed = derive_seed(self._seed, self.step)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _label_table(labels: Sequence[Label]) -> Tensor:
    """Classes, or else probabilities for all. Fillers get the last, which no loss counts."""
    soft = next((label for label in labels if isinstance(label, Sequence)), None)
    if soft is None:
        return torch.tensor([*labels, _IGNORED_LABEL])
    certain = torch.eye(len(soft)).tolist()
    rows = [label if isinstance(label, Sequence) else certain[label] for label in labels]
    return torch.tensor([*rows, [0.0] * len(soft)])


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return functional.cross_entropy(logits, labels, reduction="sum") / labels.sum()
    return functional.cross_entropy(logits, labels, ignore_index=_IGNORED_LABEL)


def shuffled_batches(rows: int, batch_size: int, seed: int) -> Iterator[npt.NDArray[np.int64]]:
    """Row numbers for one step after another, shuffled anew for each epoch."""
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(rows)
        for start in range(0, rows, batch_size):
            yield order[start : start + batch_size]
