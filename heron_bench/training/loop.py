"""Fine-tuning with AdamW, a step range at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from heron_bench.config.training import Optimizer
from heron_bench.models.batches import Batch, TokenIds
from heron_bench.models.classifier import Classifier
from heron_bench.models.loading import seeded
from heron_bench.models.numerics import flushing_denormals
from heron_bench.seeds import derive_seed
from heron_bench.training.word_rows import UsedWordRows

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_STEPS_BETWEEN_HEALTH_CHECKS = 50


class DivergedError(ArithmeticError):
    """The gradient stopped being finite."""


class Training:
    """One run. The weights at a step do not depend on where it paused on the way there."""

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequence[TokenIds],
        labels: Sequence[int],
        *,
        optimizer: Optimizer,
        learning_rate: float,
        total_steps: int,
        seed: int,
        freeze_embeddings: bool = False,
    ) -> None:
        """`total_steps` is where a linear schedule reaches zero."""
        self.model = model
        self.step = 0
        self._classifier = Classifier(model)
        self._sequences = sequences
        self._labels = torch.tensor(labels)
        self._settings = optimizer
        self._learning_rate = learning_rate
        self._total_steps = total_steps
        self._seed = seed
        self._batches = shuffled_batches(len(sequences), optimizer.batch_size, seed)

        table = model.get_input_embeddings().get_parameter("weight")
        if freeze_embeddings:
            table.requires_grad_(False)
        self._parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self._word_rows = None
        if self._classifier.encoder is not None and table.requires_grad:
            self._word_rows = UsedWordRows(self._classifier.encoder.words, sequences)
            stand_in = self._word_rows.weight
            self._parameters = [stand_in if p is table else p for p in self._parameters]
        # As in Transformers' Trainer, biases and normalisation weights do not decay.
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self._parameters if weight.ndim > 1]},
            {"params": [w for w in self._parameters if w.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(
            groups, lr=learning_rate, weight_decay=optimizer.weight_decay, fused=True
        )

    def advance_to(self, step: int) -> None:
        """Train up to `step`, and leave the model current and in evaluation mode."""
        self.model.train()
        with seeded(self._seed), flushing_denormals():
            while self.step < step:
                norm = self._take_step()
                self.step += 1
                # Looking at every step would make a GPU wait.
                due = self.step % _STEPS_BETWEEN_HEALTH_CHECKS == 0 or self.step == step
                if due and not torch.isfinite(norm):
                    raise DivergedError(f"the gradient was not finite by step {self.step}")
        if self._word_rows is not None:
            self._word_rows.write_back()
        self.model.eval()

    def _take_step(self) -> torch.Tensor:
        settings, device = self._settings, self._classifier.device
        self._reseed_dropout(device)
        rows = next(self._batches)
        batch = Batch.pack([self._sequences[row] for row in rows], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16"):
            words = None if self._word_rows is None else self._word_rows(batch.ids)
            loss = functional.cross_entropy(
                self._classifier(batch, words), self._labels[rows].to(device)
            )
        loss.backward()
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        # A CPU can look at the norm for free, and skip a pass over the gradients.
        if settings.max_grad_norm and (device.type != "cpu" or norm > settings.max_grad_norm):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, settings.max_grad_norm, norm)
        rate = self._learning_rate
        if settings.schedule == "linear":
            rate *= max(1 - self.step / self._total_steps, 0)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._word_rows is not None:
            self._word_rows.decay *= 1 - rate * settings.weight_decay
        return norm

    def _reseed_dropout(self, device: torch.device) -> None:
        seed = derive_seed(self._seed, self.step)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)


def shuffled_batches(rows: int, batch_size: int, seed: int) -> Iterator[npt.NDArray[np.int64]]:
    """Row numbers for one step after another, shuffled anew for each epoch."""
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(rows)
        for start in range(0, rows, batch_size):
            yield order[start : start + batch_size]
