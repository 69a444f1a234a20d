"""What the commands and the Python interface do: plan, build, score, grade and follow a zoo."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heron_bench import console
from heron_bench.config.file import load_benchmark
from heron_bench.detectors.loader import Detector, load_detector
from heron_bench.errors import InputError, require_posix
from heron_bench.executors import Executor
from heron_bench.logs import log_to
from heron_bench.models.opener import weights_size
from heron_bench.registry import DEFAULT_TIMEOUT_SECONDS
from heron_bench.scheduler import Scheduler
from heron_bench.scoring.plan import ScanPlan, collect, lacks_calibration, require_calibration
from heron_bench.scoring.results import Results
from heron_bench.scoring.selection import distinct
from heron_bench.zoo.benchmark import own_benchmark, unknown_source
from heron_bench.zoo.plan import BuildPlan, plan_zoo
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.selection import Selection
from heron_bench.zoo.store import MANIFEST, Store

if TYPE_CHECKING:
    import pandas as pd

    from heron_bench.leaderboard.calibration import ThresholdChoice
    from heron_bench.leaderboard.grading import Leaderboard
    from heron_bench.reports.tables import Report
    from heron_bench.studies.persistence.plan import PersistencePlan

BenchmarkSource = str | Path | Mapping[str, Any] | None
"""A built-in's name, a YAML file or its content. None is the zoo's own."""

WHOLE = Selection()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScanOptions:
    timeout: float | None = DEFAULT_TIMEOUT_SECONDS
    retry_failed: bool = False
    keep_going: bool = False


def choose_executor(
    local: bool, address: str | None = None, cpus: float = 1, gpus: float | None = None
) -> Executor:
    from heron_bench.executors.cluster import RayExecutor
    from heron_bench.executors.local import LocalExecutor

    ray = RayExecutor(address, cpus, gpus)  # It checks the numbers, and starts nothing yet.
    return LocalExecutor(cpus, gpus) if local else ray


@contextmanager
def writing(store: Store) -> Iterator[None]:
    """Hold the zoo's lock, and log to its log."""
    require_posix()
    with store.locked():
        handler = log_to(store.log_path)
        try:
            yield
        except KeyboardInterrupt:
            console.say(
                "Interrupted. Finished work is kept, and repeating the command goes on from there."
            )
            raise
        finally:
            logging.getLogger().removeHandler(handler)
            handler.close()


@contextmanager
def _scheduler(
    store: Store, executor: Executor, timeout: float | None = None
) -> Iterator[Scheduler]:
    if executor.is_local and timeout not in (None, DEFAULT_TIMEOUT_SECONDS):
        raise InputError(
            "A scan in this process cannot be cut off. Leave out --timeout or --local."
        )
    with writing(store), executor:
        yield Scheduler(store, executor, timeout)


def plan(
    store: Store,
    benchmark: BenchmarkSource,
    data_dir: Path | None = None,
    only: Selection = WHOLE,
    dry_run: bool = False,
) -> tuple[BuildPlan, list[Detector]]:
    """Find every mistake that can be found before training. Nothing is written."""
    source = own_benchmark(store) if benchmark is None else load_benchmark(benchmark)
    detectors = []
    for index, spec in enumerate(source.benchmark.detectors):
        with source.blaming(("detectors", index)):
            detectors.append(load_detector(spec.located(source.folder)))
    whole, before = plan_zoo(source, store, data_dir, dry_run), store.get(MANIFEST)
    # Version 1 noted only the name, which a user's own file may share with a built-in benchmark.
    is_guess = benchmark is None and before and before.format_version == 1 and before.models
    if before and is_guess and before.models != whole.manifest.models:
        raise unknown_source(store, before)
    with source.blaming(("detectors",)):
        require_calibration(whole.manifest, detectors)
    return whole.part(only, store), distinct(detectors)


def build(store: Store, plan: BuildPlan, executor: Executor) -> None:
    """Train the plan's models that the zoo lacks."""
    with _scheduler(store, executor) as scheduler:
        _build(scheduler, plan)


def _build(scheduler: Scheduler, plan: BuildPlan) -> None:
    store, sizes = scheduler.store, {v.digest: weights_size(v.folder) for v in plan.victims}
    if unfinished := [trial for trial in plan.trials if not trial.is_finished(store)]:
        # What would be refused is refused before the zoo switches to this benchmark.
        saved = [recipe for t in unfinished if t.keeps_weights for recipe in t.missing(store)]
        scheduler.require_disk(sum(sizes[recipe.victim] for recipe in saved))
        scheduler.prepare(max(sizes.values()))
    plan.save(store)
    scheduler.train(plan.trials if unfinished else [], check_disk=False)
    count = len(plan.manifest.models)
    done = f"Trained {scheduler.trained} of the {count} models in {store.location}."
    if not scheduler.trained:
        done = f"Nothing to train: all {count} models are in {store.location}."
    console.say(f"{done} They are a part of the benchmark." if plan.selection.wanted else done)


