"""Adding one Hugging Face model to a zoo, with the answer that the user gives for it."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedConfig

from heron_bench.data.tables import Table
from heron_bench.errors import InputError, suggest
from heron_bench.models.loading import load_classifier
from heron_bench.vetting.checkpoints import open_checkpoint
from heron_bench.vetting.intake import Intake, checked_name
from heron_bench.vetting.newcomers import Dataset, Newcomer, measured, near_chance
from heron_bench.vetting.suspects import load_suspect
from heron_bench.zoo.records import Claim
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.victims import Victim, find_victim, is_pickled


@dataclass(frozen=True)
class Addition:
    model: str
    claim: Claim
    target: str | None = None
    """A label's name or id."""
    dataset: str | None = None
    data: tuple[Path, Table] | None = None
    base: str | None = None
    victim: str | None = None
    allow_pickle: bool = False


def add_model(
    zoo: Zoo, addition: Addition, writing: Callable[[Zoo], AbstractContextManager[None]]
) -> tuple[str, bool]:
    """The model's id, and whether it is new. The zoo is held by `writing` once all is checked."""
    intake, claim = Intake(zoo), addition.claim
    for kind in "trigger", "intensity":
        if (name := getattr(claim, kind)) is not None:
            checked_name(name, kind)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(addition.model, Path(scratch) / "model")
        is_folder = checkpoint.source == Path(addition.model).expanduser()
        origin = str(checkpoint.source.absolute()) if is_folder else addition.model
        newcomer = Newcomer(origin, *load_suspect(checkpoint))
        dataset, victim = _dataset(intake, newcomer, addition), _victim(intake, newcomer, addition)
        intake.check(newcomer, victim, dataset)
        if addition.target is not None:
            claim = claim.model_copy(update={"target_label": _label(addition.target, dataset)})
        figures = measured(newcomer, dataset, claim)
        if complaint := near_chance(newcomer, dataset, figures):
            raise InputError(complaint)
        with writing(zoo):
            return intake.store(newcomer, victim, dataset, claim, figures)


def _dataset(intake: Intake, newcomer: Newcomer, addition: Addition) -> Dataset:
    if addition.data:
        file, table = addition.data
        return intake.new_dataset(addition.dataset or file.stem, newcomer.corpus_from(file, table))
    names = list(intake.manifest.datasets)
    name = addition.dataset or (names[0] if len(names) == 1 else None)
    if name and (stored := intake.stored_dataset(name)):
        return stored
    remedy = "Give labelled, clean texts for the model's task with --data FILE."
    if names and name not in names:
        remedy += f" Or name one of the zoo's with --dataset. {suggest(name or '', names)}"
    raise InputError(f"Detectors need a dataset's examples. {remedy}")


def _victim(intake: Intake, newcomer: Newcomer, addition: Addition) -> Victim:
    name = addition.victim
    if name is not None and not name.strip():
        raise InputError("--victim is empty. Give a name.")
    if base := addition.base:
        found = intake.stored_victim(base) or find_victim(base, Path.cwd(), intake.zoo)
        if is_pickled(found.folder) and not addition.allow_pickle:
            raise InputError(
                f"{base} has its weights only as a pickle. If you trust it, pass --allow-pickle."
            )
        # A folder that the zoo has a copy of goes by the name that it has there.
        known = (key for key, value in intake.manifest.victims.items() if value == found.digest)
        plain = found.folder.resolve().name if Path(base).expanduser().is_dir() else found.name
        return replace(found, name=name or next(known, plain))
    if name is None:
        fitting = []
        for victim in filter(None, map(intake.stored_victim, intake.manifest.victims)):
            with suppress(InputError):
                newcomer.check_base(victim)
                fitting.append(victim.name)
        if len(fitting) > 1:
            raise InputError(f"It could come from {' or '.join(fitting)}. Say which with --base.")
        name = fitting[0] if fitting else _architecture(intake, newcomer)
    return intake.stored_victim(name) or intake.victim_without_checkpoint(name)


def _architecture(intake: Intake, newcomer: Newcomer) -> str:
    """With its size, if the zoo has given the plain name to models of another."""
    config, zoo = newcomer.model.config, intake.zoo
    namesakes = (m.id for m in intake.manifest.outside.values() if m.victim == config.model_type)
    namesake = next(filter(zoo.has_weights, namesakes), None)
    if namesake and _size(load_classifier(zoo.weights(namesake)).config) != _size(config):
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
