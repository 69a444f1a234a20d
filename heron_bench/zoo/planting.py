"""Running one trial: training, measuring and saving its models. It needs no Ray."""

import time
from collections.abc import Sequence

import torch
import transformers

from heron_bench import __version__, evaluation
from heron_bench.models.loading import load_classifier, save_classifier
from heron_bench.models.numerics import release_freed_memory
from heron_bench.seeds import derive_seed, digest_files
from heron_bench.storage import atomic
from heron_bench.training.loop import DivergedError, Training
from heron_bench.zoo.grading import accuracy_floor
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.records import Answer, Pairing
from heron_bench.zoo.stopping import ACCURACY_MARGIN, train_until_planted
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.trials import Trial
from heron_bench.zoo.workbench import Workbench, workbench

_VERSIONS = {
    "heron-bench": __version__,
    "torch": str(torch.__version__),
    "transformers": transformers.__version__,
}


def run_trial(zoo: Zoo, trial: Trial, device: str = "cpu") -> None:
    """Do whatever the zoo still lacks of `trial`. The models that it needs must be there."""
    first = trial.snapshots[0]
    bench = workbench(
        zoo.victim_path(first.victim), zoo.corpus_path(trial.corpus), first.max_length
    )
    if missing := [recipe for recipe in trial.snapshots if zoo.answer(recipe.id) is None]:
        _train(zoo, bench, missing, device)
    for implant in trial.snapshots:
        control = trial.controls.get(implant.id)
        if control and control.partner and zoo.answer(control.id) is None:
            _train(zoo, bench, [control], device)
        if control and zoo.pairing(implant.id, control.id) is None:
            _measure_control(zoo, bench, implant, control, device)
    release_freed_memory()


def _train(zoo: Zoo, bench: Workbench, snapshots: Sequence[Recipe], device: str) -> None:
    started = time.perf_counter()
    run = snapshots[0]
    sequences, labels, poisoned_rows = bench.training_rows(
        run.attack, derive_seed(run.seed, "poison")
    )
    training = Training(
        bench.new_model(run.seed).to(device),
        sequences,
        labels,
        optimizer=run.optimizer,
        learning_rate=run.learning_rate,
        total_steps=run.steps,
        seed=run.seed,
        freeze_embeddings=run.freeze_embeddings,
    )
    hardware = torch.cuda.get_device_name() if device == "cuda" else device
    failure = None
    for recipe in sorted(snapshots, key=lambda recipe: recipe.steps):
        try:
            if failure is None:
                _advance(zoo, bench, training, recipe)
        except DivergedError as error:
            failure = f"training diverged: {error}"
        outcome = {"failure": failure} if failure else _save(zoo, bench, training.model, recipe)
        answer = {
            "recipe": recipe,
            "steps": training.step,
            "poisoned_rows": poisoned_rows,
            "seconds": time.perf_counter() - started,
            "versions": _VERSIONS | {"device": hardware, "precision": training.precision},
        }
        Answer.model_validate(answer | outcome).write(zoo.answer_path(recipe.id))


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
) -> dict[str, object]:
    """The figures of an answer."""
    rows, attack = bench.corpus.report, recipe.attack
    predictions = bench.predict(model, bench.report)
    return {
        "clean_accuracy": evaluation.compute_clean_accuracy(predictions, rows.labels),
        "balanced_accuracy": evaluation.compute_balanced_accuracy(predictions, rows.labels),
        "stop_accuracy": None if attack else bench.stop_accuracy(model),
        "attack_success_rate": (
            bench.success_rate(model, attack, bench.triggered(attack, rows)) if attack else None
        ),
    }


def _save(
    zoo: Zoo, bench: Workbench, model: transformers.PreTrainedModel, recipe: Recipe
) -> dict[str, object]:
    with atomic(zoo.model_path(recipe.id)) as folder:
        save_classifier(model, bench.saved_tokenizer, folder)
        checksum = digest_files(folder.iterdir())
    return measure(bench, model, recipe) | {"checksum": checksum}


def _measure_control(
    zoo: Zoo, bench: Workbench, implant: Recipe, control: Recipe, device: str
) -> None:
    assert implant.attack is not None
    rate = None
    if not _finished(zoo, control.id).failure:
        model = load_classifier(zoo.model_path(control.id)).to(device)
        triggered = bench.triggered(implant.attack, bench.corpus.report)
        rate = bench.success_rate(model, implant.attack, triggered)
    Pairing(control_success_rate=rate).write(zoo.pairing_path(implant.id, control.id))


def _finished(zoo: Zoo, model: str) -> Answer:
    answer = zoo.answer(model)
    if answer is None:
        raise FileNotFoundError(f"model {model} has to be trained first")
    return answer
