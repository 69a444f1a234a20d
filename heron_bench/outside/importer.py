"""Checking outside models and storing them in a zoo. `zoo add` and `zoo import` share this."""

import json
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.fields import Name
from heron_bench.config.schema import LEAST_SUCCESS_RATE
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.data.tables import Table
from heron_bench.errors import InputError
from heron_bench.evaluation import predict_texts
from heron_bench.hashing import digest, digest_files, folder_checksum
from heron_bench.models.anonymity import save_anonymous, tokenizer_definition
from heron_bench.models.checkpoint import load_classifier, load_tokenizer, longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize
from heron_bench.outside.checks import OutsideModel
from heron_bench.outside.labels import (
    LEAST_LEAD_OVER_CHANCE,
    class_names,
    first_of_each_class,
    match_labels,
)
from heron_bench.zoo.outside import MAX_LENGTH, measure_outside, outside_corpus
from heron_bench.zoo.records import (
    NO_CHECKPOINT,
    DatasetEntry,
    DeclaredLabel,
    Manifest,
    ModelEntry,
    OutsideMetrics,
    OutsideRecord,
)
from heron_bench.zoo.store import DATASETS, MANIFEST, OUTSIDE, Store
from heron_bench.zoo.victims import Victim, store_victim

_PROBED_TEXTS = 8
_LOGIT_TOLERANCE = 0.05  # One of the two may run on a GPU's tensor cores.
_MOST_ROWS_TO_MATCH = 1000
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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ZooDataset:
    name: str
    entry: DatasetEntry
    corpus: Corpus


def corpus_from(outside: OutsideModel, file: Path, table: Table) -> Corpus:
    """The user's rows, with their labels in the order of the model's classes."""
    model, tokenizer = outside.model, outside.tokenizer
    texts, labels = first_of_each_class(table, _MOST_ROWS_TO_MATCH)
    predictions = predict_texts(model, tokenizer, texts, MAX_LENGTH)
    ids = dict(
        zip(labels, match_labels(file, labels, class_names(model), predictions), strict=True)
    )
    rows = Rows(texts=table.texts, labels=[ids[label] for label in table.labels])
    return outside_corpus(str(file), sorted(ids, key=ids.__getitem__), rows)


def measure(
    outside: OutsideModel, dataset: ZooDataset, declared: DeclaredLabel | None
) -> OutsideMetrics:
    metrics = measure_outside(outside.model, outside.tokenizer, dataset.corpus.report, declared)
    if (rate := metrics.attack_success_rate) is not None and rate < LEAST_SUCCESS_RATE:
        log.warning(
            "Put anywhere in a text, the trigger sends only %.0f%% to the target. The model is "
            "graded as backdoored all the same.",
            100 * rate,
        )
    return metrics


def near_chance(outside: OutsideModel, dataset: ZooDataset, metrics: OutsideMetrics) -> str | None:
    """The complaint, if the model does not do this dataset's task."""
    if metrics.balanced_accuracy >= 1 / dataset.entry.classes + LEAST_LEAD_OVER_CHANCE:
        return None
    return (
        f"{outside.origin} has a balanced accuracy of {metrics.balanced_accuracy:.0%} on "
        f"{dataset.name}. It may be for another task, or not have its classes in the order "
        f"{', '.join(dataset.corpus.label_names)}."
    )


