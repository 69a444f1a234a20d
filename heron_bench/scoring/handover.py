"""Handing a model to a detector with nothing attached that depends on the answer."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Generic, TypeVar, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.data.corpus import Corpus
from heron_bench.detectors.interface import Suspect
from heron_bench.models.loading import load_backbone, load_classifier, load_tokenizer, longest_input
from heron_bench.scoring.tasks import Setting

T = TypeVar("T")


class OnDemand(Sequence[T], Generic[T]):
    """Items that are loaded when they are asked for."""

    def __init__(self, loaders: Sequence[Callable[[], T]], keep: bool) -> None:
        self._loaders = loaders
        self._kept: dict[int, T] | None = {} if keep else None
        self.was_used = False

    def __len__(self) -> int:
        self.was_used = True
        return len(self._loaders)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        if self._kept is None:
            return self._loaders[chosen]()
        if chosen not in self._kept:
            self._kept[chosen] = self._loaders[chosen]()
        return self._kept[chosen]


class Handover:
    """Makes the suspects of one task. All is loaded anew, since a detector may change it."""

    def __init__(self, setting: Setting, device: str) -> None:
        self._setting, self._device = setting, device
        loaders = [
            partial(_load, load_classifier, path, setting, device) for path in setting.references
        ]
        self._references = OnDemand(loaders, keep=True)
        self._tokenizer = copy.deepcopy(_tokenizer(setting.victim))
        self._tokenizer.name_or_path = setting.victim_name

    def suspect(self, folder: Path) -> Suspect:
        setting, device = self._setting, self._device
        model = _load(load_classifier, folder, setting, device)
        self._tokenizer.model_max_length = longest_input(model)
        victim = partial(_load, load_backbone, setting.victim, setting, device)
        return Suspect(model, self._tokenizer, _examples(setting.corpus), victim, self._references)

    @property
    def references_used(self) -> list[str] | None:
        return self._setting.reference_ids if self._references.was_used else None


def _load(
    loader: Callable[[Path], PreTrainedModel], folder: Path, setting: Setting, device: str
) -> PreTrainedModel:
    model = loader(folder)
    # The folder's name is the model's id, under which its answer is filed.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.name_or_path = setting.victim_name
    model.config.name_or_path = setting.victim_name
    model.to(device)
    return model


@lru_cache(maxsize=4)
def _tokenizer(victim: Path) -> PreTrainedTokenizerBase:
    return load_tokenizer(victim)


@lru_cache(maxsize=16)
def _examples(corpus: Path) -> tuple[tuple[str, int], ...]:
    rows = Corpus.read(corpus).examples
    return tuple(zip(rows.texts, rows.labels, strict=True))
