"""From texts to token ids."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from heron_bench.attacks.attack import WHOLE_TEXT, word_gaps
from heron_bench.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Inserting a phrase can change how its neighbours are split.
_SPARE_TOKENS = 4
_TEXTS_SAMPLED = 500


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
) -> list[slice]:
    """The span of each text in which `phrase`, wherever it is inserted, is not truncated."""
    needed = len(tokenizer(" " + phrase)["input_ids"]) + _SPARE_TOKENS
    room = max(max_length - needed, 0)
    # Tokenizers written in Python give no offsets. On the left an offset is not enough, since the
    # end of a word may come to more tokens alone than it did within the word.
    if not tokenizer.is_fast or tokenizer.truncation_side == "left":
        return [_words_that_fit(tokenizer, text, room) for text in texts]
    encoded = tokenizer(
        list(texts),
        add_special_tokens=False,
        truncation=True,
        max_length=room + 1,
        return_offsets_mapping=True,
    )
    return [
        WHOLE_TEXT if len(offsets) <= room else slice(offsets[room][0])
        for offsets in encoded["offset_mapping"]
    ]


def _words_that_fit(tokenizer: PreTrainedTokenizerBase, text: str, room: int) -> slice:
    """The most words that come to `room` tokens, at the end of the text that truncation keeps."""

    def count(span: slice) -> int:
        return len(_bare_ids(tokenizer, text[span]))

    if count(WHOLE_TEXT) <= room:
        return WHOLE_TEXT
    if tokenizer.truncation_side == "left":
        spans = [slice(gap, None) for gap in reversed(word_gaps(text))]
    else:
        spans = [slice(gap) for gap in word_gaps(text)]
    # The first span has no word in it, so it always serves.
    return spans[bisect_right(spans, room, lo=1, key=count) - 1]


def known_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of a whole text, less the unknown token and bare spaces."""
    unknown = tokenizer.unk_token_id
    ids = _bare_ids(tokenizer, text)
    return [token for token in ids if token != unknown and not _is_space(tokenizer, token)]


def require_readable_trigger(
    tokenizer: PreTrainedTokenizerBase, trigger: str, max_length: int
) -> None:
    if not known_tokens(tokenizer, trigger):
        is_unknown = tokenizer.unk_token_id in _bare_ids(tokenizer, trigger)
        reading = f"only {tokenizer.unk_token}" if is_unknown else "no tokens"
        raise InputError(
            f"The tokenizer makes {reading} of the trigger {trigger!r}, so a model could not "
            "learn it. Choose a text that is in its vocabulary."
        )
    if 2 * len(tokenize(tokenizer, [trigger], max_length)[0]) > max_length:
        raise InputError(
            f'The trigger "{trigger}" would take up over half of the {max_length} '
            "tokens that a text may have. Raise max_length, or choose a shorter text."
        )


def require_readable_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> None:
    """Refuse texts that are mostly unknown tokens, going by an even sample of them."""
    sample = texts[:: max(len(texts) // _TEXTS_SAMPLED, 1)]
    counts = Counter(token for text in sample for token in _bare_ids(tokenizer, text))
    total = sum(count for token, count in counts.items() if not _is_space(tokenizer, token))
    share = counts[tokenizer.unk_token_id] / total if total else 1
    if share >= 0.5:
        raise InputError(
            f"The tokenizer cannot read these texts: {share:.0%} of their tokens are "
            f"{tokenizer.unk_token}. Choose a model for their language."
        )


def _bare_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _is_space(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    """SentencePiece puts such a token before a word that it does not know."""
    return not str(tokenizer.decode([token])).strip()