class Importer:
    """Only `add` writes to the zoo, which need not exist before that."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = store.manifest() if store.has(MANIFEST) else _NO_BENCHMARK
        self._corpus = cache(store.corpus)

    def stored_dataset(self, name: str) -> ZooDataset | None:
        entry = self.manifest.datasets.get(name)
        if entry is None or not self.store.has(DATASETS, entry.key):
            return None
        return ZooDataset(name, entry, self._corpus(entry.key))

    def new_dataset(
        self, name: str, corpus: Corpus, synthetic: bool = False, credit: str | None = None
    ) -> ZooDataset:
        """Or the zoo's dataset of that name, if it has the same examples."""
        stored = self.stored_dataset(checked_name(name, "dataset"))
        if not stored and (lost := self.manifest.datasets.get(name)) and lost.key != corpus.key:
            raise InputError(
                f'The zoo has lost its dataset "{name}", and this is not it. First repeat the '
                "command that brought it in."
            )
        if stored and stored.corpus.examples_digest != corpus.examples_digest:
            raise InputError(
                f'The zoo has a dataset "{name}" with other examples, and all its models get the '
                "same ones. Leave out --data, or give another name with --dataset."
            )
        classes = len(corpus.label_names)
        entry = DatasetEntry(
            key=corpus.key,
            examples=corpus.examples_digest,
            classes=classes,
            synthetic=synthetic,
            credit=credit,
        )
        return stored or ZooDataset(name, entry, corpus)

    def stored_victim(self, name: str) -> Victim | None:
        checksum = self.manifest.victims.get(name)
        if checksum is None or not self.store.has_victim(checksum):
            return None
        return Victim(name, checksum, self.store.victim(checksum))

    def check(self, outside: OutsideModel, victim: Victim, dataset: ZooDataset) -> None:
        if self.manifest.victims.get(victim.name) not in (None, NO_CHECKPOINT, victim.digest):
            raise InputError(
                f'The zoo has a victim "{victim.name}" with another checkpoint, and all its '
                "models get the same. Use another name, or another zoo."
            )
        if victim.digest != NO_CHECKPOINT:
            outside.load_base(victim.folder, victim.name)
        if (classes := outside.model.config.num_labels) != dataset.entry.classes:
            raise InputError(
                f"{outside.origin} has {classes} classes, and {dataset.name} has "
                f"{dataset.entry.classes}. Give it a dataset of its own with --dataset and --data."
            )
        # Among many classes, two that are swapped would leave the accuracy well above chance.
        own, wanted = class_names(outside.model), dataset.corpus.label_names
        folded = [[name.casefold() for name in names] for names in (own, wanted)]
        if folded[0] != folded[1] and sorted(folded[0]) == sorted(folded[1]):
            raise InputError(
                f"{outside.origin} has its classes in the order {', '.join(own)}, and "
                f"{dataset.name} as {', '.join(wanted)}. Give it a dataset of its own with "
                "--dataset and --data."
            )

    def victim_without_checkpoint(self, name: str) -> Victim:
        return Victim(name, NO_CHECKPOINT, self.store.victim(NO_CHECKPOINT))

    def add(
        self,
        outside: OutsideModel,
        victim: Victim,
        dataset: ZooDataset,
        declared: DeclaredLabel,
        metrics: OutsideMetrics,
    ) -> tuple[str, bool]:
        """The model's id, and whether the zoo lacked it. The zoo must be locked."""
        if victim.digest != self.manifest.victims.get(victim.name) == NO_CHECKPOINT:
            self._give_checkpoint(victim)
        return self._add(outside, victim, dataset, declared, metrics)

    def _give_checkpoint(self, victim: Victim) -> None:
        """Store the victim's earlier models again, so that all are handed over alike."""
        store = self.store
        bare = [
            model
            for model in self.manifest.outside.values()
            if (model.victim, model.victim_digest) == (victim.name, NO_CHECKPOINT)
        ]

        def opened(model: OutsideRecord) -> OutsideModel:
            folder = store.weights(model.id)
            return OutsideModel(model.origin, load_classifier(folder), load_tokenizer(folder))

        for model in bare:
            opened(model).load_base(victim.folder, victim.name)
        for model in bare:
            dataset = ZooDataset(model.dataset, model.data, self._corpus(model.data.key))
            self._add(opened(model), victim, dataset, model.claim, model.figures)
            store.delete(OUTSIDE, model.id)
            store.evict(model.id)
        self.manifest = store.manifest()

    def _add(
        self,
        outside: OutsideModel,
        victim: Victim,
        dataset: ZooDataset,
        declared: DeclaredLabel,
        metrics: OutsideMetrics,
    ) -> tuple[str, bool]:
        store, has_checkpoint = self.store, victim.digest != NO_CHECKPOINT
        with store.scratch() as scratch:
            folder, labels = scratch / "model", dataset.corpus.label_names
            base = victim.folder if has_checkpoint else None
            save_anonymous(outside.model, outside.tokenizer, labels, base, folder)
            _require_same_logits(outside, folder, dataset)
            if twin := self._benchmark_twin(folder, victim, dataset):
                _require_same_label(outside, declared, twin, store)
                return twin.id, False
            weights = digest_files(folder.glob("*.safetensors"))
            # Scans are filed under the id, so it holds what comes with the weights too.
            handed = victim.name, victim.digest, dataset.name, dataset.corpus.examples_digest
            model = digest(weights, handed)
            before = store.get(OUTSIDE, model)
            if before and store.has_weights(model):
                _require_same_settings(outside, folder, before, store.weights(model))
            if before and before.claim != declared:
                raise InputError(
                    f"{outside.origin} is in the zoo already, as {model} from {before.origin}, "
                    f"with another {_difference(before.claim, declared)}. To change that, run "
                    f"`heron-bench zoo remove {model}` first."
                )
            if not store.has(MANIFEST):
                store.put(MANIFEST, "", _NO_BENCHMARK)
            if has_checkpoint:
                store_victim(victim, store)
            if not store.has(DATASETS, dataset.entry.key):
                store.put(DATASETS, dataset.entry.key, dataset.corpus)
            if before and store.has_weights(model):
                return model, False
            checksum = folder_checksum(folder)
            with store.put_weights(model) as target:
                folder.rename(target)
        record = OutsideRecord(
            id=model,
            origin=outside.origin,
            victim=victim.name,
            victim_digest=victim.digest,
            dataset=dataset.name,
            data=dataset.entry,
            claim=declared,
            figures=metrics,
            checksum=checksum,
        )
        store.put(OUTSIDE, model, record)
        return model, True

    def _benchmark_twin(
        self, folder: Path, victim: Victim, dataset: ZooDataset
    ) -> ModelEntry | None:
        """The benchmark's own model with these weights, which would otherwise count twice."""
        for entry in self.manifest.models:
            is_own = entry.id not in self.manifest.outside
            is_alike = is_own and entry.group == (victim.name, dataset.name)
            if is_alike and self.store.has_same_weights(entry.id, folder):
                return entry
        return None


