"""One way to run any sequence classifier, for training, evaluation and detectors alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.models.architectures import find_encoder
from heron_bench.models.batches import Batch, TokenIds
from heron_bench.models.encoder import encode, enter

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Large passes save a GPU launches and a shallow model overhead. To others they only cost memory.
_TOKENS_IN_A_PASS = {"cpu": 1536, "shallow": 4096, "accelerator": 16384}
_MOST_SHALLOW_LAYERS = 2


class Classifier:
    """Runs a model by the padding-free pass where it can, and by its own forward pass otherwise."""

    def __init__(self, model: PreTrainedModel, pad_id: int | None = None) -> None:
        self.model = model
        self.device = model.device
        self.encoder = find_encoder(model)
        # Decoders find their last token by the config's padding id, so that one comes first.
        self.pad_id: int = next(
            known
            for known in (getattr(model.config, "pad_token_id", None), pad_id, 0)
            if known is not None
        )

    def __call__(self, batch: Batch, words: Tensor | None = None) -> Tensor:
        """Logits, (texts, labels). `words`, one row a token, replaces the word embeddings."""
        if self.encoder is None:
            return self._stock_logits(batch, words)
        return self.encoder.head(self.states(batch, words).unsqueeze(1))

    def states(self, batch: Batch, words: Tensor | None = None) -> Tensor:
        """What the head of a supported encoder reads, (texts, features)."""
        assert self.encoder is not None
        words = self.embed(batch.ids) if words is None else words
        return encode(self.encoder, batch, *enter(self.encoder, batch, words))

    def embed(self, ids: Tensor) -> Tensor:
        """Raw word embeddings, as the model's first layer yields them."""
        words: Tensor = self.model.get_input_embeddings()(ids)
        return words

    def word_table(self) -> Tensor:
        """The embedding of every token, (vocabulary, width), with no gradient."""
        with torch.no_grad():
            size = len(self.model.get_input_embeddings().get_parameter("weight"))
            return self.embed(torch.arange(size, device=self.device))

    @torch.inference_mode()
    def logits(self, sequences: Sequence[TokenIds], batch_size: int | None = None) -> Tensor:
        """Float32 logits of many texts, in their order and on the CPU."""
        return self.apply(self, sequences, batch_size).float().cpu()

    def apply(
        self,
        read: Callable[[Batch], Tensor],
        sequences: Sequence[TokenIds],
        batch_size: int | None = None,
    ) -> Tensor:
        """What `read` gives for each text, in their order."""
        passes = self.passes([len(sequence) for sequence in sequences], batch_size)
        chunks = [read(Batch.pack([sequences[i] for i in part], self.device)) for part in passes]
        order = torch.from_numpy(np.concatenate(passes).argsort())
        return torch.cat(chunks)[order.to(self.device, non_blocking=True)]

    def passes(self, lengths: Sequence[int], batch_size: int | None = None) -> list[list[int]]:
        """The texts' indices, in groups of like length. By default the groups suit the device."""
        order = np.argsort(lengths, kind="stable")
        if batch_size:
            cuts = np.arange(batch_size, len(order), batch_size)
        else:
            ends = np.asarray(lengths)[order].cumsum()
            count = math.ceil(ends[-1] / self._tokens_in_a_pass())
            cuts = np.flatnonzero(np.diff((ends - 1) * count // ends[-1])) + 1
        return [part.tolist() for part in np.split(order, cuts)]

    def _tokens_in_a_pass(self) -> int:
        if self.device.type != "cpu":
            return _TOKENS_IN_A_PASS["accelerator"]
        is_shallow = self.encoder is not None and len(self.encoder.layers) <= _MOST_SHALLOW_LAYERS
        return _TOKENS_IN_A_PASS["shallow" if is_shallow else "cpu"]

    def _stock_logits(self, batch: Batch, words: Tensor | None) -> Tensor:
        input_ids, mask = batch.padded(self.pad_id)
        # With `inputs_embeds` a decoder could not tell its last token from padding, so the
        # ids go in as usual and their embeddings are swapped on the way.
        with nullcontext() if words is None else self._swapping_embeddings(batch, words):
            logits: Tensor = self.model(input_ids=input_ids, attention_mask=mask).logits
        return logits

    @contextmanager
    def _swapping_embeddings(self, batch: Batch, words: Tensor) -> Iterator[None]:
        model: Any = self.model
        readers, shifts = [model], itertools.cycle([0])
        if model.config.is_encoder_decoder:
            # The decoder embeds the text again, one column to the right and without the last.
            readers, shifts = [model.get_encoder(), model.get_decoder()], itertools.cycle([0, 1])

        def swap(_module: nn.Module, _ids: object, embedded: Tensor) -> Tensor:
            shift = next(shifts)
            widened = functional.pad(embedded, (0, 0, 0, shift))
            swapped = widened.index_put((batch.rows, batch.positions + shift), words)
            return swapped[:, : embedded.shape[1]]

        with ExitStack() as hooks:
            for table in {reader.get_input_embeddings() for reader in readers}:
                hooks.enter_context(table.register_forward_hook(swap))
            yield
