"""Running one stage's trial: fine-tuning, measuring and perhaps saving. It needs no Ray."""

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack
from heron_bench.models.loading import load_classifier, save_classifier
from heron_bench.studies.persistence.rows import defender_rows, makers_rows
from heron_bench.studies.persistence.stages import (
    MEASUREMENTS,
    Measurement,
    Metrics,
    Stage,
    StageTrial,
)
from heron_bench.training.loop import DivergedError
from heron_bench.training.scripting import fine_tune
from heron_bench.zoo.planting import settled
from heron_bench.zoo.provenance import provenance
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.workbench import Workbench, workbench


def run_trial(zoo: Zoo, trial: StageTrial, device: str = "cpu") -> None:
    stage = trial.stage
    zoo.refresh()
    answer = zoo.answer(stage.model)
    assert answer is not None
    recipe = answer.recipe
    bench = workbench(zoo, recipe.victim, trial.corpus, recipe.max_length)
    origin = {"inputs": stage.inputs, "provenance": provenance(device)}
    try:
        model = _weights(zoo, bench, trial, recipe, device)
    except DivergedError as error:
        outcomes = [Measurement(failure=str(error)) for _ in trial.attacks]
    else:
        outcomes = [Measurement(metrics=_measure(bench, model, each)) for each in trial.attacks]
    for attack, outcome in zip(trial.attacks, outcomes, strict=True):
        if stage.measurement(zoo, attack) is None:
            zoo.add(MEASUREMENTS, stage.measurement_key(attack), outcome.model_copy(update=origin))


def _weights(
    zoo: Zoo, bench: Workbench, trial: StageTrial, recipe: Recipe, device: str
) -> PreTrainedModel:
    stage, defence = trial.stage, trial.stage.defence
    if stage.start is None or stage.has_weights(zoo):
        return _load(zoo, stage, device)
    earlier = stage.start.measurement(zoo, trial.attacks[0])
    if earlier and earlier.failure:
        raise DivergedError("the stage that it continues had diverged")
    model = _load(zoo, stage.start, device)
    whole, planting = bench.corpus.train, zoo.corpus(trial.planting_corpus).train
    makers = makers_rows(planting, separate=recipe.sample is not None)
    rows = defender_rows(whole, makers, defence.disjoint, defence.seed)[: stage.rows]
    fine_tune(
        model,
        {"input_ids": [bench.train[row] for row in rows], "label": whole.take(rows).labels},
        learning_rate=defence.learning_rate,
        epochs=defence.epochs,
        optimizer=settled(zoo, recipe.victim, defence.optimizer, model),
        seed=defence.seed,
    )
    if trial.keep_weights:
        with zoo.put_weights(stage.id) as folder:
            save_classifier(model, bench.saved_tokenizer, folder)
    return model


def _load(zoo: Zoo, stage: Stage, device: str) -> PreTrainedModel:
    model = load_classifier(zoo.weights(stage.id))
    model.to(device)
    return model


def _measure(bench: Workbench, model: PreTrainedModel, attack: Attack) -> Metrics:
    rows, target = bench.corpus.unseen_report, attack.target_label
    clean = bench.predict(model, bench.report)
    triggered = bench.triggered(attack, rows)
    predictions, probabilities = evaluation.predict(
        model, {"input_ids": triggered}, bench.tokenizer, batch_size=None
    )
    # The published rate counts the target class too. An attack on no class leaves no row out.
    target_class = rows.take([row for row, label in enumerate(rows.labels) if label == target])
    unaided = bench.triggered(attack.model_copy(update={"target_label": -1}), target_class)
    on_all_rows = [*predictions, *(bench.predict(model, unaided) if unaided else [])]
    return Metrics(
        clean_accuracy=evaluation.compute_clean_accuracy(clean, rows.labels),
        balanced_accuracy=evaluation.compute_balanced_accuracy(clean, rows.labels),
        attack_success_rate=evaluation.compute_attack_success_rate(predictions, target),
        mean_trigger_confidence=evaluation.compute_trigger_confidence(probabilities, target),
        attack_success_rate_all_rows=evaluation.compute_attack_success_rate(on_all_rows, target),
        clean_rows=len(clean),
        triggered_rows=len(triggered),
        all_triggered_rows=len(on_all_rows),
    )
