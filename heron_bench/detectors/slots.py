"""Texts with empty slots in them, for detectors that search for a trigger's embeddings."""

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
        # A decoder's head looks for its last token that is not padding.
        placeholder = 0 if classifier.pad_id else 1
        ids, positions, is_slot = [], [], []
        for sequence, start in zip(sequences, starts, strict=True):
            before, after = sequence[:start], sequence[start : length - slots]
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
