"""Taking outside models into a zoo, as `zoo add` and `zoo import` both do."""

import logging
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.datasets import Name
from heron_bench.config.schema import LEAST_SUCCESS_RATE
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.data.tables import Table
from heron_bench.errors import InputError
from heron_bench.models.classifier import Classifier
from heron_bench.models.loading import load_classifier, load_tokenizer, longest_input
from heron_bench.models.tokens import tokenize
from heron_bench.seeds import digest, digest_files
from heron_bench.storage import UNFINISHED_PREFIX, atomic
from heron_bench.vetting.labels import LEAST_LEAD_OVER_CHANCE, match_labels
from heron_bench.vetting.suspects import load_base
from heron_bench.zoo.anonymising import save_anonymous
from heron_bench.zoo.integrity import folder_checksum
from heron_bench.zoo.joining import examples_digest
from heron_bench.zoo.outside import measure_outside, outside_corpus, predictions
from heron_bench.zoo.records import (
    NO_CHECKPOINT,
    Claim,
    DatasetEntry,
    Figures,
    Manifest,
    OutsideModel,
)
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.victims import Victim, store_victim

_NO_BENCHMARK = Manifest(
    benchmark="outside",
    victims={},
    datasets={},
    triggers={},
    intensities=[],
    detectors=[],
    accuracy_tolerance=0,
    models=[],
)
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
        classes = [str(name) for _, name in sorted((self.model.config.id2label or {}).items())]
        sample = _sample(table.labels)
        labels = [table.labels[row] for row in sample]
        predicted = predictions(self.model, self.tokenizer, [table.texts[row] for row in sample])
        ids = dict(zip(labels, match_labels(file, labels, classes, predicted), strict=True))
        names = {index: name for name, index in ids.items()}
        rows = Rows(texts=table.texts, labels=[ids[label] for label in table.labels])
        return outside_corpus(str(file), [names[index] for index in sorted(names)], rows)

    def check_base(self, victim: Victim) -> None:
        load_base(victim.folder, victim.name, self.model, self.tokenizer)


class Intake:
    """Only `store` writes to the zoo, which need not exist before that."""

    def __init__(self, zoo: Zoo) -> None:
        self.zoo = zoo
        self.manifest = zoo.manifest() if zoo.manifest_path.is_file() else _NO_BENCHMARK
        self._corpus = cache(zoo.corpus)

    def stored_dataset(self, name: str) -> Dataset | None:
        entry = self.manifest.datasets.get(name)
        if entry is None or not self.zoo.corpus_path(entry.key).is_file():
            return None
        return Dataset(name, entry, self._corpus(entry.key))

    def new_dataset(
        self, name: str, corpus: Corpus, synthetic: bool = False, credit: str | None = None
    ) -> Dataset:
        """Or the zoo's dataset of that name, if it has the same examples."""
        stored = self.stored_dataset(checked_name(name, "dataset"))
        if not stored and (lost := self.manifest.datasets.get(name)) and lost.key != corpus.key:
            raise InputError(
                f'The zoo has lost its dataset "{name}", and this is not it. First repeat the '
                "command that brought it in."
            )
        if stored and examples_digest(stored.corpus) != examples_digest(corpus):
            raise InputError(
                f'The zoo has a dataset "{name}" with other examples, and all its models get the '
                "same ones. Leave out --data, or give another name with --dataset."
            )
        classes = len(corpus.label_names)
        entry = DatasetEntry(key=corpus.key, classes=classes, synthetic=synthetic, credit=credit)
        return stored or Dataset(name, entry, corpus)

    def stored_victim(self, name: str) -> Victim | None:
        checksum = self.manifest.victims.get(name)
        if checksum is None or not self.zoo.victim_path(checksum).is_dir():
            return None
        return Victim(name, checksum, self.zoo.victim_path(checksum))

    def check(self, newcomer: Newcomer, victim: Victim, dataset: Dataset) -> None:
        if self.manifest.victims.get(victim.name, victim.digest) != victim.digest:
            lacks = self.manifest.victims[victim.name] == NO_CHECKPOINT
            raise InputError(
                f'The zoo has a victim "{victim.name}" with {"no" if lacks else "another"} '
                "checkpoint, and all its models get the same. Use another name, or another zoo."
            )
        if victim.digest != NO_CHECKPOINT:
            newcomer.check_base(victim)
        if (classes := newcomer.model.config.num_labels) != dataset.entry.classes:
            raise InputError(
                f"{newcomer.origin} has {classes} classes, and {dataset.name} has "
                f"{dataset.entry.classes}. Give it a dataset of its own with --dataset and --data."
            )

    def victim_without_checkpoint(self, name: str) -> Victim:
        return Victim(name, NO_CHECKPOINT, self.zoo.victim_path(NO_CHECKPOINT))

    def store(
        self, newcomer: Newcomer, victim: Victim, dataset: Dataset, claim: Claim, figures: Figures
    ) -> tuple[str, bool]:
        """The model's id, and whether the zoo lacked it. The zoo must be locked."""
        zoo, has_checkpoint = self.zoo, victim.digest != NO_CHECKPOINT
        with tempfile.TemporaryDirectory(dir=zoo.root, prefix=UNFINISHED_PREFIX) as scratch:
            folder, labels = Path(scratch) / "model", dataset.corpus.label_names
            base = victim.folder if has_checkpoint else None
            save_anonymous(newcomer.model, newcomer.tokenizer, labels, base, folder)
            _require_same_logits(newcomer, folder, dataset.corpus.examples.texts[:_PROBED_TEXTS])
            weights = digest_files(folder.glob("*.safetensors"))
            # Scans are filed under the id, so it holds all that a detector is handed.
            handed = victim.name, victim.digest, dataset.name, examples_digest(dataset.corpus)
            model = digest(weights, handed)
            before = OutsideModel.read_if_present(zoo.outside_path(model))
            if before and before.claim != claim:
                raise InputError(
                    f"{newcomer.origin} is in the zoo already, as {model} from {before.origin}, "
                    f"with another {_difference(before.claim, claim)}. To change that, run "
                    f"`heron-bench zoo remove {model}` first."
                )
            if not zoo.manifest_path.is_file():
                _NO_BENCHMARK.write(zoo.manifest_path)
            if has_checkpoint:
                store_victim(victim, zoo)
            if not zoo.corpus_path(dataset.entry.key).is_file():
                dataset.corpus.write(zoo.corpus_path(dataset.entry.key))
            if before and zoo.model_path(model).is_dir():
                return model, False
            checksum = folder_checksum(folder)
            with atomic(zoo.model_path(model)) as target:
                folder.rename(target)
        OutsideModel(
            id=model,
            origin=newcomer.origin,
            victim=victim.name,
            victim_digest=victim.digest,
            dataset=dataset.name,
            data=dataset.entry,
            claim=claim,
            figures=figures,
            checksum=checksum,
        ).write(zoo.outside_path(model))
        return model, True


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


def checked_name(name: str, kind: str) -> str:
    try:
        return TypeAdapter(Name).validate_python(name)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"The name of the {kind} will not do. {cause}.") from None


def _sample(labels: list[str]) -> list[int]:
    """The first rows of each class."""
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return [row for each in rows.values() for row in each[:_MOST_ROWS_TO_MATCH]]


def _difference(before: Claim, now: Claim) -> str:
    key = next(key for key, value in now if getattr(before, key) != value)
    return "answer" if key == "backdoored" else key.replace("_", " ")


def _require_same_logits(newcomer: Newcomer, folder: Path, texts: list[str]) -> None:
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
