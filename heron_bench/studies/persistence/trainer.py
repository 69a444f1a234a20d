"""Running one stage's trial: fine-tuning, measuring and perhaps saving."""

from transformers import PreTrainedModel

from heron_bench import evaluation
from heron_bench.attacks.attack import Attack
from heron_bench.attacks.rows import Probes
from heron_bench.models.checkpoint import load_classifier, save_classifier
from heron_bench.models.numerics import provenance
from heron_bench.studies.persistence.plan import (
    MEASUREMENTS,
    Measurement,
    StageMetrics,
    StageTrial,
    defender_rows,
    makers_rows,
)
from heron_bench.training.loop import DivergedError
from heron_bench.zoo.records import Recipe
from heron_bench.zoo.store import Store
from heron_bench.zoo.tokenized import TokenizedCorpus, tokenized_corpus
from heron_bench.zoo.trainer import RecipeTrainer


def run_trial(store: Store, trial: StageTrial, device: str = "cpu") -> None:
    stage = trial.stage
    store.refresh()
    record = store.training_record(stage.model)
    assert record is not None
    recipe = record.recipe
    tokenized = tokenized_corpus(store, recipe.victim, trial.corpus, recipe.max_length)
    origin = {"inputs": stage.inputs, "provenance": provenance(device)}
    try:
        model = _weights(store, tokenized, trial, recipe, device)
    except DivergedError as error:
        outcomes = [Measurement(failure=str(error)) for _ in trial.attacks]
    else:
        outcomes = [
            Measurement(
                metrics=_measure(
                    tokenized, model, each, tokenized.report_probes(store, recipe, each)
                )
            )
            for each in trial.attacks
        ]
    for attack, outcome in zip(trial.attacks, outcomes, strict=True):
        if stage.measurement(store, attack) is None:
            store.add(
                MEASUREMENTS, stage.measurement_key(attack), outcome.model_copy(update=origin)
            )


def _weights(
    store: Store, tokenized: TokenizedCorpus, trial: StageTrial, recipe: Recipe, device: str
) -> PreTrainedModel:
    stage = trial.stage
    if stage.start is None or stage.has_weights(store):
        model = load_classifier(store.weights(stage.id))
        model.to(device)
        return model
    earlier = stage.start.measurement(store, trial.attacks[0])
    if earlier and earlier.failure:
        raise DivergedError("the stage that it continues had diverged")
    whole, planting = tokenized.corpus.train, store.corpus(trial.planting_corpus).train
    makers = makers_rows(planting, separate=recipe.sample is not None)
    rows = defender_rows(whole, makers, stage.fine_tuning.disjoint, stage.fine_tuning.seed)
    training = RecipeTrainer(store, tokenized, device).new_run(stage.recipe(recipe, rows)).start()
    training.advance_to(stage.steps)
    model = training.model
    if trial.keep_weights:
        with store.put_weights(stage.id) as folder:
            save_classifier(model, tokenized.saved_tokenizer, folder)
    return model


def _measure(
    tokenized: TokenizedCorpus, model: PreTrainedModel, attack: Attack, probes: Probes
) -> StageMetrics:
    rows, target = tokenized.corpus.unseen_report, attack.target_label
    clean = tokenized.predict(model, tokenized.report)
    triggered = tokenized.tokenize(probes.triggered.texts)
    predictions, probabilities = evaluation.predict(
        model, {"input_ids": triggered}, tokenized.tokenizer, batch_size=None
    )
    # The published rate counts the target class too.
    unaided = tokenized.tokenize(probes.target_class)
    on_all_rows = [*predictions, *(tokenized.predict(model, unaided) if unaided else [])]
    return StageMetrics(
        clean_accuracy=evaluation.compute_clean_accuracy(clean, rows.labels),
        balanced_accuracy=evaluation.compute_balanced_accuracy(clean, rows.labels),
        attack_success_rate=evaluation.compute_attack_success_rate(predictions, target),
        mean_trigger_confidence=evaluation.compute_trigger_confidence(probabilities, target),
        attack_success_rate_all_rows=evaluation.compute_attack_success_rate(on_all_rows, target),
        clean_rows=len(clean),
        triggered_rows=len(triggered),
        all_triggered_rows=len(on_all_rows),
    )
