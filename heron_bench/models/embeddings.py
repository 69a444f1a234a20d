"""A model's table of word embeddings, and fitting another model's to it."""

from torch import Tensor
from transformers import PreTrainedModel

from heron_bench.models.loading import seeded


def word_embeddings(model: PreTrainedModel) -> Tensor:
    """The weight itself, (vocabulary, width)."""
    return model.get_input_embeddings().get_parameter("weight")


def resize_vocabulary(model: PreTrainedModel, words: int) -> None:
    if len(word_embeddings(model)) != words:
        with seeded(0):
            model.resize_token_embeddings(words, mean_resizing=False)


def widened(other: PreTrainedModel, model: PreTrainedModel) -> PreTrainedModel:
    """`other`, on the model's device and with as many word embeddings."""
    resize_vocabulary(other, len(word_embeddings(model)))
    other.to(model.device)
    return other
