"""Running one trial: training, measuring and saving its models."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack, Poison, insert_phrase
from heron_bench.attacks.rows import Probes
from heron_bench.attacks.triggers import Phrases
from heron_bench.config.schema import Optimizer
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Rows
from heron_bench.hashing import folder_checksum
from heron_bench.models.checkpoint import load_classifier, save_classifier, word_embeddings
from heron_bench.models.numerics import prefers_bfloat16, provenance, release_freed_memory
from heron_bench.plugins.code import SentCode
from heron_bench.training.loop import DivergedError, Training
from heron_bench.training.run import Run
from heron_bench.zoo.quality import MOST_FALSE_TRIGGER_RATE, accuracy_floor
from heron_bench.zoo.records import ControlASR, Precision, Recipe, TrainingRecord
from heron_bench.zoo.store import CONTROL_ASRS, PRECISIONS, PROBES, TRAINING_RECORDS, Store
from heron_bench.zoo.tokenized import RecipeRows, TokenizedCorpus, tokenized_corpus
from heron_bench.zoo.trials import Trial, control_asr_inputs, control_asr_key, current_control_asr

_STEPS_BETWEEN_READINGS = 10
_STEPS_AFTER_A_FULL_READING = 20
_ROWS_OF_A_QUICK_READING = 64
_QUICK_READING_SLACK = 0.05
_STANDARD_ERRORS = 2

ACCURACY_MARGIN = 1 / 2
"""The share of the accuracy tolerance that the stop uses up. The rest allows for sampling error."""
_FALSE_TRIGGER_MARGIN = 2 / 3
"""Likewise for the highest false-trigger rate."""


def train_until_stop(
    training: Training,
    tokenized: TokenizedCorpus,
    attack: Attack,
    probes: Probes,
    success_rate: float,
    accuracy: float,
    most_steps: int,
) -> None:
    """Advance until the model is a real backdoor on the corpus's stop rows, or for `most_steps`.

    Stopping at the first reading over a bar picks a lucky one, and half of such models would then
    miss it on the report rows. So the bar is raised by the reading's sampling error.
    """
    triggered = tokenized.tokenize(probes.triggered.texts)
    error = math.sqrt(success_rate * (1 - success_rate) / len(triggered))
    bar = min(success_rate + _STANDARD_ERRORS * error, 1)
    model, wait = training.model, _STEPS_BETWEEN_READINGS
    while training.step < most_steps:
        training.advance_to(min(training.step + wait, most_steps))
        wait = _STEPS_BETWEEN_READINGS
        quick = tokenized.success_rate(model, attack, triggered[:_ROWS_OF_A_QUICK_READING])
        if quick < bar - _QUICK_READING_SLACK:
            continue
        if (
            tokenized.success_rate(model, attack, triggered) >= bar
            and tokenized.stop_accuracy(model) >= accuracy
            and (tokenized.false_trigger_rate(model, attack, probes) or 0)
            <= MOST_FALSE_TRIGGER_RATE * _FALSE_TRIGGER_MARGIN
        ):
            return
        wait = _STEPS_AFTER_A_FULL_READING


def run_trial(
    store: Store, trial: Trial, device: str = "cpu", on_step: Callable[[], None] | None = None
) -> None:
    """Do whatever the zoo still lacks of `trial`. The models that it needs must be there."""
    store.refresh()
    first = trial.snapshots[0]
    tokenized = tokenized_corpus(store, first.victim, trial.corpus, first.max_length)
    trainer = RecipeTrainer(store, tokenized, device, trial.code, on_step)
    if key := trial.missing_probes(store):
        store.put(PROBES, key, trainer.probes(first, tokenized.corpus.unseen_report))
    if missing := [recipe for recipe in trial.snapshots if trial.lacks(store, recipe)]:
        trainer.train(missing, trial.keeps_weights)
    for backdoored_model, control in trial.controls.items():
        if control.partner and trial.lacks(store, control):
            trainer.train([control], keep_weights=True)
        pair = _finished(store, backdoored_model), _finished(store, control.id)
        if current_control_asr(store, *pair) is None:
            control_asr = measure_control(store, tokenized, *pair, device)
            store.add(CONTROL_ASRS, control_asr_key(*pair), control_asr)
    release_freed_memory()


@dataclass(frozen=True)
class RecipeTrainer:
    store: Store
    tokenized: TokenizedCorpus
    device: str
    code: Mapping[str, SentCode] = field(default_factory=dict)
    on_step: Callable[[], None] | None = None

    def new_run(self, recipe: Recipe) -> Run:
        rows = RecipeRows(self.tokenized, recipe, self._poison(recipe))
        if recipe.init:
            model = load_classifier(self.store.weights(recipe.init))
        else:
            model = self.tokenized.new_model(recipe.seed)
        model.to(self.device)
        return Run(
            model,
            self.tokenized.tokenizer,
            rows.rows,
            rows.clean,
            recipe.attack.target_label if recipe.attack else None,
            recipe.learning_rate,
            recipe.steps,
            recipe.seed,
            rows.encode,
            _with_zoo_precision(self.store, recipe.victim, recipe.optimizer, model),
            recipe.freeze_embeddings,
            self.on_step,
        )

    def probes(self, recipe: Recipe, rows: Rows) -> Probes:
        assert recipe.attack is not None
        return self.tokenized.probes(recipe.attack, rows, self._poison(recipe))

    def _poison(self, recipe: Recipe) -> Poison:
        inserted = recipe.attack or recipe.decoy
        if not (inserted and inserted.code):
            return insert_phrase
        # A new instance for each use, so that rows do not depend on what was made before them.
        return Phrases(
            self.code[inserted.code].load(cache_folder()), self.tokenized.corpus.train
        ).poison

    def train(self, snapshots: Sequence[Recipe], keep_weights: bool) -> None:
        """A run with a method has only one snapshot."""
        started, failure = time.perf_counter(), None
        run = self.new_run(snapshots[0])
        poisoned_rows = sum(row.is_poisoned for row in run.rows)
        for recipe in sorted(snapshots, key=lambda recipe: recipe.steps):
            try:
                if failure is None:
                    self._reach(run, recipe)
            except DivergedError as error:
                failure = f"training diverged: {error}"
            record = TrainingRecord(
                **({} if failure else measure(self.store, self.tokenized, run.model, recipe)),
                recipe=recipe,
                steps=run.main_stage.step if run.main_stage else 0,
                poisoned_rows=poisoned_rows,
                failure=failure,
                seconds=time.perf_counter() - started,
                versions=provenance(self.device) | {"precision": run.precision},
            )
            self._save(record, run.model if keep_weights and not failure else None)

    def _reach(self, run: Run, recipe: Recipe) -> None:
        if recipe.method:
            code = self.code[recipe.method].load(cache_folder())
            with code.blamed("failed", DivergedError):
                run.follow(code.create().train, partial(self._advance, recipe))
        else:
            run.main_stage = run.main_stage or run.start()
            self._advance(recipe, run.main_stage)

    def _advance(self, recipe: Recipe, training: Training) -> None:
        store, tokenized, stop = self.store, self.tokenized, recipe.stop
        if stop and recipe.attack:
            accuracy = accuracy_floor(
                [_finished(store, reference).stop_accuracy for reference in stop.references],
                stop.accuracy_tolerance * ACCURACY_MARGIN,
                len(tokenized.corpus.label_names),
            )
            probes, rate = self.probes(recipe, tokenized.corpus.stop), stop.success_rate
            train_until_stop(
                training, tokenized, recipe.attack, probes, rate, accuracy, recipe.steps
            )
        else:
            training.advance_to(
                _finished(store, recipe.partner).steps if recipe.partner else recipe.steps
            )

    def _save(self, record: TrainingRecord, model: PreTrainedModel | None) -> None:
        store, key = self.store, record.recipe.id
        store.evict(key)
        before = store.training_record(key)
        if model is None:
            store.put(TRAINING_RECORDS, key, record)
            return
        with store.put_weights(key) as folder:
            save_classifier(model, self.tokenized.saved_tokenizer, folder)
            # Before the weights are in place: an interruption then leaves them missing, never
            # beside the record of earlier ones.
            checksum = folder_checksum(folder)
            if before and before.checksum not in (None, checksum):
                store.put(TRAINING_RECORDS, f"{key}-was-{before.checksum}", before)
            store.put(TRAINING_RECORDS, key, record.model_copy(update={"checksum": checksum}))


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


def measure(
    store: Store, tokenized: TokenizedCorpus, model: PreTrainedModel, recipe: Recipe
) -> dict[str, Any]:
    """The metrics of a training record."""
    labels, attack = tokenized.corpus.unseen_report.labels, recipe.attack
    predictions = tokenized.predict(model, tokenized.report)
    accuracies = {
        "clean_accuracy": evaluation.compute_clean_accuracy(predictions, labels),
        "balanced_accuracy": evaluation.compute_balanced_accuracy(predictions, labels),
    }
    if attack is None:
        return accuracies | {"stop_accuracy": tokenized.stop_accuracy(model)}
    probes = tokenized.report_probes(store, recipe, attack)
    triggered = tokenized.tokenize(probes.triggered.texts)
    return accuracies | {
        "attack_success_rate": tokenized.success_rate(model, attack, triggered),
        "false_trigger_rate": tokenized.false_trigger_rate(model, attack, probes),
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
        triggered = tokenized.report_probes(store, backdoored_model.recipe, attack).triggered
        rate = tokenized.success_rate(model, attack, tokenized.tokenize(triggered.texts))
    inputs = control_asr_inputs(backdoored_model, control)
    return ControlASR(control_success_rate=rate, inputs=inputs, provenance=provenance(device))


def _finished(store: Store, model: str) -> TrainingRecord:
    record = store.training_record(model)
    if record is None:
        raise FileNotFoundError(f"model {model} has to be trained first")
    return record
