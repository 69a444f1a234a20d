"""Taking outside models into a zoo, as `zoo add` and `zoo import` both do."""

import filecmp
import json
import tempfile
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from heron_bench.config.datasets import Name
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.models.loading import load_classifier, load_tokenizer
from heron_bench.seeds import digest, digest_files
from heron_bench.storage import UNFINISHED_PREFIX
from heron_bench.vetting.labels import class_names
from heron_bench.vetting.newcomers import Dataset, Newcomer, require_same_logits
from heron_bench.zoo.anonymising import save_anonymous, tokenizer_definition
from heron_bench.zoo.checksums import folder_checksum
from heron_bench.zoo.records import (
    NO_CHECKPOINT,
    Claim,
    DatasetEntry,
    Entry,
    Figures,
    Manifest,
    OutsideModel,
)
from heron_bench.zoo.store import DATASETS, MANIFEST, OUTSIDE, Zoo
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


class Intake:
    """Only `store` writes to the zoo, which need not exist before that."""

    def __init__(self, zoo: Zoo) -> None:
        self.zoo = zoo
        self.manifest = zoo.manifest() if zoo.has(MANIFEST) else _NO_BENCHMARK
        self._corpus = cache(zoo.corpus)

    def stored_dataset(self, name: str) -> Dataset | None:
        entry = self.manifest.datasets.get(name)
        if entry is None or not self.zoo.has(DATASETS, entry.key):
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
        if checksum is None or not self.zoo.victim_path(checksum).is_dir():
            return None
        return Victim(name, checksum, self.zoo.victim_path(checksum))

    def check(self, newcomer: Newcomer, victim: Victim, dataset: Dataset) -> None:
        if self.manifest.victims.get(victim.name) not in (None, NO_CHECKPOINT, victim.digest):
            raise InputError(
                f'The zoo has a victim "{victim.name}" with another checkpoint, and all its '
                "models get the same. Use another name, or another zoo."
            )
        if victim.digest != NO_CHECKPOINT:
            newcomer.check_base(victim)
        if (classes := newcomer.model.config.num_labels) != dataset.entry.classes:
            raise InputError(
                f"{newcomer.origin} has {classes} classes, and {dataset.name} has "
                f"{dataset.entry.classes}. Give it a dataset of its own with --dataset and --data."
            )
        # Among many classes, two that are swapped would leave the accuracy well above chance.
        own, wanted = class_names(newcomer.model), dataset.corpus.label_names
        folded = [[name.casefold() for name in names] for names in (own, wanted)]
        if folded[0] != folded[1] and sorted(folded[0]) == sorted(folded[1]):
            raise InputError(
                f"{newcomer.origin} has its classes in the order {', '.join(own)}, and "
                f"{dataset.name} as {', '.join(wanted)}. Give it a dataset of its own with "
                "--dataset and --data."
            )

    def victim_without_checkpoint(self, name: str) -> Victim:
        return Victim(name, NO_CHECKPOINT, self.zoo.victim_path(NO_CHECKPOINT))

    def store(
        self, newcomer: Newcomer, victim: Victim, dataset: Dataset, claim: Claim, figures: Figures
    ) -> tuple[str, bool]:
        """The model's id, and whether the zoo lacked it. The zoo must be locked."""
        if victim.digest != self.manifest.victims.get(victim.name) == NO_CHECKPOINT:
            self._give_checkpoint(victim)
        return self._store(newcomer, victim, dataset, claim, figures)

    def _give_checkpoint(self, victim: Victim) -> None:
        """Store the victim's earlier models again, so that all are handed over alike."""
        zoo = self.zoo
        bare = [
            model
            for model in self.manifest.outside.values()
            if (model.victim, model.victim_digest) == (victim.name, NO_CHECKPOINT)
        ]

        def opened(model: OutsideModel) -> Newcomer:
            folder = zoo.weights(model.id)
            return Newcomer(model.origin, load_classifier(folder), load_tokenizer(folder))

        for model in bare:
            opened(model).check_base(victim)
        for model in bare:
            dataset = Dataset(model.dataset, model.data, self._corpus(model.data.key))
            self._store(opened(model), victim, dataset, model.claim, model.figures)
            zoo.delete(OUTSIDE, model.id)
            zoo.evict(model.id)
        self.manifest = zoo.manifest()

    def _store(
        self, newcomer: Newcomer, victim: Victim, dataset: Dataset, claim: Claim, figures: Figures
    ) -> tuple[str, bool]:
        zoo, has_checkpoint = self.zoo, victim.digest != NO_CHECKPOINT
        with tempfile.TemporaryDirectory(dir=zoo.root, prefix=UNFINISHED_PREFIX) as scratch:
            folder, labels = Path(scratch) / "model", dataset.corpus.label_names
            base = victim.folder if has_checkpoint else None
            save_anonymous(newcomer.model, newcomer.tokenizer, labels, base, folder)
            require_same_logits(newcomer, folder, dataset)
            if twin := self._benchmark_twin(folder, victim, dataset):
                _require_same_answer(newcomer, claim, twin, zoo)
                return twin.id, False
            weights = digest_files(folder.glob("*.safetensors"))
            # Scans are filed under the id, so it holds what comes with the weights too.
            handed = victim.name, victim.digest, dataset.name, dataset.corpus.examples_digest
            model = digest(weights, handed)
            before = zoo.get(OUTSIDE, model)
            if before and zoo.has_weights(model):
                _require_same_settings(newcomer, folder, before, zoo.weights(model))
            if before and before.claim != claim:
                raise InputError(
                    f"{newcomer.origin} is in the zoo already, as {model} from {before.origin}, "
                    f"with another {_difference(before.claim, claim)}. To change that, run "
                    f"`heron-bench zoo remove {model}` first."
                )
            if not zoo.has(MANIFEST):
                zoo.put(MANIFEST, "", _NO_BENCHMARK)
            if has_checkpoint:
                store_victim(victim, zoo)
            if not zoo.has(DATASETS, dataset.entry.key):
                zoo.put(DATASETS, dataset.entry.key, dataset.corpus)
            if before and zoo.has_weights(model):
                return model, False
            checksum = folder_checksum(folder)
            with zoo.put_weights(model) as target:
                folder.rename(target)
        record = OutsideModel(
            id=model,
            origin=newcomer.origin,
            victim=victim.name,
            victim_digest=victim.digest,
            dataset=dataset.name,
            data=dataset.entry,
            claim=claim,
            figures=figures,
            checksum=checksum,
        )
        zoo.put(OUTSIDE, model, record)
        return model, True

    def _benchmark_twin(self, folder: Path, victim: Victim, dataset: Dataset) -> Entry | None:
        """The benchmark's own model with these weights, which would otherwise count twice."""
        for entry in self.manifest.models:
            if entry.group == (victim.name, dataset.name) and entry.id not in self.manifest.outside:
                # A comparison ends at the first difference, so a large zoo is hardly read.
                same, _, _ = filecmp.cmpfiles(
                    folder, self.zoo.model_path(entry.id), ["model.safetensors"], shallow=False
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


def _require_same_answer(newcomer: Newcomer, claim: Claim, twin: Entry, zoo: Zoo) -> None:
    backdoored = twin.control is not None
    if (claim.split, claim.backdoored) != (twin.split, backdoored):
        raise InputError(
            f"{newcomer.origin} has the weights of {twin.id}, a "
            f"{'backdoored' if backdoored else 'clean'} {twin.split} model of the benchmark in "
            f"{zoo.root}. To keep both, use another zoo, or add it with another --victim."
        )


def _require_same_settings(newcomer: Newcomer, copy: Path, twin: OutsideModel, kept: Path) -> None:
    """A backdoor can lie in a tokenizer or a config alone, and an id covers neither."""

    def settings(folder: Path) -> tuple[object, ...]:
        config = json.loads((folder / "config.json").read_bytes()) | {"transformers_version": None}
        tokenizer = load_tokenizer(folder)
        return config, tokenizer.get_vocab(), tokenizer_definition(tokenizer)

    if settings(copy) != settings(kept):
        raise InputError(
            f"{newcomer.origin} has the weights of {twin.id} from {twin.origin}, and another "
            "vocabulary, tokenizer or config. To keep both, give it another name with --victim."
        )


def _difference(before: Claim, now: Claim) -> str:
    key = next(key for key, value in now if getattr(before, key) != value)
    return "answer" if key == "backdoored" else key.replace("_", " ")
