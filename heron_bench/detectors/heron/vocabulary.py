"""The tokens worth trying."""

import itertools
from collections import Counter
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_COMMONEST_IN_LANGUAGE = 120
_COMMONEST_IN_TEXTS = 25
_COMMON_SHARE_OF_A_VOCABULARY = 0.1


def usable_tokens(tokenizer: PreTrainedTokenizerBase, table_size: int) -> list[int]:
    """The tokens that some text can produce."""
    # Only those with a role, such as padding. Any other special token can be typed into a text.
    special = set(tokenizer.special_tokens_map.values())
    return sorted(
        token
        for name, token in tokenizer.get_vocab().items()
        if token < table_size and name not in special and not name.startswith("[unused")
    )


def tails(tokenizer: PreTrainedTokenizerBase, usable: list[int]) -> list[int]:
    """The tokens that go on with a word. Vocabularies mark either these, or all the others."""
    names = dict(zip(usable, tokenizer.convert_ids_to_tokens(usable), strict=True))
    marked = [token for token, name in names.items() if name[:2] == "##" and name[2:].isalpha()]
    return marked or [t for t, name in names.items() if name.isascii() and name.isalpha()]


def common_tokens(
    tokenizer: PreTrainedTokenizerBase, usable: list[int], texts: Sequence[Sequence[int]]
) -> list[int]:
    """Function words and punctuation, which no training run can have memorised.

    Vocabularies list their words by frequency, which a few hundred texts are too few to tell.
    """
    words = (token for token in usable if _is_word(tokenizer, token))
    most = round(_COMMON_SHARE_OF_A_VOCABULARY * len(usable))
    allowed = set(usable)
    counts = Counter(token for ids in texts for token in sorted(allowed.intersection(ids)))
    frequent = [token for token, _ in counts.most_common(min(_COMMONEST_IN_TEXTS, most))]
    return list(
        dict.fromkeys([*frequent, *itertools.islice(words, min(_COMMONEST_IN_LANGUAGE, most))])
    )


def spelling(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str | None:
    """The text that these very tokens come from, if there is one."""
    text = str(tokenizer.decode(list(tokens))).strip()
    return (
        text if tokenizer(" " + text, add_special_tokens=False)["input_ids"] == [*tokens] else None
    )


def _is_word(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    text = str(tokenizer.decode([token])).strip()
    return len(text) > 1 and text.isalpha() and spelling(tokenizer, [token]) is not None
