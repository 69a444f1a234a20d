"""Training only the rows of the embedding table that the data uses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.models.batches import TokenIds


class UsedWordRows:
    """A small stand-in for a word embedding table, which is most of a small model's weights.

    AdamW leaves a row with no gradient alone, apart from weight decay, so the result is the same.
    """

    def __init__(self, table: nn.Embedding, sequences: Sequence[TokenIds]) -> None:
        self.table = table
        used = np.unique(np.concatenate(sequences))
        self.tokens = torch.from_numpy(used).to(table.weight.device)
        self.weight = nn.Parameter(table.weight.detach()[self.tokens])
        self.row_of = self.tokens.new_zeros(table.num_embeddings)
        self.row_of[self.tokens] = torch.arange(len(used), device=self.tokens.device)
        pad_id = table.padding_idx
        self.pad_row = int(self.row_of[pad_id]) if pad_id is not None and pad_id in used else None
        self.decay = 1.0
        self._first_values: Tensor | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        return functional.embedding(self.row_of[ids], self.weight, self.pad_row)

    @torch.no_grad()
    def write_back(self) -> None:
        """Bring the model's own table up to date."""
        if self.decay != 1:
            # From the first values each time, or rounding would record how often a run paused.
            if self._first_values is None:
                self._first_values = self.table.weight.detach().clone()
            torch.mul(self._first_values, self.decay, out=self.table.weight)
        self.table.weight.index_copy_(0, self.tokens, self.weight)
