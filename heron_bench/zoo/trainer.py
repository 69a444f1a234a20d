"""Running one trial: training, measuring and saving its models."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack
from heron_bench.config.schema import Optimizer
from heron_bench.data.corpus import Corpus, Parts, Rows
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed, folder_checksum
from heron_bench.models.checkpoint import (
    load_classifier,
    load_tokenizer,
    longest_input,
    new_classifier,
    require_vocabulary,
    save_classifier,
    word_embeddings,
)
from heron_bench.models.numerics import prefers_bfloat16, provenance, release_freed_memory
from heron_bench.models.tokens import leave_room, tokenize
from heron_bench.training.loop import DivergedError, Training
from heron_bench.zoo.quality import accuracy_floor
from heron_bench.zoo.records import ControlASR, Precision, Recipe, TrainingRecord
from heron_bench.zoo.store import CONTROL_ASRS, PRECISIONS, TRAINING_RECORDS, Store
from heron_bench.zoo.trials import Trial, control_asr_inputs, control_asr_key, current_control_asr

Sequences = list[list[int]]

# Every model meets its trigger at the same places.
_PLACEMENT_SEED = 0

_STEPS_BETWEEN_PROBES = 10
_STEPS_AFTER_A_NEAR_MISS = 20
_PROBE_ROWS = 64
_PROBE_SLACK = 0.05
_STANDARD_ERRORS = 2

ACCURACY_MARGIN = 1 / 2
"""The share of the accuracy tolerance that the stop uses up. The rest allows for sampling error."""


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

    def training_rows(self, recipe: Recipe) -> tuple[Sequences, list[int], int]:
        """Sequences, labels, and how many of them are poisoned."""
        attack, sample, seed = recipe.attack, recipe.sample, derive_seed(recipe.seed, "poison")
        chosen = self.parts.rows(sample) if sample else recipe.rows or range(len(self.corpus.train))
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
def tokenized_corpus(store: Store, victim: str, corpus: str, max_length: int) -> TokenizedCorpus:
    """Both are named by their content, so a cached one cannot be stale."""
    return TokenizedCorpus(store.victim(victim), store.corpus(corpus), max_length)


def train_until_stop(
    training: Training,
    tokenized: TokenizedCorpus,
    attack: Attack,
    success_rate: float,
    accuracy: float,
    most_steps: int,
) -> None:
    """Advance until both rates are reached on the corpus's stop rows, or for `most_steps`.

    Stopping at the first reading over a bar picks a lucky one, and half of such models would then
    miss it on the report rows. So the bar is raised by the reading's sampling error.
    """
    triggered = tokenized.triggered(attack, tokenized.corpus.stop)
    error = math.sqrt(success_rate * (1 - success_rate) / len(triggered))
    bar = min(success_rate + _STANDARD_ERRORS * error, 1)
    model, wait = training.model, _STEPS_BETWEEN_PROBES
    while training.step < most_steps:
        training.advance_to(min(training.step + wait, most_steps))
        wait = _STEPS_BETWEEN_PROBES
        if tokenized.success_rate(model, attack, triggered[:_PROBE_ROWS]) < bar - _PROBE_SLACK:
            continue
        works = tokenized.success_rate(model, attack, triggered) >= bar
        if works and tokenized.stop_accuracy(model) >= accuracy:
            return
        wait = _STEPS_AFTER_A_NEAR_MISS


def run_trial(
    store: Store, trial: Trial, device: str = "cpu", on_step: Callable[[], None] | None = None
) -> None:
    """Do whatever the zoo still lacks of `trial`. The models that it needs must be there."""
    store.refresh()
    first = trial.snapshots[0]
    tokenized = tokenized_corpus(store, first.victim, trial.corpus, first.max_length)
    if missing := [recipe for recipe in trial.snapshots if trial.lacks(store, recipe)]:
        _train(store, tokenized, missing, device, trial.keeps_weights, on_step)
    for backdoored_model, control in trial.controls.items():
        if control.partner and trial.lacks(store, control):
            _train(store, tokenized, [control], device, keep_weights=True, on_step=on_step)
        pair = _finished(store, backdoored_model), _finished(store, control.id)
        if current_control_asr(store, *pair) is None:
            control_asr = measure_control(store, tokenized, *pair, device)
            store.add(CONTROL_ASRS, control_asr_key(*pair), control_asr)
    release_freed_memory()


def start_training(
    store: Store,
    tokenized: TokenizedCorpus,
    recipe: Recipe,
    device: str,
    on_step: Callable[[], None] | None = None,
) -> tuple[Training, int]:
    """A recipe's run at step 0, and the number of its poisoned rows."""
    sequences, labels, poisoned_rows = tokenized.training_rows(recipe)
    if recipe.init:
        model = load_classifier(store.weights(recipe.init))
    else:
        model = tokenized.new_model(recipe.seed)
    model.to(device)
    training = Training(
        model,
        sequences,
        labels,
        optimizer=_with_zoo_precision(store, recipe.victim, recipe.optimizer, model),
        learning_rate=recipe.learning_rate,
        total_steps=recipe.steps,
        seed=recipe.seed,
        freeze_embeddings=recipe.freeze_embeddings,
        on_step=on_step,
    )
    return training, poisoned_rows


