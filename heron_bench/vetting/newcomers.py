"""An outside model on its way into a zoo, and whether it does its dataset's task."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.schema import LEAST_SUCCESS_RATE
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.data.tables import Table
from heron_bench.errors import InputError
from heron_bench.models.classifier import Classifier
from heron_bench.models.loading import load_classifier, load_tokenizer, longest_input
from heron_bench.models.tokens import tokenize
from heron_bench.vetting.labels import (
    LEAST_LEAD_OVER_CHANCE,
    class_names,
    first_of_each_class,
    match_labels,
)
from heron_bench.vetting.suspects import load_base
from heron_bench.zoo.outside import measure_outside, outside_corpus, predictions
from heron_bench.zoo.records import (
    Claim,
    DatasetEntry,
    Figures,
)
from heron_bench.zoo.victims import Victim

_PROBED_TEXTS = 8
_LOGIT_TOLERANCE = 0.05  # One of the two may run on a GPU's tensor cores.
_MOST_ROWS_TO_MATCH = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    name: str
    entry: DatasetEntry
    corpus: Corpus


@dataclass(frozen=True)
class Newcomer:
    origin: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    def corpus_from(self, file: Path, table: Table) -> Corpus:
        """The user's rows, with their labels in the order of this model's classes."""
        texts, labels = first_of_each_class(table, _MOST_ROWS_TO_MATCH)
        classes, predicted = class_names(self.model), predictions(self.model, self.tokenizer, texts)
        ids = dict(zip(labels, match_labels(file, labels, classes, predicted), strict=True))
        names = {index: name for name, index in ids.items()}
        rows = Rows(texts=table.texts, labels=[ids[label] for label in table.labels])
        return outside_corpus(str(file), [names[index] for index in sorted(names)], rows)

    def check_base(self, victim: Victim) -> None:
        load_base(victim.folder, victim.name, self.model, self.tokenizer)


def measured(newcomer: Newcomer, dataset: Dataset, claim: Claim | None) -> Figures:
    figures = measure_outside(newcomer.model, newcomer.tokenizer, dataset.corpus.report, claim)
    if (rate := figures.attack_success_rate) is not None and rate < LEAST_SUCCESS_RATE:
        log.warning(
            "Put anywhere in a text, the trigger sends only %.0f%% to the target. The model is "
            "graded as backdoored all the same.",
            100 * rate,
        )
    return figures


def near_chance(newcomer: Newcomer, dataset: Dataset, figures: Figures) -> str | None:
    """The complaint, if the model does not do this dataset's task."""
    if figures.balanced_accuracy >= 1 / dataset.entry.classes + LEAST_LEAD_OVER_CHANCE:
        return None
    return (
        f"{newcomer.origin} has a balanced accuracy of {figures.balanced_accuracy:.0%} on "
        f"{dataset.name}. It may be for another task, or not have its classes in the order "
        f"{', '.join(dataset.corpus.label_names)}."
    )


def require_same_logits(newcomer: Newcomer, folder: Path, dataset: Dataset) -> None:
    """Of the model as it came, and of its copy in `folder`."""
    texts = dataset.corpus.examples.texts[:_PROBED_TEXTS]

    def logits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
        return Classifier(model).logits(tokenize(tokenizer, texts, longest_input(model)))

    stored = logits(load_classifier(folder), load_tokenizer(folder))
    if not torch.allclose(
        stored, logits(newcomer.model, newcomer.tokenizer), atol=_LOGIT_TOLERANCE
    ):
        raise InputError(
            f"{newcomer.origin} predicts otherwise once the settings that Transformers does not "
            "know are taken from its config and tokenizer, so it cannot be handed over blind."
        )
