"""What a build would cost, from a few timed steps on this machine."""

import time
from collections import defaultdict
from dataclasses import dataclass

import joblib
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from heron_bench.data.corpus import Corpus
from heron_bench.models.checkpoint import load_tokenizer, longest_input
from heron_bench.models.numerics import best_device, keep_freed_memory
from heron_bench.models.tokens import tokenize
from heron_bench.training.loop import Training
from heron_bench.zoo.plan import BuildPlan
from heron_bench.zoo.records import Recipe
from heron_bench.zoo.store import Store
from heron_bench.zoo.tokenized import loading_victim
from heron_bench.zoo.trials import steps_to_train
from heron_bench.zoo.victims import Victim

_SECONDS_TO_TIME = 1.5
# Evaluating a batch takes about a third of training on it.
_EVALUATION_COST = 1 / 3


@dataclass(frozen=True)
class Cost:
    victim: str
    dataset: str
    models: int
    missing: int
    steps: int
    """At most, since runs may stop early."""
    bytes: int
    seconds: float
    """For one worker."""


def estimate(
    plan: BuildPlan, store: Store, cpus_per_task: float, gpus_per_task: float | None = None
) -> tuple[list[Cost], int, str]:
    """Each group's cost, how many workers this machine has, and the device that was timed."""
    device = "cpu" if gpus_per_task == 0 else best_device()
    torch.set_num_threads(max(int(cpus_per_task), 1))
    keep_freed_memory()
    planned: dict[object, list[Recipe]] = defaultdict(list)
    missing: dict[object, list[Recipe]] = defaultdict(list)
    for trial in plan.trials:
        group = trial.grid_point["victim"], trial.grid_point["dataset"]
        planned[group] += trial.recipes
        missing[group] += trial.missing(store)
    costs = []
    for victim in plan.victims:
        for dataset, corpus in plan.corpora.items():
            recipes = missing[victim.name, dataset]
            size, step_seconds = _probe(victim, corpus, recipes[0], device) if recipes else (0, 0)
            steps = steps_to_train(recipes)
            batches = sum(2 * len(corpus.report) / r.optimizer.batch_size for r in recipes)
            seconds = step_seconds * (steps + _EVALUATION_COST * batches)
            total = len(planned[victim.name, dataset])
            costs.append(
                Cost(victim.name, dataset, total, len(recipes), steps, size * len(recipes), seconds)
            )
    # Tasks that share a CPU or a GPU are counted as one worker, since they also share its time.
    workers = max(int(joblib.cpu_count() // max(cpus_per_task, 1)), 1)
    if device == "cuda":
        workers = min(workers, torch.cuda.device_count())
    return costs, workers, device


def _probe(victim: Victim, corpus: Corpus, recipe: Recipe, device: str) -> tuple[int, float]:
    """A model's bytes and its seconds a step. Random weights take as long as real ones."""
    with loading_victim():
        tokenizer = load_tokenizer(victim.folder)
        config = AutoConfig.from_pretrained(
            victim.folder,
            trust_remote_code=False,
            num_labels=len(corpus.label_names),
            pad_token_id=tokenizer.pad_token_id,
        )
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32).to(
            device
        )
    sequences = tokenize(
        tokenizer, corpus.train.texts, min(recipe.max_length, longest_input(model))
    )
    training = Training(
        model,
        sequences,
        corpus.train.labels,
        optimizer=recipe.optimizer,
        learning_rate=1e-6,
        total_steps=recipe.steps,
        seed=0,
    )
    seconds = 0.0
    for budget in _SECONDS_TO_TIME / 3, _SECONDS_TO_TIME:  # The first round warms up.
        first, started = training.step, time.perf_counter()
        stride = max(1, min(int(0.2 / seconds), 10)) if seconds else 1
        while (elapsed := time.perf_counter() - started) < budget:
            training.advance_to(training.step + stride)
        seconds = elapsed / (training.step - first)
    return 4 * model.num_parameters(), seconds
