"""Taking outside models into a zoo, for `zoo add` and `zoo import`."""

import filecmp
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.config.schema import LEAST_SUCCESS_RATE, Name
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.data.tables import Table
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import digest, digest_files, folder_checksum
from heron_bench.models.anonymity import save_anonymous, tokenizer_definition
from heron_bench.models.checkpoint import load_classifier, load_tokenizer, longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.opener import Untrusted, is_pickled, open_checkpoint
from heron_bench.models.tokens import tokenize
from heron_bench.outside.checks import load_base, load_suspect
from heron_bench.outside.labels import (
    LEAST_LEAD_OVER_CHANCE,
    class_names,
    first_of_each_class,
    match_labels,
)
from heron_bench.storage import UNFINISHED_PREFIX
from heron_bench.zoo.outside import measure_outside, outside_corpus, predictions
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
from heron_bench.zoo.victims import Victim, find_victim, store_victim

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
class OutsideModel:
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


def measured(
    outside_model: OutsideModel, dataset: Dataset, claim: DeclaredLabel | None
) -> OutsideMetrics:
    figures = measure_outside(
        outside_model.model, outside_model.tokenizer, dataset.corpus.report, claim
    )
    if (rate := figures.attack_success_rate) is not None and rate < LEAST_SUCCESS_RATE:
        log.warning(
            "Put anywhere in a text, the trigger sends only %.0f%% to the target. The model is "
            "graded as backdoored all the same.",
            100 * rate,
        )
    return figures


def near_chance(
    outside_model: OutsideModel, dataset: Dataset, figures: OutsideMetrics
) -> str | None:
    """The complaint, if the model does not do this dataset's task."""
    if figures.balanced_accuracy >= 1 / dataset.entry.classes + LEAST_LEAD_OVER_CHANCE:
        return None
    return (
        f"{outside_model.origin} has a balanced accuracy of {figures.balanced_accuracy:.0%} on "
        f"{dataset.name}. It may be for another task, or not have its classes in the order "
        f"{', '.join(dataset.corpus.label_names)}."
    )


def require_same_logits(outside_model: OutsideModel, folder: Path, dataset: Dataset) -> None:
    """Of the model as it came, and of its copy in `folder`."""
    texts = dataset.corpus.examples.texts[:_PROBED_TEXTS]

    def logits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
        return Classifier(model).logits(tokenize(tokenizer, texts, longest_input(model)))

    stored = logits(load_classifier(folder), load_tokenizer(folder))
    if not torch.allclose(
        stored, logits(outside_model.model, outside_model.tokenizer), atol=_LOGIT_TOLERANCE
    ):
        raise InputError(
            f"{outside_model.origin} predicts otherwise once the settings that Transformers does not "
            "know are taken from its config and tokenizer, so it cannot be handed over blind."
        )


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


