"""`zoo build` on a grid, against Ray Tune with one Trainer run for each of the same models.

Both sides are timed as whole commands, and train, measure and save every model. The baseline
reuses its actors, runs in bfloat16, and is handed its corpus ready.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plain_trainer
import timing
import yaml

from heron_bench.config.file import load_benchmark
from heron_bench.executors.cluster import RayExecutor
from heron_bench.models.numerics import keep_freed_memory
from heron_bench.models.opener import weights_size
from heron_bench.zoo.plan import plan_zoo
from heron_bench.zoo.store import Store
from heron_bench.zoo.tokenized import RecipeRows, tokenized_corpus


def train_one(config: dict, folder: Path, points: list) -> dict[str, float]:
    keep_freed_memory()
    zoo, (corpus, recipe) = Store(folder / "zoo"), points[config["index"]]
    tokenized = tokenized_corpus(zoo, recipe.victim, corpus, recipe.max_length)
    own = RecipeRows(tokenized, recipe)
    sequences, labels = own.encode(own.rows), [row.label for row in own.rows]
    runner = plain_trainer.trainer(
        tokenized.new_model(recipe.seed),
        tokenized.tokenizer,
        plain_trainer.rows(sequences, labels),
        folder / "baseline" / recipe.id,
        "bfloat16",
        learning_rate=recipe.learning_rate,
        max_steps=recipe.steps,
        seed=recipe.seed % 2**32,
    )
    runner.train()
    runner.save_model()

    def share_of(sequences, labels) -> float:
        logits = runner.predict([{"input_ids": ids} for ids in sequences]).predictions
        return float(np.mean(logits.argmax(1) == labels))

    figures = {"clean_accuracy": share_of(tokenized.report, tokenized.corpus.report.labels)}
    if attack := recipe.attack:
        triggered = tokenized.tokenize(
            tokenized.probes(attack, tokenized.corpus.report).triggered.texts
        )
        figures["attack_success_rate"] = share_of(triggered, attack.target_label)
    (folder / "baseline" / f"{recipe.id}.json").write_text(json.dumps(figures))
    return figures


def baseline(folder: Path, data_dir: Path | None, gpus: float | None) -> None:
    plan = plan_zoo(load_benchmark(folder / "grid.yaml"), Store(folder / "zoo"), data_dir)
    points = [(trial.corpus, recipe) for trial in plan.trials for recipe in trial.recipes]
    points.sort(key=lambda point: -point[1].steps)
    with RayExecutor(gpus_per_task=gpus) as session:
        share = session.start(Store(folder / "zoo"), weights_size(plan.victims[0].folder))
        from ray import cloudpickle, tune

        cloudpickle.register_pickle_by_value(plain_trainer)
        run = tune.with_parameters(train_one, folder=folder, points=points)
        results = tune.Tuner(
            tune.with_resources(run, {"cpu": share.cpus, "gpu": share.gpus}),
            param_space={"index": tune.grid_search(list(range(len(points))))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def compare(folder: Path) -> None:
    """What the two sides learned, model by model."""
    zoo, files = Store(folder / "zoo"), list((folder / "baseline").glob("*.json"))
    pairs = [
        (zoo.training_record(file.stem).model_dump(), json.loads(file.read_text()))
        for file in files
    ]
    for figure in "clean_accuracy", "attack_success_rate":
        both = [(a[figure], b[figure]) for a, b in pairs if figure in b]
        ours, theirs = map(statistics.fmean, zip(*both, strict=True))
        spread = statistics.stdev(a - b for a, b in both)
        print(
            f"{figure} of {len(both)} models: {ours:.1%} against Trainer's {theirs:.1%}; "
            f"a pair's difference has a standard deviation of {spread:.1%}"
        )


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[1e-4, 5e-4])
    parser.add_argument("--gpus-per-task", type=float, help="of the baseline; by default as ours")
    parser.add_argument("--baseline-in", type=Path, help="run the baseline alone, in this folder")
    arguments = parser.parse_args()
    if arguments.baseline_in:
        return baseline(arguments.baseline_in, arguments.data_dir, arguments.gpus_per_task)
    grid = {
        "poison_rate": [0.03, 0.05],
        "learning_rate": arguments.learning_rates,
        "epochs": [1, 2, 3],
    }
    benchmark = {
        "name": "grid",
        "datasets": [arguments.dataset],
        "victims": [str(timing.victim_folder(arguments.victim))],
        "triggers": ["word"],
        "intensities": {"sweep": grid},
        "references": 1,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "grid.yaml").write_text(yaml.safe_dump(benchmark))
        data = ["--data-dir", arguments.data_dir] if arguments.data_dir else []
        build = "zoo", "build", folder / "grid.yaml", "--zoo", folder / "zoo", *data
        ours = seconds("-m", "heron_bench", *build)
        print(f"{timing.OURS:32} {ours:9.1f} s", flush=True)
        theirs = seconds(*sys.argv, "--baseline-in", folder)
        print(f"{'Ray Tune and Trainer':32} {theirs:9.1f} s, {theirs / ours:.2f} times as long")
        return compare(folder)


if __name__ == "__main__":
    main()