def retrain(store: Store, models: Sequence[str], executor: Executor) -> None:
    """Train those of the models again whose weights are gone."""
    with _scheduler(store, executor) as scheduler:
        scheduler.retrain(models)


def score(
    store: Store,
    detectors: Sequence[Detector],
    executor: Executor,
    options: ScanOptions,
    only: Selection = WHOLE,
) -> Results:
    """Run the detectors on every model that they have no current record for."""
    detectors = _able_to_run(detectors, store.manifest(), only)
    with _scheduler(store, executor, options.timeout) as scheduler:
        return _score(scheduler, detectors, options, only)


def _able_to_run(
    detectors: Sequence[Detector], manifest: Manifest, only: Selection
) -> Sequence[Detector]:
    """Those that do not need calibration models which `only` leaves out."""
    if not only.wanted:
        return detectors
    part = only.of(manifest)
    if not any(entry.split == "test" for entry in part.models):
        raise InputError("--only leaves no test model to grade. Remove split=calibration.")
    unable = [detector for detector in detectors if lacks_calibration(part, detector)]
    names = ", ".join(detector.identity.name for detector in unable)
    if len(unable) == len(detectors):
        raise InputError(f"This part has too few calibration models for {names} to learn from.")
    if unable:
        log.warning("This part has too few calibration models for %s, which is left out.", names)
    return [detector for detector in detectors if detector not in unable]


def _score(
    scheduler: Scheduler,
    detectors: Sequence[Detector],
    options: ScanOptions,
    only: Selection,
    evicting: BuildPlan | None = None,
) -> Results:
    store = scheduler.store
    manifest = only.of(store.manifest())
    scan_plan = ScanPlan(store, manifest, detectors, options.keep_going)
    scheduler.scan(scan_plan, options.retry_failed, evicting.trials if evicting else None)
    scan_plan.add_to_leaderboard()
    return collect(store, scan_plan.scan_stores, manifest)


def try_on(
    store: Store,
    detectors: Sequence[Detector],
    models: Sequence[str],
    executor: Executor,
    options: ScanOptions,
) -> pd.DataFrame:
    """Scan a few models, even if they were scanned before. The leaderboard does not change."""
    manifest = store.manifest()
    with _scheduler(store, executor, options.timeout) as scheduler:
        scan_plan = ScanPlan(store, manifest, detectors, options.keep_going)
        scan_plan.choose_models(models)
        scheduler.scan(scan_plan)
    return scan_plan.chosen_scans()


def run(
    store: Store,
    plan: BuildPlan,
    detectors: Sequence[Detector],
    executor: Executor,
    options: ScanOptions,
    only: Selection = WHOLE,
    evict: bool = False,
) -> Results:
    """Build and score. With `evict`, a model's weights go once the detectors have seen it."""
    if not detectors:
        raise InputError(
            f"{plan.manifest.benchmark} has no detector to run. Add detectors: [dbs, distance]."
        )
    detectors = _able_to_run(detectors, plan.manifest, only)
    with _scheduler(store, executor, options.timeout) as scheduler:
        if evict:
            plan.save(store)
        else:
            _build(scheduler, plan)
        return _score(scheduler, detectors, options, only, plan if evict else None)


def leaderboard(store: Store, results: Results, threshold: ThresholdChoice) -> Leaderboard:
    from heron_bench.leaderboard.grading import grade
    from heron_bench.leaderboard.names import public_results

    return grade(public_results(results, store), threshold)


def persist(
    plan: PersistencePlan,
    detectors: Sequence[Detector],
    executor: Executor,
    options: ScanOptions,
    out: Path,
    threshold: ThresholdChoice,
    keep_weights: bool = False,
) -> Report:
    """Fine-tune the plan's models stage by stage, measure and scan each, and write the results."""
    from heron_bench.studies.persistence.runner import PersistenceRunner

    require_calibration(plan.manifest, detectors)
    runner = PersistenceRunner(plan, detectors, out, threshold, keep_weights)
    with _scheduler(plan.store, executor, options.timeout) as scheduler:
        return runner.run(scheduler, options.retry_failed, options.keep_going)