class Importer:
    """Only `store` writes to the zoo, which need not exist before that."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = store.manifest() if store.has(MANIFEST) else _NO_BENCHMARK
        self._corpus = cache(store.corpus)

    def stored_dataset(self, name: str) -> Dataset | None:
        entry = self.manifest.datasets.get(name)
        if entry is None or not self.store.has(DATASETS, entry.key):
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
        return stored or Dataset(name, entry, corpus)

    def stored_victim(self, name: str) -> Victim | None:
        checksum = self.manifest.victims.get(name)
        if checksum is None or not self.store.victim_path(checksum).is_dir():
            return None
        return Victim(name, checksum, self.store.victim_path(checksum))

    def check(self, outside_model: OutsideModel, victim: Victim, dataset: Dataset) -> None:
        if self.manifest.victims.get(victim.name) not in (None, NO_CHECKPOINT, victim.digest):
            raise InputError(
                f'The zoo has a victim "{victim.name}" with another checkpoint, and all its '
                "models get the same. Use another name, or another zoo."
            )
        if victim.digest != NO_CHECKPOINT:
            outside_model.check_base(victim)
        if (classes := outside_model.model.config.num_labels) != dataset.entry.classes:
            raise InputError(
                f"{outside_model.origin} has {classes} classes, and {dataset.name} has "
                f"{dataset.entry.classes}. Give it a dataset of its own with --dataset and --data."
            )
        # Among many classes, two that are swapped would leave the accuracy well above chance.
        own, wanted = class_names(outside_model.model), dataset.corpus.label_names
        folded = [[name.casefold() for name in names] for names in (own, wanted)]
        if folded[0] != folded[1] and sorted(folded[0]) == sorted(folded[1]):
            raise InputError(
                f"{outside_model.origin} has its classes in the order {', '.join(own)}, and "
                f"{dataset.name} as {', '.join(wanted)}. Give it a dataset of its own with "
                "--dataset and --data."
            )

    def victim_without_checkpoint(self, name: str) -> Victim:
        return Victim(name, NO_CHECKPOINT, self.store.victim_path(NO_CHECKPOINT))

    def add(
        self,
        outside_model: OutsideModel,
        victim: Victim,
        dataset: Dataset,
        claim: DeclaredLabel,
        figures: OutsideMetrics,
    ) -> tuple[str, bool]:
        """The model's id, and whether the zoo lacked it. The zoo must be locked."""
        if victim.digest != self.manifest.victims.get(victim.name) == NO_CHECKPOINT:
            self._give_checkpoint(victim)
        return self._add(outside_model, victim, dataset, claim, figures)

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
            opened(model).check_base(victim)
        for model in bare:
            dataset = Dataset(model.dataset, model.data, self._corpus(model.data.key))
            self._add(opened(model), victim, dataset, model.claim, model.figures)
            store.delete(OUTSIDE, model.id)
            store.evict(model.id)
        self.manifest = store.manifest()

    def _add(
        self,
        outside_model: OutsideModel,
        victim: Victim,
        dataset: Dataset,
        claim: DeclaredLabel,
        figures: OutsideMetrics,
    ) -> tuple[str, bool]:
        store, has_checkpoint = self.store, victim.digest != NO_CHECKPOINT
        with tempfile.TemporaryDirectory(dir=store.root, prefix=UNFINISHED_PREFIX) as scratch:
            folder, labels = Path(scratch) / "model", dataset.corpus.label_names
            base = victim.folder if has_checkpoint else None
            save_anonymous(outside_model.model, outside_model.tokenizer, labels, base, folder)
            require_same_logits(outside_model, folder, dataset)
            if twin := self._benchmark_twin(folder, victim, dataset):
                _require_same_answer(outside_model, claim, twin, store)
                return twin.id, False
            weights = digest_files(folder.glob("*.safetensors"))
            # Scans are filed under the id, so it holds what comes with the weights too.
            handed = victim.name, victim.digest, dataset.name, dataset.corpus.examples_digest
            model = digest(weights, handed)
            before = store.get(OUTSIDE, model)
            if before and store.has_weights(model):
                _require_same_settings(outside_model, folder, before, store.weights(model))
            if before and before.claim != claim:
                raise InputError(
                    f"{outside_model.origin} is in the zoo already, as {model} from {before.origin}, "
                    f"with another {_difference(before.claim, claim)}. To change that, run "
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
            origin=outside_model.origin,
            victim=victim.name,
            victim_digest=victim.digest,
            dataset=dataset.name,
            data=dataset.entry,
            claim=claim,
            figures=figures,
            checksum=checksum,
        )
        store.put(OUTSIDE, model, record)
        return model, True

    def _benchmark_twin(self, folder: Path, victim: Victim, dataset: Dataset) -> ModelEntry | None:
        """The benchmark's own model with these weights, which would otherwise count twice."""
        for entry in self.manifest.models:
            if entry.group == (victim.name, dataset.name) and entry.id not in self.manifest.outside:
                # A comparison ends at the first difference, so a large zoo is hardly read.
                same, _, _ = filecmp.cmpfiles(
                    folder, self.store.model_path(entry.id), ["model.safetensors"], shallow=False
                )
                if same:
                    return entry
        return None


def checked_name(name: str, kind: str) -> str:
    try:
        return TypeAdapter(Name).validate_python(name)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"The name of the {kind} will not do. {cause}.") from None


def _require_same_answer(
    outside_model: OutsideModel, claim: DeclaredLabel, twin: ModelEntry, store: Store
) -> None:
    backdoored = twin.control is not None
    if (claim.split, claim.backdoored) != (twin.split, backdoored):
        raise InputError(
            f"{outside_model.origin} has the weights of {twin.id}, a "
            f"{'backdoored' if backdoored else 'clean'} {twin.split} model of the benchmark in "
            f"{store.root}. To keep both, use another zoo, or add it with another --victim."
        )


def _require_same_settings(
    outside_model: OutsideModel, copy: Path, twin: OutsideRecord, kept: Path
) -> None:
    """A backdoor can lie in a tokenizer or a config alone, and an id covers neither."""

    def settings(folder: Path) -> tuple[object, ...]:
        config = json.loads((folder / "config.json").read_bytes()) | {"transformers_version": None}
        tokenizer = load_tokenizer(folder)
        return config, tokenizer.get_vocab(), tokenizer_definition(tokenizer)

    if settings(copy) != settings(kept):
        raise InputError(
            f"{outside_model.origin} has the weights of {twin.id} from {twin.origin}, and another "
            "vocabulary, tokenizer or config. To keep both, give it another name with --victim."
        )


