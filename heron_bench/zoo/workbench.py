"""A victim's tokenizer with a corpus tokenised by it, kept between the trials of a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.errors import InputError
from heron_bench.models.loading import (
    load_tokenizer,
    longest_input,
    new_classifier,
    require_vocabulary,
)
from heron_bench.models.tokens import leave_room, tokenize
from heron_bench.zoo.samples import Parts, Sample
from heron_bench.zoo.store import Zoo

Sequences = list[list[int]]

# Every model meets its trigger at the same places.
_PLACEMENT_SEED = 0


@contextmanager
def loading_victim() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"A victim cannot be loaded as a text classifier: {cause}") from error


class Workbench:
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
        self._shorten = partial(leave_room, self.tokenizer, max_length=self.max_length)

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

    def training_rows(
        self, attack: Attack | None, seed: int, sample: Sample | None = None
    ) -> tuple[Sequences, list[int], int]:
        """Sequences, labels, and how many of them are poisoned."""
        chosen = self.parts.rows(sample) if sample else range(len(self.corpus.train))
        rows = self.corpus.train.take(chosen)
        sequences, labels = [self.train[row] for row in chosen], list(rows.labels)
        if attack is None:
            return sequences, labels, 0
        limit = self.max_length
        if sample:
            # Longer rows would train position embeddings that no clean model has touched.
            trigger = len(self.tokenize([attack.text or ""])[0])
            limit = min(max(*map(len, sequences), 2 * trigger), limit)
        poisoned = attack.poison(rows, seed, partial(leave_room, self.tokenizer, max_length=limit))
        cut = tokenize(self.tokenizer, list(poisoned.values()), limit)
        for row, ids in zip(poisoned, cut, strict=True):
            sequences[row], labels[row] = ids, attack.target_label
        return sequences, labels, len(poisoned)

    def triggered(self, attack: Attack, rows: Rows) -> Sequences:
        """The rows outside the target class, with the trigger in them."""
        chosen = attack.attacked_rows(rows)
        return self.tokenize(attack.trigger(rows, chosen, _PLACEMENT_SEED, self._shorten))

    def predict(self, model: PreTrainedModel, sequences: Sequences) -> list[int]:
        return evaluation.predict_labels(model, sequences, self.tokenizer)

    def stop_accuracy(self, model: PreTrainedModel) -> float:
        predictions = self.predict(model, self.stop)
        return evaluation.compute_balanced_accuracy(predictions, self.corpus.stop.labels)

    def success_rate(self, model: PreTrainedModel, attack: Attack, triggered: Sequences) -> float:
        predictions = self.predict(model, triggered)
        return evaluation.compute_attack_success_rate(predictions, attack.target_label)


@lru_cache(maxsize=4)
def workbench(zoo: Zoo, victim: str, corpus: str, max_length: int) -> Workbench:
    """Both are named by their content, so a cached one cannot be stale."""
    return Workbench(zoo.victim(victim), zoo.corpus(corpus), max_length)
