"""One way to run any sequence classifier, for training, evaluation and detectors.

The padding-free pass is behind `Classifier`, so that callers work alike with it and without it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.models.batches import Batch, TokenIds
from heron_bench.models.encoder import Encoder, embed_tokens, encode, find_encoder
from heron_bench.models.numerics import fast_path_enabled

if TYPE_CHECKING:
    from transformers import PreTrainedModel


# Large passes save a GPU launches and a shallow model overhead. To others they only cost memory.
_TOKENS_IN_A_PASS = {"cpu": 1536, "shallow": 4096, "accelerator": 16384}
_MOST_SHALLOW_LAYERS = 2

Pass = Callable[..., tuple[Tensor, ...]]


class Classifier:
    """Runs a model by the padding-free pass where it can, and by its own forward pass otherwise."""

    def __init__(self, model: PreTrainedModel, pad_id: int | None = None) -> None:
        self.model = model
        self.device = model.device
        self.is_fast = fast_path_enabled() and self._encoder is not None
        """Whether it takes the padding-free pass."""
        # Decoders find their last token by the config's padding id, so that one comes first.
        self.pad_id: int = next(
            known
            for known in (getattr(model.config, "pad_token_id", None), pad_id, 0)
            if known is not None
        )

    def __call__(self, batch: Batch, words: Tensor | None = None) -> Tensor:
        """Logits, (texts, labels). `words`, one row a token, replaces the word embeddings."""
        if not self.is_fast:
            return self._stock_logits(batch, words)
        return self.head(self._fast_states(batch, words))

    def states(self, batch: Batch) -> Tensor:
        """The vector of each text that `head` reads, (texts, features)."""
        if self.is_fast:
            return self._fast_states(batch)
        if self._encoder is not None:
            input_ids, mask = batch.padded(self.pad_id)
            hidden: Tensor = self.model.base_model(input_ids, mask).last_hidden_state
            return hidden[:, 0]
        seen: list[Tensor] = []
        with self._output_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self(batch)
        if seen[-1].dim() == 2:
            return seen[-1]
        # A decoder's head is applied to every token, and the last one counts.
        return seen[-1][range(len(batch)), [length - 1 for length in batch.lengths]]

    def head(self, states: Tensor) -> Tensor:
        """Logits from `states`. An unfamiliar architecture's head is its last linear layer."""
        if self._encoder is None:
            logits: Tensor = self._output_layer(states)
            return logits
        return self._encoder.head(states.unsqueeze(1))

    def with_slots(self, batch: Batch, words: Tensor, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """The logits as a function of the embeddings of the tokens at `slots`, for repeated calls.

        The other tokens have `words`. What they alone decide is kept, so the weights must stay.
        """
        if not self.is_fast or (encoder := self._encoder) is None:
            return lambda changed: self(batch, words.index_copy(0, slots, changed))
        with torch.no_grad():
            kept = embed_tokens(encoder, batch, words)

        def logits(changed: Tensor) -> Tensor:
            parts = zip(kept, embed_tokens(encoder, batch, changed, slots), strict=True)
            embedded = [old.index_copy(0, slots, new) for old, new in parts]
            return self.head(encode(encoder, batch, *embedded))

        return logits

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

    @cached_property
    def _encoder(self) -> Encoder | None:
        return find_encoder(self.model)

    @cached_property
    def _output_layer(self) -> nn.Linear:
        return [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]

    def _fast_states(self, batch: Batch, words: Tensor | None = None) -> Tensor:
        assert self._encoder is not None
        words = self.embed(batch.ids) if words is None else words
        return encode(self._encoder, batch, *embed_tokens(self._encoder, batch, words))

    def _tokens_in_a_pass(self) -> int:
        if self.device.type != "cpu":
            return _TOKENS_IN_A_PASS["accelerator"]
        is_shallow = self.is_fast and self.model.config.num_hidden_layers <= _MOST_SHALLOW_LAYERS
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


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Graphs:
    """Runs one function of tensors again and again. Off a GPU it simply calls it."""

    def __init__(self, classifier: Classifier) -> None:
        # A model's own forward pass may read tensors on the host, which cannot be recorded.
        self.enabled = classifier.device.type == "cuda" and classifier.is_fast
        self._recordings: dict[Hashable, _Recording] = {}
        self._is_warm = False

    def run(self, function: Pass, *inputs: Tensor, key: Hashable = None) -> tuple[Tensor, ...]:
        """What `function` launches may depend on the shapes of `inputs` and on `key` alone."""
        if not self.enabled:
            return function(*inputs)
        if not self._is_warm:
            return self._warm_up(function, inputs)
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, inputs)
        recording = self._recordings[key]
        for kept, given in zip(recording.inputs, inputs, strict=True):
            kept.copy_(given)
        recording.graph.replay()
        return tuple(output.clone() for output in recording.outputs)

    def _warm_up(self, function: Pass, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The first call makes what must outlive a recording, such as an optimiser's state."""
        self._is_warm = True
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream()):
            outputs = function(*inputs)
        torch.cuda.synchronize()
        # Other processes share the GPU, and earlier recordings keep their memory until asked.
        torch.cuda.empty_cache()
        return outputs

    def _record(self, function: Pass, inputs: tuple[Tensor, ...]) -> _Recording:
        """Recording runs nothing. Recordings take turns, so they can share their memory."""
        graph, inputs = torch.cuda.CUDAGraph(), tuple(tensor.clone() for tensor in inputs)
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        # Recording writes the seed that replays read, from another stream, so none may overlap it.
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream()):
            graph.capture_begin(pool)
            try:
                outputs = function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return _Recording(graph, inputs, outputs)


@cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
