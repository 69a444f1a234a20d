"""Training only the rows of the embedding table that the data uses."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from heron_bench.models.batches import TokenIds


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