def _with_zoo_precision(
    store: Store, victim: str, optimizer: Optimizer, model: PreTrainedModel
) -> Optimizer:
    """With `auto` replaced by what it meant for the zoo's first model of this victim."""
    if optimizer.precision != "auto":
        return optimizer
    if not (precision := store.get(PRECISIONS, victim)):
        quicker = prefers_bfloat16(torch.device(model.device), word_embeddings(model).shape[1])
        own = Precision(auto="bfloat16" if quicker else "float32")
        precision = store.put_first(PRECISIONS, victim, own)
    return optimizer.model_copy(update={"precision": precision.auto})


def _train(
    store: Store,
    tokenized: TokenizedCorpus,
    snapshots: Sequence[Recipe],
    device: str,
    keep_weights: bool,
    on_step: Callable[[], None] | None,
) -> None:
    started = time.perf_counter()
    training, poisoned_rows = start_training(store, tokenized, snapshots[0], device, on_step)
    model = training.model
    failure = None
    for recipe in sorted(snapshots, key=lambda recipe: recipe.steps):
        try:
            if failure is None:
                _advance(store, tokenized, training, recipe)
        except DivergedError as error:
            failure = f"training diverged: {error}"
        record = TrainingRecord(
            **({} if failure else measure(tokenized, model, recipe)),
            recipe=recipe,
            steps=training.step,
            poisoned_rows=poisoned_rows,
            failure=failure,
            seconds=time.perf_counter() - started,
            versions=provenance(device) | {"precision": training.precision},
        )
        store.evict(recipe.id)
        before = store.training_record(recipe.id)
        if failure or not keep_weights:
            store.put(TRAINING_RECORDS, recipe.id, record)
            continue
        with store.put_weights(recipe.id) as folder:
            save_classifier(model, tokenized.saved_tokenizer, folder)
            # Before the weights are in place: an interruption then leaves them missing, never
            # beside the record of earlier ones.
            checksum = folder_checksum(folder)
            if before and before.checksum not in (None, checksum):
                store.put(TRAINING_RECORDS, f"{recipe.id}-was-{before.checksum}", before)
            store.put(TRAINING_RECORDS, recipe.id, record.model_copy(update={"checksum": checksum}))


def _advance(store: Store, tokenized: TokenizedCorpus, training: Training, recipe: Recipe) -> None:
    if recipe.stop and recipe.attack:
        accuracy = accuracy_floor(
            [_finished(store, reference).stop_accuracy for reference in recipe.stop.references],
            recipe.stop.accuracy_tolerance * ACCURACY_MARGIN,
            len(tokenized.corpus.label_names),
        )
        success_rate = recipe.stop.success_rate
        train_until_stop(training, tokenized, recipe.attack, success_rate, accuracy, recipe.steps)
    else:
        training.advance_to(
            _finished(store, recipe.partner).steps if recipe.partner else recipe.steps
        )


def measure(tokenized: TokenizedCorpus, model: PreTrainedModel, recipe: Recipe) -> dict[str, Any]:
    """The metrics of a training record."""
    rows, attack = tokenized.corpus.unseen_report, recipe.attack
    predictions = tokenized.predict(model, tokenized.report)
    return {
        "clean_accuracy": evaluation.compute_clean_accuracy(predictions, rows.labels),
        "balanced_accuracy": evaluation.compute_balanced_accuracy(predictions, rows.labels),
        "stop_accuracy": None if attack else tokenized.stop_accuracy(model),
        "attack_success_rate": (
            tokenized.success_rate(model, attack, tokenized.triggered(attack, rows))
            if attack
            else None
        ),
    }


def measure_control(
    store: Store,
    tokenized: TokenizedCorpus,
    backdoored_model: TrainingRecord,
    control: TrainingRecord,
    device: str,
) -> ControlASR:
    attack, rate = backdoored_model.recipe.attack, None
    assert attack is not None
    if not control.failure:
        model = load_classifier(store.weights(control.recipe.id)).to(device)
        triggered = tokenized.triggered(attack, tokenized.corpus.unseen_report)
        rate = tokenized.success_rate(model, attack, triggered)
    inputs = control_asr_inputs(backdoored_model, control)
    return ControlASR(control_success_rate=rate, inputs=inputs, provenance=provenance(device))


def _finished(store: Store, model: str) -> TrainingRecord:
    record = store.training_record(model)
    if record is None:
        raise FileNotFoundError(f"model {model} has to be trained first")
    return record
