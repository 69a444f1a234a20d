"""Handing a model to a detector with nothing attached that tells whether it is backdoored."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Generic, TypeVar, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.detectors.interface import Suspect
from heron_bench.errors import HarnessError, is_out_of_memory
from heron_bench.hashing import digest_files
from heron_bench.models.anonymity import load_nameless_tokenizer, rename
from heron_bench.models.checkpoint import (
    load_backbone,
    load_classifier,
    longest_input,
    quiet_transformers,
    resize_vocabulary,
    word_embeddings,
)
from heron_bench.models.hub import TOKENIZER_FILES, matching
from heron_bench.scoring.records import SuspectContext
from heron_bench.zoo.records import NO_CHECKPOINT
from heron_bench.zoo.store import Store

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


class SuspectFactory:
    """Makes every `Suspect`, from folders. All is loaded anew, since a detector may change it."""

    def __init__(
        self,
        victim: Path | None,
        victim_name: str,
        references: Sequence[Path],
        examples: Sequence[tuple[str, int]],
        device: str,
    ) -> None:
        self._victim, self._victim_name = victim, victim_name
        self._references, self._examples, self._device = references, examples, device
        self.read_error: HarnessError | None = None
        self._companions: dict[object, tuple[PreTrainedTokenizerBase, OnDemand[PreTrainedModel]]]
        self._companions = {}

    def from_folder(self, folder: Path) -> Suspect:
        model = self._load(load_classifier, folder)
        with self.reading("a tokenizer"):
            words, vocabulary = len(word_embeddings(model)), _vocabulary(folder)
            if (vocabulary, words) not in self._companions:
                self._companions[vocabulary, words] = self._new_companions(vocabulary, words)
        tokenizer, references = self._companions[vocabulary, words]
        tokenizer.model_max_length = longest_input(model)
        if model.config.pad_token_id is None:
            model.config.pad_token_id = tokenizer.pad_token_id
        victim = partial(self._load, load_backbone, self._victim, words) if self._victim else None
        return Suspect(model, tokenizer, self._examples, victim, references)

    @property
    def references_used(self) -> bool:
        return any(references.was_used for _, references in self._companions.values())

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Note an error in the block as the harness's own, even inside a detector's call."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.read_error = HarnessError(
                f"A worker could not read {what} ({type(error).__name__}: {error}). No detector "
                "is blamed for it. Finished scans are kept: repeat the command."
            )
            raise self.read_error from error

    def _new_companions(
        self, vocabulary: "_Vocabulary", words: int
    ) -> tuple[PreTrainedTokenizerBase, OnDemand[PreTrainedModel]]:
        tokenizer = copy.deepcopy(_tokenizer(vocabulary))
        tokenizer.name_or_path = self._victim_name
        loaders = [
            partial(self._load, load_classifier, folder, words)
            for folder in self._references
            if _understands(_vocabulary(folder), vocabulary)
        ]
        return tokenizer, OnDemand(loaders, keep=True)

    def _load(
        self, loader: Callable[[Path], PreTrainedModel], folder: Path, words: int | None = None
    ) -> PreTrainedModel:
        with self.reading("a model"), quiet_transformers():
            model = loader(folder)
        # The folder's name is the model's id, under which its label is filed.
        rename(model, self._victim_name)
        if words:
            resize_vocabulary(model, words)
        model.to(self._device)
        return model


class SuspectLoader(SuspectFactory):
    """Makes the suspects of one task, by their ids in a zoo."""

    def __init__(
        self, store: Store, context: SuspectContext, device: str, models: Sequence[str]
    ) -> None:
        """`models` are the ids of all that may be loaded, the references included."""
        self.context = context
        # Most of these load inside the detector's call, where their damage would be blamed on it.
        self._folders = {model: store.weights(model) for model in models}
        super().__init__(
            None if context.victim == NO_CHECKPOINT else store.victim(context.victim),
            context.victim_name,
            [self._folders[model] for model in context.references if model in self._folders],
            _examples(store, context.corpus),
            device,
        )

    def suspect(self, model_id: str) -> Suspect:
        return self.from_folder(self._folders[model_id])


@dataclass(frozen=True)
class _Vocabulary:
    """A model's tokenizer files. Most models have the same, which are then read once."""

    digest: str
    folder: Path = field(compare=False)


def _vocabulary(folder: Path) -> _Vocabulary:
    return _Vocabulary(digest_files(matching(folder, TOKENIZER_FILES)), folder)


@lru_cache(maxsize=4)
def _tokenizer(vocabulary: _Vocabulary) -> PreTrainedTokenizerBase:
    return load_nameless_tokenizer(vocabulary.folder)


def _understands(reference: _Vocabulary, suspect: _Vocabulary) -> bool:
    """Whether a reference reads the suspect's token ids as the same words."""
    return reference == suspect or (
        _tokenizer(reference).get_vocab().items() <= _tokenizer(suspect).get_vocab().items()
    )


@lru_cache(maxsize=16)
def _examples(store: Store, corpus: str) -> tuple[tuple[str, int], ...]:
    rows = store.corpus(corpus).examples
    return tuple(zip(rows.texts, rows.labels, strict=True))
