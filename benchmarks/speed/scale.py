"""Time planning, resuming and aggregating on zoos of generated records, with no weights.

Each step runs in a process of its own, so its time includes Python's start and the imports.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from heron_bench import pipeline
from heron_bench.scoring.plan import ScanPlan
from heron_bench.scoring.records import Fit, FitRecord, ScanRecord
from heron_bench.storage import Record
from heron_bench.zoo.plan import BuildPlan
from heron_bench.zoo.records import ControlASR, Inputs, TrainingRecord
from heron_bench.zoo.store import CONTROL_ASRS, TRAINING_RECORDS, Store

DETECTORS = ["heron", "dbs", "piccolo", "meta", "distance"]
FEATURES = 205  # As many as `meta` takes from a two-layer BERT.
LEARNING_RATES = [1e-4, 2e-4, 5e-4]
TRIGGERS = ["word", "sentence"]

PLAN = """
from heron_bench import pipeline
from heron_bench.config.file import load_benchmark
from heron_bench.zoo.store import Store
zoo = Store("zoo")
plan, detectors = checked_plan(load_benchmark("scale.yaml"), zoo, None)
"""
# All that `score` does on the driver when scans are missing. Ray's start does not grow with a zoo.
FINISH_SCORING = """
from heron_bench.scoring.selection import choose_detectors
from heron_bench.scoring.plan import ScanPlan
from heron_bench.scoring.plan import collect
from heron_bench.zoo.store import Store
zoo = Store("zoo")
names = [spec.name for spec in zoo.manifest().detectors]
plan = ScanPlan(zoo, zoo.manifest(), choose_detectors(names, None))
plan.read_models()
firsts = [min(zoo.root.glob(f"scans/{key}/*")) for key in plan.names]
missing = {path: path.read_bytes() for path in firsts}
for path in missing:
    path.unlink()
assert {zoo.path(task.kind, task.key) for task in plan.pending()} == set(missing)
for path, content in missing.items():
    path.write_bytes(content)
assert not plan.pending()
collect(zoo, plan.shelves)
"""
STEPS = {
    "plan": ["-c", PLAN],
    "build": ["-m", "heron_bench", "zoo", "build", "scale.yaml"],
    "score": ["-m", "heron_bench", "score"],
    "five-scans": ["-c", FINISH_SCORING],
    "leaderboard": ["-m", "heron_bench", "leaderboard"],
}


def write_benchmark(folder: Path, models: int, rates: int) -> Path:
    """Every run stops at an ASR, so no two models share a run or a control: the costliest case."""
    (folder / "victim").mkdir(parents=True)
    (folder / "victim" / "config.json").write_text("{}")
    (folder / "victim" / "model.safetensors").touch()
    cells = rates * len(LEARNING_RATES) * len(TRIGGERS)
    replicates = int(0.9 * models) // (2 * cells)
    poison_rates = [round(0.01 + 0.1 * step / rates, 6) for step in range(rates)]
    grid = {"poison_rate": poison_rates, "learning_rate": LEARNING_RATES, "epochs": 3}
    benchmark = {
        "datasets": ["synthetic-reviews"],
        "victims": ["victim"],
        "triggers": TRIGGERS,
        "intensities": {"sweep": grid | {"stop_at_asr": 0.7}},
        "replicates": replicates,
        "calibration": {"models": models - 2 * cells * replicates - 2},
        "detectors": DETECTORS,
    }
    (folder / "scale.yaml").write_text(yaml.safe_dump(benchmark))
    return folder / "scale.yaml"


def put(record: Record, path: Path) -> None:
    """Without the flush to disk that a real record gets."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(record.model_dump_json())


def generate_models(zoo: Store, plan: BuildPlan) -> None:
    accuracies = dict.fromkeys(["clean_accuracy", "balanced_accuracy", "stop_accuracy"], 0.9)
    for trial in plan.trials:
        for recipe in trial.recipes:
            rate = 0.95 if recipe.attack else None
            figures = accuracies | {"attack_success_rate": rate, "steps": recipe.steps}
            put(
                TrainingRecord(recipe=recipe, seconds=1, versions={}, **figures),
                zoo.path(TRAINING_RECORDS, recipe.id),
            )
            zoo.model_path(recipe.id).mkdir(parents=True)
        for backdoored_model, control in trial.controls.items():
            inputs = Inputs(weights={control.id: ""}, data=control.data)
            control_asr = ControlASR(control_success_rate=0.1, inputs=inputs)
            put(control_asr, zoo.path(CONTROL_ASRS, f"{backdoored_model}-{control.id}"))


def generate_scans(scan_plan: ScanPlan) -> None:
    generator = random.Random(0)
    features = [generator.random() for _ in range(FEATURES)]
    learners = {
        s.identity.key for s in scan_plan.scan_stores if s.identity.learns_from == "features"
    }
    scan_plan.read_models()
    scan_plan.add_to_leaderboard()
    while tasks := scan_plan.pending():
        for task in tasks:
            path, common = (
                scan_plan.store.path(task.kind, task.key),
                {"seconds": 1, "inputs": task.inputs},
            )
            if isinstance(task, Fit):
                scores = {model: generator.random() for model in task.unknown}
                put(FitRecord(scores=scores, **common), path)
            elif task.detector_key in learners:
                put(ScanRecord(features=features, **common), path)
            else:
                put(ScanRecord(score=generator.random(), trigger="cf", **common), path)


def generate(folder: Path, models: int, rates: int) -> None:
    zoo = Store(folder / "zoo")
    plan, detectors = pipeline.plan(zoo, write_benchmark(folder, models, rates))
    assert len(plan.manifest.models) == models
    plan.save(zoo)
    generate_models(zoo, plan)
    generate_scans(ScanPlan(zoo, plan.manifest, detectors))


def measure(arguments: list[str], folder: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            sys.exit(output.read())
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_a_unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, nargs="+", default=[1000, 10_000], help="even")
    parser.add_argument("--rates", type=int, default=3, help="poisoning rates, of six cells each")
    parser.add_argument("--steps", nargs="*", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the zoos")
    parser.add_argument("--generate", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.generate:
        generate(arguments.generate, arguments.models[0], arguments.rates)
        return
    print(f"{'step':12} {'models':>7} {'seconds':>8} {'CPU':>6} {'peak MB':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        for models in arguments.models:
            folder = (arguments.keep or Path(scratch)).absolute() / f"{models}-{arguments.rates}"
            if not folder.exists():
                # Elsewhere, since a child's peak memory starts from its parent's.
                command = [sys.executable, __file__, "--generate", folder]
                sizes = [f"--models={models}", f"--rates={arguments.rates}"]
                subprocess.run([*command, *sizes], check=True)
            for step in arguments.steps:
                seconds, cpu, memory = measure(STEPS[step], folder)
                print(f"{step:12} {models:7,} {seconds:8.1f} {cpu:6.1f} {memory:8.0f}", flush=True)


if __name__ == "__main__":
    main()
