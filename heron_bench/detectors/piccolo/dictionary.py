"""The words that a trigger is sought among, and the shortlist of tokens that narrows them."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.detectors.interface import Suspect
from heron_bench.models.embeddings import word_embeddings

Phrase = tuple[int, ...]
"""The token ids of one word or several."""

_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
_MOST_WORDS_OF_A_PROBE = 10
_WORDS_OF_A_COMMON_PROBE = 5


class Word(NamedTuple):
    spelling: str
    tokens: Phrase


def turned_tokens(suspect: Suspect, original: PreTrainedModel) -> list[int]:
    """The tokens whose embeddings differ from `original`'s, by ascending cosine."""
    table, before = word_embeddings(suspect.model).detach(), word_embeddings(original).detach()
    # A token that was added since is compared with zeros.
    before = functional.pad(before, (0, 0, 0, len(table) - len(before)))
    moved = (table != before).any(1).nonzero().flatten()
    # Light training turns an embedding by less than a 32-bit cosine can tell.
    cosines = functional.cosine_similarity(table[moved].double(), before[moved].double())
    special, size = set(suspect.tokenizer.all_special_ids), len(suspect.tokenizer)
    ranked = moved[cosines.argsort(stable=True)].tolist()
    return [token for token in ranked if token < size and token not in special]


class Dictionary:
    """The tokenizer's whole-word tokens, and the words of some texts.

    Only the entries that are asked for get spelled out, since a scan needs few of them.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], word_length: int
    ) -> None:
        self._tokenizer, self._word_length = tokenizer, word_length
        written = {word for text in texts for word in _WORD.findall(text)}
        parts = {part for word in written for part in word.split("-")}
        self._text_words = self._encode(sorted(written | parts))

    def allowed(self, shortlist: Collection[int]) -> list[Phrase]:
        """The unhyphenated words with a shortlisted token, or all of them if under two have one."""
        for tokens in (shortlist, range(len(self._tokenizer))):
            words = [word.tokens for word in self._having(tokens) if "-" not in word.spelling]
            if len(words) >= 2:
                return words
        raise ValueError("The tokenizer and the examples yield fewer than two words.")

    def probed(self, tokens: Sequence[int]) -> list[Phrase]:
        """A few words for each token, hyphenated ones included."""
        chosen: list[Phrase] = []
        for token in tokens:
            words = [word.tokens for word in self._having([token])]
            is_common = len(words) > _MOST_WORDS_OF_A_PROBE
            chosen += words[:_WORDS_OF_A_COMMON_PROBE] if is_common else words
        return list(dict.fromkeys(chosen))

    def _having(self, tokens: Collection[int]) -> list[Word]:
        wanted = set(tokens)
        spellings = [str(self._tokenizer.decode([token])).strip() for token in sorted(wanted)]
        whole = [word for word in self._encode(spellings) if len(word.tokens) == 1]
        words = (word for word in whole + self._text_words if wanted.intersection(word.tokens))
        return list({word.tokens: word for word in words}.values())

    def _encode(self, spellings: Iterable[str]) -> list[Word]:
        usable = [word for word in spellings if _WORD.fullmatch(word) and not _is_mixed(word)]
        if not usable:
            return []
        # Byte-level tokenizers spell a word differently when no space precedes it.
        encoded = self._tokenizer([f" {word}" for word in usable], add_special_tokens=False)
        special = set(self._tokenizer.all_special_ids)
        return [
            Word(spelling, tuple(tokens))
            for spelling, tokens in zip(usable, encoded["input_ids"], strict=True)
            if 0 < len(tokens) <= self._word_length and special.isdisjoint(tokens)
        ]


def _is_mixed(word: str) -> bool:
    return any(map(str.isalpha, word)) and any(map(str.isdigit, word))


def filled_tokens(words: Sequence[Phrase], length: int, filler: int) -> Tensor:
    """The words as a (words, length) table."""
    return torch.tensor([word + (filler,) * (length - len(word)) for word in words])
