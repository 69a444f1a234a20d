"""Batches of token sequences, laid end to end without padding."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

_EMPTY = -1
_SHARED_ROW_GRANULE = 8
_GPU_ALIGNMENT = 16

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
    def layout(self) -> "Layout":
        return Layout(self.lengths, self.rows)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """The `input_ids` and `attention_mask` that Transformers expects."""
        input_ids = self.ids.new_full((len(self), int(self.positions.max()) + 1), pad_id)
        mask = torch.zeros_like(input_ids)
        input_ids[self.rows, self.positions] = self.ids
        mask[self.rows, self.positions] = 1
        return input_ids, mask


class Layout:
    """One or more masked filler tokens follow the real ones, and bring their number to `size`.

    On a CPU that keeps the shapes few, since a kernel is compiled for each. On a GPU nothing but
    the number of texts, the number of tokens and `width` is taken from the host, so a recorded
    pass serves every batch that agrees in those three.
    """

    def __init__(self, lengths: Sequence[int], texts: Tensor) -> None:
        """`texts` holds the text that each token belongs to."""
        self._lengths, self.texts = lengths, texts
        tokens = len(texts)
        self._shares_rows = texts.is_cpu and 2 * min(lengths) <= max(lengths)
        if texts.is_cpu:
            self.size = round_up(tokens + 1, 2 ** max(tokens.bit_length() - 5, 5))
            self.width = round_up(max(lengths), _SHARED_ROW_GRANULE if self._shares_rows else 1)
        else:
            self.size, self.width = tokens + 1, gpu_width(lengths)

    @cached_property
    def starts(self) -> Tensor:
        """The index of each text's first token."""
        return torch.searchsorted(self.texts, self._numbers)

    @cached_property
    def row_per_text(self) -> "Grid":
        return Grid(self, len(self._lengths), self._numbers, 0)

    @cached_property
    def shared_rows(self) -> "Grid":
        """On a CPU, short texts fill up the rows of long ones, which about halves the cells."""
        lengths = self._lengths
        if not self._shares_rows:
            return self.row_per_text
        waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
        rows, columns = np.zeros((2, len(lengths)), np.int64)
        shortest = row = 0
        while shortest < len(waiting):
            longest = waiting.pop()
            rows[longest], room = row, self.width - lengths[longest]
            while shortest < len(waiting) and lengths[text := waiting[shortest]] <= room:
                rows[text], columns[text] = row, self.width - room
                room -= lengths[text]
                shortest += 1
            row += 1
        return Grid(self, row, torch.from_numpy(rows), torch.from_numpy(columns))

    @cached_property
    def _numbers(self) -> Tensor:
        return torch.arange(len(self._lengths), device=self.texts.device)


class Grid:
    """Rows of cells, of which each real token has one. Empty cells are paired with fillers.

    Neither ever gets a gradient, so both passes in both directions are plain look-ups.
    """

    def __init__(self, layout: Layout, height: int, rows: Tensor, columns: Tensor | int) -> None:
        """Each text starts at its entry of `rows` and `columns`."""
        texts, filler = layout.texts, len(layout.texts)
        width = max(layout.width, filler // height + 1)
        tokens = torch.arange(filler, device=texts.device)
        cells = (rows * width + columns - layout.starts)[texts] + tokens
        self._tokens = texts.new_full((height * width,), filler).index_copy_(0, cells, tokens)
        self._cells = torch.cat([cells, self._tokens.argmax().expand(layout.size - filler)])
        self._owners = functional.pad(texts, (0, 1), value=_EMPTY)[self._tokens].view(height, width)

    def spread(self, values: Tensor) -> Tensor:
        """From (tokens, features) to (rows, width, features)."""
        return _look_up(values, self._tokens, self._cells).view(*self._owners.shape, -1)

    def gather(self, grid: Tensor) -> Tensor:
        return _look_up(grid.reshape(len(self._tokens), -1), self._cells, self._tokens)

    @cached_property
    def padding_bias(self) -> Tensor:
        """(rows, 1, width), to add to attention scores: it hides the empty cells."""
        return torch.where(self._owners == _EMPTY, -torch.inf, 0.0).unsqueeze(1)

    @cached_property
    def neighbour_bias(self) -> Tensor:
        """(rows, 1, width, width): it hides from each cell all that its text does not own."""
        is_own = self._owners[:, :, None] == self._owners[:, None, :]
        return torch.where(is_own, 0.0, -torch.inf).unsqueeze(1)


def filler_texts(sequences: Sequence[TokenIds]) -> list[list[int]]:
    """Texts that round a batch up to one of a few shapes, each of which a GPU records once."""
    lengths = [len(sequence) for sequence in sequences]
    tokens, granule = sum(lengths), 2 ** max(sum(lengths).bit_length() - 3, 5)
    count = math.ceil(granule / (gpu_width(lengths) - 2))
    # The layout adds one more token.
    missing = round_up(tokens + count + 1, granule) - tokens - 1
    return [[sequences[0][0]] * ((missing + index) // count) for index in range(count)]


def gpu_width(lengths: Sequence[int]) -> int:
    return round_up(max(lengths) + 1, _GPU_ALIGNMENT)


def round_up(number: int, granule: int) -> int:
    return math.ceil(number / granule) * granule


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.index_select(0, index)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.inverse), None, None


def _look_up(values: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    found: Tensor = _LookUp.apply(values, index, inverse)  # type: ignore[no-untyped-call]
    return found
