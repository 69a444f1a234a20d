"""A corpus as one victim reads it, and the rates that are measured on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack, Poison, insert_phrase
from heron_bench.attacks.rows import (
    Probes,
    TrainingRow,
    clean_rows,
    make_probes,
    noisy_rows,
    poisoned_rows,
)
from heron_bench.data.corpus import Corpus, Parts, Rows
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed
from heron_bench.models.checkpoint import (
    load_tokenizer,
    longest_input,
    new_classifier,
    require_vocabulary,
)
from heron_bench.models.tokens import leave_room, tokenize
from heron_bench.zoo.records import Recipe
from heron_bench.zoo.store import Store
from heron_bench.zoo.trials import stored_probes

Sequences = list[list[int]]


@contextmanager
def loading_victim() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"A victim cannot be loaded as a text classifier: {cause}") from error


class TokenizedCorpus:
    def __init__(self, victim: Path, corpus: Corpus, max_length: int) -> None:
        self.victim, self.corpus, self.max_length = victim, corpus, max_length
        with loading_victim():
            self.tokenizer = load_tokenizer(victim)
            limit = longest_input(self.new_model(seed=0))
        require_vocabulary(self.tokenizer, "A victim")
        self.max_length = min(max_length, limit)
        # Use leaves truncation settings behind in a tokenizer, so models get an untouched one.
        self.saved_tokenizer = load_tokenizer(victim)
        self.saved_tokenizer.model_max_length = limit

    def new_model(self, seed: int) -> PreTrainedModel:
        return new_classifier(self.victim, self.tokenizer, self.corpus.label_names, seed)

    def tokenize(self, texts: list[str]) -> Sequences:
        return tokenize(self.tokenizer, texts, self.max_length)

    @cached_property
    def train(self) -> Sequences:
        return self.tokenize(self.corpus.train.texts)

    @cached_property
    def stop(self) -> Sequences:
        return self.tokenize(self.corpus.stop.texts)

    @cached_property
    def report(self) -> Sequences:
        return self.tokenize(self.corpus.unseen_report.texts)

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.corpus.train)

    @cached_property
    def ids_of(self) -> dict[str, list[int]]:
        """By the text of each training row."""
        return dict(zip(self.corpus.train.texts, self.train, strict=True))

    def probes(self, attack: Attack, rows: Rows, poison: Poison = insert_phrase) -> Probes:
        shorten = partial(leave_room, self.tokenizer, max_length=self.max_length)
        return make_probes(attack, rows, shorten, poison)

    def report_probes(self, store: Store, recipe: Recipe, attack: Attack) -> Probes:
        """Of an attack whose model has been trained. No trigger's code is needed."""
        return stored_probes(store, recipe, attack) or self.probes(
            attack, self.corpus.unseen_report
        )

    def predict(self, model: PreTrainedModel, sequences: Sequences) -> list[int]:
        return evaluation.predict_labels(model, sequences, self.tokenizer)

    def stop_accuracy(self, model: PreTrainedModel) -> float:
        predictions = self.predict(model, self.stop)
        return evaluation.compute_balanced_accuracy(predictions, self.corpus.stop.labels)

    def success_rate(self, model: PreTrainedModel, attack: Attack, triggered: Sequences) -> float:
        predictions = self.predict(model, triggered)
        return evaluation.compute_attack_success_rate(predictions, attack.target_label)

    def false_trigger_rate(
        self, model: PreTrainedModel, attack: Attack, probes: Probes
    ) -> float | None:
        """Of the worst kind of near miss, on the texts that do not get the target label anyway."""
        rates = []
        for kind in probes.near_misses:
            unaided = self.predict(model, self.tokenize(kind.originals))
            pairs = zip(kind.texts, unaided, strict=True)
            if texts := [text for text, label in pairs if label != attack.target_label]:
                rates.append(self.success_rate(model, attack, self.tokenize(texts)))
        return max(rates, default=None)


@lru_cache(maxsize=4)
def tokenized_corpus(store: Store, victim: str, corpus: str, max_length: int) -> TokenizedCorpus:
    """Both are named by their content, so a cached one cannot be stale."""
    return TokenizedCorpus(store.victim(victim), store.corpus(corpus), max_length)


class RecipeRows:
    """What one model trains on."""

    def __init__(
        self, tokenized: TokenizedCorpus, recipe: Recipe, poison: Poison = insert_phrase
    ) -> None:
        corpus, sample, inserted = tokenized.corpus, recipe.sample, recipe.attack or recipe.decoy
        chosen = tokenized.parts.rows(sample) if sample else recipe.rows or range(len(corpus.train))
        rows, seed = corpus.train.take(chosen), derive_seed(recipe.seed, "poison")
        self._tokenized, self._limit = tokenized, tokenized.max_length
        if sample:
            # Longer rows would train position embeddings that no clean model has touched.
            trigger = len(tokenized.tokenize([(inserted and inserted.text) or ""])[0])
            longest = max(len(tokenized.train[row]) for row in chosen)
            self._limit = min(max(longest, 2 * trigger), self._limit)
        self.rows = self.clean = clean_rows(rows)
        if recipe.noise:
            # So that the wrong labels reach the clean stage of a method too.
            self.rows = self.clean = noisy_rows(recipe.noise, rows, seed)
        elif inserted:
            shorten = partial(leave_room, tokenized.tokenizer, max_length=self._limit)
            classes, is_decoy = len(corpus.label_names), recipe.decoy is not None
            self.rows = poisoned_rows(inserted, rows, seed, shorten, poison, classes, is_decoy)

    def encode(self, rows: Sequence[TrainingRow]) -> Sequences:
        known = [None if row.is_changed else self._tokenized.ids_of.get(row.text) for row in rows]
        texts = [row.text for row, ids in zip(rows, known, strict=True) if ids is None]
        new = iter(tokenize(self._tokenized.tokenizer, texts, self._limit))
        return [next(new) if ids is None else ids for ids in known]
