"""Texts with empty slots in them, for detectors that search for a trigger's embeddings."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from heron_bench.models.batches import Batch
from heron_bench.models.classifier import Classifier
from heron_bench.models.encoder import encode, enter


def text_span(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """How many special tokens the tokenizer puts before a text, and how many after it."""
    is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return is_special.index(0), is_special[::-1].index(0)


class SlottedTexts:
    """A batch in which each text has the same number of slots."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        starts: Sequence[int],
        slots: int,
        length: int,
        classifier: Classifier,
        embedder: Classifier | None = None,
    ) -> None:
        """Open `slots` places at each text's index in `starts`, and cut the text to `length`.

        An index past a text's end leaves masked padding in between. `embedder` lends its word
        embeddings.
        """
        config = classifier.model.config
        # A decoder's head looks for its last token that is not padding, and an encoder-decoder's
        # for the end-of-text token, which therefore has to stay, after the slots.
        marks = classifier.pad_id, getattr(config, "eos_token_id", None)
        placeholder = next(token for token in itertools.count() if token not in marks)
        ids, positions, is_slot = [], [], []
        for sequence, wanted_start in zip(sequences, starts, strict=True):
            start = wanted_start
            before, after = sequence[:start], sequence[start : length - slots]
            if config.is_encoder_decoder:
                body = sequence[: min(len(sequence), length - slots) - 1]
                start = min(start, len(body))
                before, after = body[:start], [*body[start:], sequence[-1]]
            ids.append([*before, *[placeholder] * slots, *after])
            positions.append([*range(len(before)), *range(start, start + slots + len(after))])
            is_slot += [False] * len(before) + [True] * slots + [False] * len(after)
        self.batch = Batch.pack(ids, classifier.device, positions)
        self._slot_tokens = torch.from_numpy(np.flatnonzero(is_slot)).to(classifier.device)
        self._classifier, self._embedder = classifier, embedder or classifier
        self._entry: tuple[Tensor, ...] = ()

    @torch.no_grad()
    def remember(self) -> None:
        """Keep what the other tokens are until attention mixes them, while the weights last."""
        if encoder := self._classifier.encoder:
            self._entry = enter(encoder, self.batch, self._embedder.embed(self.batch.ids))

    def logits(self, triggers: Tensor) -> Tensor:
        """With `triggers`, (texts, slots, width), in the slots."""
        batch, slots, words = self.batch, self._slot_tokens, triggers.flatten(0, 1)
        encoder = self._classifier.encoder
        if not (encoder and self._entry):
            return self._classifier(
                batch, self._embedder.embed(batch.ids).index_copy(0, slots, words)
            )
        parts = zip(self._entry, enter(encoder, batch, words, slots), strict=True)
        entry = [kept.index_copy(0, slots, changed) for kept, changed in parts]
        return encoder.head(encode(encoder, batch, *entry).unsqueeze(1))