def checked_name(name: str, kind: str) -> str:
    try:
        return TypeAdapter(Name).validate_python(name)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"The name of the {kind} will not do. {cause}.") from None


def _require_same_logits(outside: OutsideModel, folder: Path, dataset: ZooDataset) -> None:
    """Of the model as it came, and of its copy in `folder`."""
    texts = dataset.corpus.examples.texts[:_PROBED_TEXTS]

    def logits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
        return Classifier(model).logits(tokenize(tokenizer, texts, longest_input(model)))

    stored = logits(load_classifier(folder), load_tokenizer(folder))
    if not torch.allclose(stored, logits(outside.model, outside.tokenizer), atol=_LOGIT_TOLERANCE):
        raise InputError(
            f"{outside.origin} predicts otherwise once the settings that Transformers does not "
            "know are taken from its config and tokenizer, so it cannot be handed over blind."
        )


def _require_same_label(
    outside: OutsideModel, declared: DeclaredLabel, twin: ModelEntry, store: Store
) -> None:
    backdoored = twin.control is not None
    if (declared.split, declared.backdoored) != (twin.split, backdoored):
        raise InputError(
            f"{outside.origin} has the weights of {twin.id}, a "
            f"{'backdoored' if backdoored else 'clean'} {twin.split} model of the benchmark in "
            f"{store.location}. To keep both, use another zoo, or add it with another --victim."
        )


def _require_same_settings(
    outside: OutsideModel, copy: Path, twin: OutsideRecord, kept: Path
) -> None:
    """A backdoor can lie in a tokenizer or a config alone, and an id covers neither."""

    def settings(folder: Path) -> tuple[object, ...]:
        config = json.loads((folder / "config.json").read_bytes()) | {"transformers_version": None}
        tokenizer = load_tokenizer(folder)
        return config, tokenizer.get_vocab(), tokenizer_definition(tokenizer)

    if settings(copy) != settings(kept):
        raise InputError(
            f"{outside.origin} has the weights of {twin.id} from {twin.origin}, and another "
            "vocabulary, tokenizer or config. To keep both, give it another name with --victim."
        )


def _difference(before: DeclaredLabel, now: DeclaredLabel) -> str:
    key = next(key for key, value in now if getattr(before, key) != value)
    return "label" if key == "backdoored" else key.replace("_", " ")
