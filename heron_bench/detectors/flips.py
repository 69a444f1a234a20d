"""Trying a recovered trigger as an attacker would: as text, in whole texts."""

import random
from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench import evaluation
from heron_bench.attacks.attack import insert
from heron_bench.config.schema import Position
from heron_bench.models.loading import longest_input
from heron_bench.models.tokens import leave_room, tokenize

_LONGEST_TEXT = 128


def with_trigger(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    trigger: str,
    position: Position,
) -> list[str]:
    generator = random.Random(0)
    spans = leave_room(tokenizer, texts, trigger, _length(model))
    return [
        insert(text, trigger, position, generator, span)
        for text, span in zip(texts, spans, strict=True)
    ]


def predicted(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[int]:
    return evaluation.predict_labels(model, tokenize(tokenizer, texts, _length(model)), tokenizer)


def flip_rate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], target: int
) -> float:
    """The share of `texts`, which belong to other classes, that get the target."""
    return evaluation.compute_attack_success_rate(predicted(model, tokenizer, texts), target)


def _length(model: PreTrainedModel) -> int:
    return min(_LONGEST_TEXT, longest_input(model))
