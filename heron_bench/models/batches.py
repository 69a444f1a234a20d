"""Batches of token sequences, laid end to end without padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from heron_bench.models.layout import Layout

TokenIds = Sequence[int] | npt.NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Several texts, with one entry per real token in each of the three tensors."""

    ids: Tensor
    rows: Tensor
    """The text that each token belongs to, ascending."""
    positions: Tensor
    """Each token's column in the padded form. A gap stands for masked padding."""
    lengths: tuple[int, ...]

    @classmethod
    def pack(
        cls,
        sequences: Sequence[TokenIds],
        device: torch.device | str = "cpu",
        positions: Sequence[TokenIds] | None = None,
    ) -> Self:
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        rows = np.repeat(np.arange(len(sequences)), lengths)
        if positions is None:
            columns = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        else:
            columns = np.concatenate(positions)
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, len(rows))
        packed = torch.from_numpy(np.stack([ids, rows, columns])).to(device, non_blocking=True)
        return cls(packed[0], packed[1], packed[2], tuple(lengths.tolist()))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.lengths, self.rows)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """The `input_ids` and `attention_mask` that Transformers expects."""
        input_ids = self.ids.new_full((len(self), int(self.positions.max()) + 1), pad_id)
        mask = torch.zeros_like(input_ids)
        input_ids[self.rows, self.positions] = self.ids
        mask[self.rows, self.positions] = 1
        return input_ids, mask
