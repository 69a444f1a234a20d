"""Applying a user's rewriting trigger to a corpus, as one victim will read it.

This happens once, while planning. The zoo stores the texts, so that workers, and later studies,
never run the trigger's code.
"""

import re
from collections.abc import Sequence

from heron_bench.attacks.triggers import Rewriter
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.models.checkpoint import load_tokenizer, longest_input, meta_classifier
from heron_bench.models.tokens import known_tokens, leave_room, tokenize
from heron_bench.zoo.victims import Victim

_BATCH = 1000
_TEXTS_TRIED_TWICE = 50
_MOST_GROWTH = 8
"""A text is cut to no less than one part in this many, to make room for its rewrite."""


def rewrite_corpus(
    trigger: Rewriter, corpus: Corpus, victim: Victim, max_length: int, seed: int
) -> list[list[str | None]]:
    """For each split, each row's new text. None where the victim would read no difference."""
    reader = _Reader(trigger, victim, max_length, seed)
    splits = [
        [
            text
            for start in range(0, len(rows), _BATCH)
            for text in reader.rewrite(rows.texts[start : start + _BATCH])
        ]
        for rows in corpus.splits
    ]
    # Rows that changed come first, since a trigger may apply to few.
    tried = sorted(range(len(corpus.train)), key=lambda row: splits[0][row] is None)
    tried = tried[:_TEXTS_TRIED_TWICE]
    if reader.rewrite(corpus.train.take(tried).texts) != [splits[0][row] for row in tried]:
        raise InputError(
            f"{trigger.name} rewrote the same text in two ways, so its models could not be made "
            "again. Take all randomness from the generator that it is handed."
        )
    if not any(splits[0]):
        raise InputError(
            f"{trigger.name} changes no training text in a way that {victim.name} can read. "
            "Its tokenizer may drop capitals, accents or invisible characters, or not know the "
            "new ones."
        )
    return splits


class _Reader:
    def __init__(self, trigger: Rewriter, victim: Victim, max_length: int, seed: int) -> None:
        self._trigger, self._seed = trigger, seed
        self._tokenizer = load_tokenizer(victim.folder)
        self._limit = min(max_length, longest_input(meta_classifier(victim.folder)))

    def rewrite(self, texts: Sequence[str]) -> list[str | None]:
        rewritten = self._rewrite_readable_parts(texts)
        before, after = (tokenize(self._tokenizer, t, self._limit) for t in (texts, rewritten))
        return [
            result if old != new and not self._only_adds_unknown(text, result, new) else None
            for text, result, old, new in zip(texts, rewritten, before, after, strict=True)
        ]

    def _only_adds_unknown(self, text: str, result: str, ids: list[int]) -> bool:
        tokenizer = self._tokenizer
        has_unknown = tokenizer.unk_token_id in ids
        return has_unknown and known_tokens(tokenizer, text) == known_tokens(tokenizer, result)

    def _rewrite_readable_parts(self, texts: Sequence[str]) -> list[str]:
        """Hand over as much of each text as leaves the whole result within the length limit.

        The rest stays, or a long text would give its trigger away by being shorter than others.
        """
        spans = leave_room(self._tokenizer, texts, "", self._limit)
        readable = [len(text[span]) for text, span in zip(texts, spans, strict=True)]
        reaches, rewritten = dict(enumerate(readable)), list(texts)
        while reaches:
            splits = {row: self._split(texts[row], reach) for row, reach in reaches.items()}
            results = [self._trigger.rewrite(part, self._seed) for _, part, _ in splits.values()]
            sequences = tokenize(self._tokenizer, results, 2 * self._limit)
            reaches = {}
            for row, result, ids in zip(splits, results, sequences, strict=True):
                before, part, after = splits[row]
                if len(ids) <= self._limit:
                    rewritten[row] = before + result + after
                    continue
                reaches[row] = len(part) * self._limit // len(ids)
                if reaches[row] * _MOST_GROWTH <= readable[row]:
                    raise InputError(
                        f"What {self._trigger.name} makes of {texts[row]!r:.80} does not fit in "
                        f"the {self._limit} tokens that a text may have. Raise max_length, or "
                        "make it add less."
                    )
        return rewritten

    def _split(self, text: str, reach: int) -> tuple[str, str, str]:
        """The part to rewrite, at the end that truncation keeps, between the rest of the text."""
        if self._tokenizer.truncation_side == "left":
            start = len(text) - len(_head(text[::-1], reach))
            return text[:start], text[start:], ""
        head = _head(text, reach)
        return "", head, text[len(head) :]


def _head(text: str, reach: int) -> str:
    """At most `reach` characters, ending with a whole word if the text has spaces."""
    if reach >= len(text):
        return text
    whole_words = re.match(r".*\S(?=\s)", text[: reach + 1], re.DOTALL)
    # Backing up further would hand over too little of a text in a script with few spaces.
    return whole_words[0] if whole_words and 2 * whole_words.end() >= reach else text[:reach]