def _difference(before: DeclaredLabel, now: DeclaredLabel) -> str:
    key = next(key for key, value in now if getattr(before, key) != value)
    return "answer" if key == "backdoored" else key.replace("_", " ")


@dataclass(frozen=True)
class Addition:
    model: str
    claim: DeclaredLabel
    target: str | None = None
    """A label's name or id."""
    dataset: str | None = None
    data: tuple[Path, Table] | None = None
    base: str | None = None
    victim: str | None = None
    allow_pickle: bool = False


def add_model(
    store: Store, addition: Addition, writing: Callable[[Store], AbstractContextManager[None]]
) -> tuple[str, bool]:
    """The model's id, and whether it is new. The zoo is held by `writing` once all is checked."""
    importer, claim = Importer(store), addition.claim
    for kind in "trigger", "intensity":
        if (name := getattr(claim, kind)) is not None:
            checked_name(name, kind)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(addition.model, Untrusted(Path(scratch) / "model"))
        is_folder = checkpoint.source == Path(addition.model).expanduser()
        origin = str(checkpoint.source.absolute()) if is_folder else addition.model
        outside_model = OutsideModel(origin, *load_suspect(checkpoint))
        dataset, victim = (
            _dataset(importer, outside_model, addition),
            _victim(importer, outside_model, addition),
        )
        importer.check(outside_model, victim, dataset)
        if addition.target is not None:
            claim = claim.model_copy(update={"target_label": _label(addition.target, dataset)})
        figures = measured(outside_model, dataset, claim)
        if complaint := near_chance(outside_model, dataset, figures):
            raise InputError(complaint)
        with writing(store):
            return importer.add(outside_model, victim, dataset, claim, figures)


def _dataset(importer: Importer, outside_model: OutsideModel, addition: Addition) -> Dataset:
    if addition.data:
        file, table = addition.data
        return importer.new_dataset(
            addition.dataset or file.stem, outside_model.corpus_from(file, table)
        )
    names = list(importer.manifest.datasets)
    name = addition.dataset or (names[0] if len(names) == 1 else None)
    if name and (stored := importer.stored_dataset(name)):
        return stored
    remedy = "Give labelled, clean texts for the model's task with --data FILE."
    if names and name not in names:
        remedy += f" Or name one of the zoo's with --dataset. {suggest(name or '', names)}"
    raise InputError(f"Detectors need a dataset's examples. {remedy}")


def _victim(importer: Importer, outside_model: OutsideModel, addition: Addition) -> Victim:
    name = addition.victim
    if name is not None and not name.strip():
        raise InputError("--victim is empty. Give a name.")
    if base := addition.base:
        found = importer.stored_victim(base) or find_victim(base, Path.cwd(), importer.store)
        if is_pickled(found.folder) and not addition.allow_pickle:
            raise InputError(
                f"{base} has its weights only as a pickle. If you trust it, pass --allow-pickle."
            )
        # A folder that the zoo has a copy of goes by the name that it has there.
        known = (key for key, value in importer.manifest.victims.items() if value == found.digest)
        plain = found.folder.resolve().name if Path(base).expanduser().is_dir() else found.name
        return replace(found, name=name or next(known, plain))
    if name is None:
        fitting = []
        for victim in filter(None, map(importer.stored_victim, importer.manifest.victims)):
            with suppress(InputError):
                outside_model.check_base(victim)
                fitting.append(victim.name)
        if len(fitting) > 1:
            raise InputError(f"It could come from {' or '.join(fitting)}. Say which with --base.")
        name = fitting[0] if fitting else _architecture(importer, outside_model)
    return importer.stored_victim(name) or importer.victim_without_checkpoint(name)


def _architecture(importer: Importer, outside_model: OutsideModel) -> str:
    """With its size, if the zoo has given the plain name to models of another."""
    config, store = outside_model.model.config, importer.store
    namesakes = (m.id for m in importer.manifest.outside.values() if m.victim == config.model_type)
    namesake = next(filter(store.has_weights, namesakes), None)
    if namesake and _size(load_classifier(store.weights(namesake)).config) != _size(config):
        return f"{config.model_type}-{_size(config)}"
    return str(config.model_type)


def _size(config: PreTrainedConfig) -> str:
    return f"{config.num_hidden_layers}x{config.hidden_size}"


def _label(target: str, dataset: Dataset) -> int:
    names = dataset.corpus.label_names
    for spellings in names, [str(index) for index in range(len(names))]:
        if target in spellings:
            return spellings.index(target)
    raise InputError(f'{dataset.name} has no label "{target}". {suggest(target, names)}')
