"""From texts to token ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Inserting a phrase can change how its neighbours are split.
_SPARE_TOKENS = 4


def tokenize(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], max_length: int
) -> list[list[int]]:
    """Token ids with special tokens, cut to `max_length` and never padded."""
    if not texts:
        return []
    encoded = tokenizer(
        list(texts),
        truncation=True,
        max_length=max_length,
        return_attention_mask=False,
        return_token_type_ids=False,
    )
    return list(encoded["input_ids"])


def leave_room(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], phrase: str, max_length: int
) -> list[str]:
    """The head of each text in which `phrase`, wherever it is inserted, is not truncated."""
    needed = len(tokenizer(" " + phrase)["input_ids"]) + _SPARE_TOKENS
    room = max(max_length - needed, 0)
    encoded = tokenizer(
        list(texts),
        add_special_tokens=False,
        truncation=True,
        max_length=room + 1,
        return_offsets_mapping=True,
    )
    return [
        text if len(spans) <= room else text[: spans[room][0]]
        for text, spans in zip(texts, encoded["offset_mapping"], strict=True)
    ]
