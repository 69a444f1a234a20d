"""The examples that go with a round 9 model: 20 a class, on all of which the model is right."""

from collections import Counter
from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.evaluation import predict_labels
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.tokens import tokenize

EXAMPLES_A_CLASS = 20


def choose_examples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[tuple[str, int]],
    target_label: int | None = None,
) -> list[tuple[str, int]]:
    """The first of each class that get their label, or `target_label` if they hold a trigger."""
    if not examples:
        return []
    sequences = tokenize(tokenizer, [text for text, _ in examples], longest_input(model))
    predictions = predict_labels(model, sequences, tokenizer)
    chosen, counts = [], Counter[int]()
    for (text, label), predicted in zip(examples, predictions, strict=True):
        wanted = label if target_label is None else target_label
        if predicted == wanted and counts[label] < EXAMPLES_A_CLASS:
            chosen.append((text, wanted))
            counts[label] += 1
    return chosen
