"""Batches of token sequences, laid end to end without padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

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
        packed = np.stack([np.concatenate(sequences), rows, columns]).astype(np.int64, copy=False)
        ids, row_tensor, position_tensor = torch.from_numpy(packed).to(device)
        return cls(ids, row_tensor, position_tensor, tuple(lengths.tolist()))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def grid(self) -> "Grid":
        return Grid(self.lengths, self.ids.device)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """The `input_ids` and `attention_mask` that Transformers expects."""
        input_ids = self.ids.new_full((len(self), int(self.positions.max()) + 1), pad_id)
        mask = torch.zeros_like(input_ids)
        input_ids[self.rows, self.positions] = self.ids
        mask[self.rows, self.positions] = 1
        return input_ids, mask


class Grid:
    """The texts side by side, which is how attention needs them.

    A few masked filler tokens follow the real ones and round their number up to `size`, because
    kernels are compiled for each shape.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts = np.asarray(lengths)
        tokens = int(counts.sum())
        granule = 2 ** max(tokens.bit_length() - 5, 5)
        self.size = math.ceil(tokens / granule) * granule
        self.shape = (len(counts), max(*lengths, math.ceil(self.size / len(counts))))
        is_real = np.arange(self.shape[1]) < counts[:, None]
        cells = np.concatenate([np.flatnonzero(is_real), np.flatnonzero(~is_real)])[: self.size]
        self.cells = torch.from_numpy(cells).to(device)
        self.starts = torch.from_numpy(counts.cumsum() - counts).to(device)
        """The index of each text's first token."""
        bias = np.where(is_real, np.float32(0), np.float32(-np.inf))
        self.attention_bias = torch.from_numpy(bias[:, None]).to(device)

    def spread(self, values: Tensor) -> Tensor:
        """From (size, features) to (texts, width, features)."""
        grid = values.new_zeros(math.prod(self.shape), values.shape[1])
        return grid.index_copy_(0, self.cells, values).view(*self.shape, -1)

    def gather(self, grid: Tensor) -> Tensor:
        return grid.reshape(math.prod(self.shape), -1).index_select(0, self.cells)
