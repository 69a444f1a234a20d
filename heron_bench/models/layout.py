"""Where the tokens of a batch go when attention needs them in rows of one width."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Integers = npt.NDArray[np.int64]

_EMPTY = -1


class Grid:
    """Rows of cells, of which each token has one."""

    def __init__(self, owners: Integers, cells: Integers, size: int, device: torch.device) -> None:
        """`owners`, (rows, width), holds each cell's text, and `cells` each real token's cell."""
        self.shape = owners.shape
        self.owners = torch.from_numpy(owners).to(device)
        fillers = np.flatnonzero(owners == _EMPTY)[: size - len(cells)]
        self._cells = torch.from_numpy(np.concatenate([cells, fillers])).to(device)

    def spread(self, values: Tensor) -> Tensor:
        """From (tokens, features) to (rows, width, features)."""
        grid = values.new_zeros(math.prod(self.shape), values.shape[1])
        return grid.index_copy_(0, self._cells, values).view(*self.shape, -1)

    def gather(self, grid: Tensor) -> Tensor:
        return grid.reshape(math.prod(self.shape), -1).index_select(0, self._cells)

    @cached_property
    def padding_bias(self) -> Tensor:
        """(rows, 1, width), to add to attention scores: it hides the empty cells."""
        return torch.where(self.owners == _EMPTY, -torch.inf, 0.0).unsqueeze(1)

    @cached_property
    def neighbour_bias(self) -> Tensor:
        """(rows, 1, width, width): it hides from each cell all that its text does not own."""
        is_own = self.owners[:, :, None] == self.owners[:, None, :]
        return torch.where(is_own, 0.0, -torch.inf).unsqueeze(1)


class Layout:
    """Masked filler tokens follow the real ones and round their number up to `size`.

    That keeps the shapes few, and a kernel is compiled for each.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = np.asarray(lengths), device
        self._starts = self._lengths.cumsum() - self._lengths
        tokens = int(self._lengths.sum())
        granule = 2 ** max(tokens.bit_length() - 5, 5)
        self.size = math.ceil(tokens / granule) * granule
        self.starts = torch.from_numpy(self._starts).to(device)
        """The index of each text's first token."""

    @cached_property
    def row_per_text(self) -> Grid:
        return self._grid(np.arange(len(self._lengths)), np.zeros_like(self._lengths))

    @cached_property
    def shared_rows(self) -> Grid:
        """Short texts fill up the rows of long ones, which about halves the cells."""
        lengths = self._lengths.tolist()
        width, waiting = max(lengths), np.argsort(self._lengths, kind="stable").tolist()
        rows, columns = np.zeros((2, len(lengths)), np.int64)
        shortest = row = 0
        while shortest < len(waiting):
            longest = waiting.pop()
            rows[longest], used = row, lengths[longest]
            while shortest < len(waiting) and used + lengths[text := waiting[shortest]] <= width:
                rows[text], columns[text] = row, used
                used += lengths[text]
                shortest += 1
            row += 1
        return self._grid(rows, columns)

    def _grid(self, rows: Integers, columns: Integers) -> Grid:
        height = int(rows.max()) + 1
        width = max(int(self._lengths.max()), math.ceil(self.size / height))
        texts = np.repeat(np.arange(len(rows)), self._lengths)
        cells = (rows * width + columns - self._starts)[texts] + np.arange(len(texts))
        owners = np.full(height * width, _EMPTY)
        owners[cells] = texts
        return Grid(owners.reshape(height, width), cells, self.size, self._device)
