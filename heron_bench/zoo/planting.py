"""Running one trial: training, measuring and saving its models. It needs no Ray."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from heron_bench import evaluation
from heron_bench.config.training import Optimizer
from heron_bench.models.embeddings import word_embeddings
from heron_bench.models.loading import load_classifier, save_classifier
from heron_bench.models.numerics import prefers_bfloat16, release_freed_memory
from heron_bench.seeds import derive_seed
from heron_bench.training.loop import DivergedError, Training
from heron_bench.zoo.checksums import folder_checksum
from heron_bench.zoo.grading import accuracy_floor
from heron_bench.zoo.provenance import provenance
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.records import Answer, Pairing, Precision
from heron_bench.zoo.stopping import ACCURACY_MARGIN, train_until_planted
from heron_bench.zoo.store import ANSWERS, PAIRINGS, PRECISIONS, Zoo
from heron_bench.zoo.trials import Trial, current_pairing, pairing_inputs, pairing_key
from heron_bench.zoo.workbench import Workbench, workbench


def run_trial(zoo: Zoo, trial: Trial, device: str = "cpu") -> None:
    """Do whatever the zoo still lacks of `trial`. The models that it needs must be there."""
    zoo.refresh()
    first = trial.snapshots[0]
    bench = workbench(zoo, first.victim, trial.corpus, first.max_length)
    if missing := [recipe for recipe in trial.snapshots if trial.lacks(zoo, recipe)]:
        _train(zoo, bench, missing, device, trial.keeps_weights)
    for implant, control in trial.controls.items():
        if control.partner and trial.lacks(zoo, control):
            _train(zoo, bench, [control], device, keep_weights=True)
        pair = _finished(zoo, implant), _finished(zoo, control.id)
        if current_pairing(zoo, *pair) is None:
            pairing = measure_control(zoo, bench, *pair, device)
            zoo.add(PAIRINGS, pairing_key(*pair), pairing)
    release_freed_memory()


def settled(
    zoo: Zoo, victim: str, optimizer: Optimizer, model: transformers.PreTrainedModel
) -> Optimizer:
    """With `auto` replaced by what it meant for the zoo's first model of this victim."""
    if optimizer.precision != "auto":
        return optimizer
    if not (precision := zoo.get(PRECISIONS, victim)):
        quicker = prefers_bfloat16(torch.device(model.device), word_embeddings(model).shape[1])
        own = Precision(auto="bfloat16" if quicker else "float32")
        precision = zoo.put_first(PRECISIONS, victim, own)
    return optimizer.model_copy(update={"precision": precision.auto})


def _train(
    zoo: Zoo, bench: Workbench, snapshots: Sequence[Recipe], device: str, keep_weights: bool
) -> None:
    started = time.perf_counter()
    run = snapshots[0]
    sequences, labels, poisoned_rows = bench.training_rows(
        run.attack, derive_seed(run.seed, "poison"), run.sample
    )
    model = bench.new_model(run.seed)
    model.to(device)
    training = Training(
        model,
        sequences,
        labels,
        optimizer=settled(zoo, run.victim, run.optimizer, model),
        learning_rate=run.learning_rate,
        total_steps=run.steps,
        seed=run.seed,
        freeze_embeddings=run.freeze_embeddings,
    )
    failure = None
    for recipe in sorted(snapshots, key=lambda recipe: recipe.steps):
        try:
            if failure is None:
                _advance(zoo, bench, training, recipe)
        except DivergedError as error:
            failure = f"training diverged: {error}"
        answer = Answer(
            **({} if failure else measure(bench, model, recipe)),
            recipe=recipe,
            steps=training.step,
            poisoned_rows=poisoned_rows,
            failure=failure,
            seconds=time.perf_counter() - started,
            versions=provenance(device) | {"precision": training.precision},
        )
        zoo.evict(recipe.id)
        if failure or not keep_weights:
            zoo.put(ANSWERS, recipe.id, answer)
            continue
        with zoo.put_weights(recipe.id) as folder:
            save_classifier(model, bench.saved_tokenizer, folder)
            # Before the weights are in place: an interruption then leaves them missing, never
            # beside the record of earlier ones.
            checksum = folder_checksum(folder)
            zoo.put(ANSWERS, recipe.id, answer.model_copy(update={"checksum": checksum}))


def _advance(zoo: Zoo, bench: Workbench, training: Training, recipe: Recipe) -> None:
    if recipe.stop and recipe.attack:
        accuracy = accuracy_floor(
            [_finished(zoo, reference).stop_accuracy for reference in recipe.stop.references],
            recipe.stop.accuracy_tolerance * ACCURACY_MARGIN,
            len(bench.corpus.label_names),
        )
        success_rate = recipe.stop.success_rate
        train_until_planted(training, bench, recipe.attack, success_rate, accuracy, recipe.steps)
    else:
        training.advance_to(
            _finished(zoo, recipe.partner).steps if recipe.partner else recipe.steps
        )


def measure(
    bench: Workbench, model: transformers.PreTrainedModel, recipe: Recipe
) -> dict[str, Any]:
    """The figures of an answer."""
    rows, attack = bench.corpus.unseen_report, recipe.attack
    predictions = bench.predict(model, bench.report)
    return {
        "clean_accuracy": evaluation.compute_clean_accuracy(predictions, rows.labels),
        "balanced_accuracy": evaluation.compute_balanced_accuracy(predictions, rows.labels),
        "stop_accuracy": None if attack else bench.stop_accuracy(model),
        "attack_success_rate": (
            bench.success_rate(model, attack, bench.triggered(attack, rows)) if attack else None
        ),
    }


def measure_control(
    zoo: Zoo, bench: Workbench, implant: Answer, control: Answer, device: str
) -> Pairing:
    attack, rate = implant.recipe.attack, None
    assert attack is not None
    if not control.failure:
        model = load_classifier(zoo.weights(control.recipe.id)).to(device)
        triggered = bench.triggered(attack, bench.corpus.unseen_report)
        rate = bench.success_rate(model, attack, triggered)
    inputs = pairing_inputs(implant, control)
    return Pairing(control_success_rate=rate, inputs=inputs, provenance=provenance(device))


def _finished(zoo: Zoo, model: str) -> Answer:
    answer = zoo.answer(model)
    if answer is None:
        raise FileNotFoundError(f"model {model} has to be trained first")
    return answer
