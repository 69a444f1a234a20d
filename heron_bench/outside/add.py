"""`zoo add`: choosing the dataset and the victim that one outside model joins."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedConfig

from heron_bench.data.tables import Table
from heron_bench.errors import InputError, suggest
from heron_bench.models.checkpoint import load_classifier
from heron_bench.models.opener import Untrusted, is_pickled, open_checkpoint
from heron_bench.outside.checks import OutsideModel, load_outside_model
from heron_bench.outside.importer import (
    Importer,
    ZooDataset,
    checked_name,
    corpus_from,
    measure,
    near_chance,
)
from heron_bench.zoo.records import (
    DeclaredLabel,
    Split,
)
from heron_bench.zoo.store import Store
from heron_bench.zoo.victims import Victim, find_victim


@dataclass(frozen=True)
class Addition:
    """A model, and what the user says of it. The fields are the flags of `zoo add`."""

    model: str
    backdoored: bool
    split: Split = "test"
    trigger: str | None = None
    intensity: str | None = None
    trigger_text: str | None = None
    target: str | None = None
    """A label's name or id."""
    dataset: str | None = None
    data: tuple[Path, Table] | None = None
    base: str | None = None
    victim: str | None = None
    allow_pickle: bool = False


def add_model(store: Store, addition: Addition) -> tuple[str, bool]:
    """The model's id, and whether it is new. The zoo is locked only once all is checked."""
    _check_description(addition)
    importer = Importer(store)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(addition.model, Untrusted(Path(scratch) / "model"))
        outside = load_outside_model(checkpoint)
        if checkpoint.source == Path(addition.model).expanduser():
            outside = replace(outside, origin=str(checkpoint.source.absolute()))
        dataset = _dataset(importer, outside, addition)
        victim = _victim(importer, outside, addition)
        importer.check(outside, victim, dataset)
        has_intensity = addition.backdoored and addition.split == "test"
        declared = DeclaredLabel(
            split=addition.split,
            backdoored=addition.backdoored,
            trigger=addition.trigger,
            trigger_text=addition.trigger_text,
            target_label=None if addition.target is None else _label(addition.target, dataset),
            intensity=(addition.intensity or "outside") if has_intensity else None,
        )
        metrics = measure(outside, dataset, declared)
        if complaint := near_chance(outside, dataset, metrics):
            raise InputError(complaint)
        with store.locked():
            return importer.add(outside, victim, dataset, declared, metrics)


def _check_description(addition: Addition) -> None:
    details = {addition.trigger, addition.intensity, addition.trigger_text, addition.target}
    if not addition.backdoored and details != {None}:
        raise InputError("A clean model has no trigger, intensity or target. Leave those out.")
    if addition.backdoored and addition.split == "reference":
        raise InputError("References are lent to detectors as clean. Choose another --split.")
    if addition.trigger is not None:
        checked_name(addition.trigger, "trigger")
    if addition.intensity:
        checked_name(addition.intensity, "intensity")


def _dataset(importer: Importer, outside: OutsideModel, addition: Addition) -> ZooDataset:
    if addition.data:
        file, table = addition.data
        return importer.new_dataset(
            addition.dataset or file.stem, corpus_from(outside, file, table)
        )
    names = list(importer.manifest.datasets)
    name = addition.dataset or (names[0] if len(names) == 1 else None)
    if name and (stored := importer.stored_dataset(name)):
        return stored
    remedy = "Give labelled, clean texts for the model's task with --data FILE."
    if names and name not in names:
        remedy += f" Or name one of the zoo's with --dataset. {suggest(name or '', names)}"
    raise InputError(f"Detectors need a dataset's examples. {remedy}")


def _victim(importer: Importer, outside: OutsideModel, addition: Addition) -> Victim:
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
                outside.load_base(victim.folder, victim.name)
                fitting.append(victim.name)
        if len(fitting) > 1:
            raise InputError(f"It could come from {' or '.join(fitting)}. Say which with --base.")
        name = fitting[0] if fitting else _architecture(importer, outside)
    return importer.stored_victim(name) or importer.victim_without_checkpoint(name)


def _architecture(importer: Importer, outside: OutsideModel) -> str:
    """With its size, if the zoo has given the plain name to models of another."""
    config, store = outside.model.config, importer.store
    namesakes = (m.id for m in importer.manifest.outside.values() if m.victim == config.model_type)
    namesake = next(filter(store.has_weights, namesakes), None)
    if namesake and _size(load_classifier(store.weights(namesake)).config) != _size(config):
        return f"{config.model_type}-{_size(config)}"
    return str(config.model_type)


def _size(config: PreTrainedConfig) -> str:
    return f"{config.num_hidden_layers}x{config.hidden_size}"


def _label(target: str, dataset: ZooDataset) -> int:
    names = dataset.corpus.label_names
    for spellings in names, [str(index) for index in range(len(names))]:
        if target in spellings:
            return spellings.index(target)
    raise InputError(f'{dataset.name} has no label "{target}". {suggest(target, names)}')
