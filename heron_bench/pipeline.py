"""Building, scoring and publishing, on any executor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from heron_bench.detectors.loader import Detector
from heron_bench.errors import HarnessError, InputError
from heron_bench.executors.cluster import RayExecutor
from heron_bench.logs import Progress
from heron_bench.models.opener import weights_size
from heron_bench.scoring.plan import ScanPlan
from heron_bench.scoring.records import ScanStore, Task, TaskResult
from heron_bench.studies.persistence.metrics import StageScanPlan
from heron_bench.studies.persistence.plan import (
    TEMPORARY_WEIGHTS,
    PersistencePlan,
    StageTrial,
    TemporaryWeights,
)
from heron_bench.zoo.plan import BuildPlan
from heron_bench.zoo.store import Store
from heron_bench.zoo.trials import Trial, steps_to_train


def build(store: Store, plan: BuildPlan, session: RayExecutor, progress: Progress) -> int:
    """Train what the zoo lacks of `plan`, and return how many models that was."""
    unfinished = [trial for trial in plan.trials if not trial.is_finished(store)]
    missing = {id(trial): trial.missing(store) for trial in unfinished}
    sizes = {victim.digest: weights_size(victim.folder) for victim in plan.victims}
    kept = [recipe for trial in unfinished if trial.keeps_weights for recipe in missing[id(trial)]]
    require_disk(store, sum(sizes[recipe.victim] for recipe in kept))
    if not unfinished:
        plan.adopt(store)
        return 0
    work = {key: steps_to_train(recipes) for key, recipes in missing.items()}
    advance = progress("Training", sum(map(len, missing.values())), sum(work.values()))
    share = session.start(store, max(sizes.values()))
    plan.adopt(store)
    from heron_bench.executors.tune import run_grid

    def order(trial: Trial) -> tuple[bool, bool, int]:
        # What others wait for comes first, and then the longest, so that none straggles.
        return bool(trial.needs), trial.grid_point["split"] != "reference", -work[id(trial)]

    run_grid(
        store,
        sorted(unfinished, key=order),
        "heron_bench.zoo.trainer:run_trial",
        share,
        lambda trial: advance(len(missing[id(trial)]), work[id(trial)]),
    )
    store.refresh()
    if crashed := sum(not trial.is_finished(store) for trial in unfinished):
        raise HarnessError(
            f"{crashed} of {len(unfinished)} trials crashed; {store.log_path} has the cause. "
            "The others are saved, and repeating the command tries these again."
        )
    return len(kept)


def score(
    store: Store,
    detectors: Sequence[Detector],
    session: RayExecutor,
    progress: Progress,
    timeout: float | None = None,
    retry_failed: bool = False,
    keep_going: bool = False,
) -> list[ScanStore]:
    """Run the detectors on every model that they have no record for."""
    scan_plan = ScanPlan(store, detectors, keep_going)
    if retry_failed:
        scan_plan.forget_failures()
    work_through(store, scan_plan, session, progress, timeout)
    scan_plan.add_to_leaderboard()
    return scan_plan.scan_stores


def work_through(
    store: Store,
    scan_plan: ScanPlan,
    session: RayExecutor,
    progress: Progress,
    timeout: float | None,
) -> None:
    if not (tasks := scan_plan.pending()):
        return
    store.require_weights({model for task in tasks for model in task.weights})
    advance = _bars(scan_plan.scan_stores, tasks, progress)
    share = session.start(store, largest_victim(store))
    from heron_bench.executors.actors import Scanners

    def on_done(task: Task, result: TaskResult) -> None:
        scan_plan.record(task, result)
        advance(task)

    with Scanners(store, share, timeout) as scanners:
        while tasks:
            scanners.run(tasks, on_done)
            tasks = scan_plan.pending()
            advance = _bars(scan_plan.scan_stores, tasks, progress)


def largest_victim(store: Store) -> int:
    manifest = store.manifest()
    folders = [*map(store.victim_path, manifest.victims.values())]
    return max(map(weights_size, [*folders, *map(store.model_path, manifest.outside)]))


def _bars(
    scan_stores: list[ScanStore], tasks: list[Task], progress: Progress
) -> Callable[[Task], None]:
    bars = {}
    for scan_store in scan_stores:
        key = scan_store.identity.key
        if own := [task for task in tasks if task.detector_key == key]:
            bars[key] = progress(f"{own[0].verb} {scan_store.name}", len(own), len(own))
    return lambda task: bars[task.detector_key](1, 1)


def require_disk(store: Store, needed: int) -> None:
    free = store.free_bytes()
    if needed > free:
        raise InputError(
            f"The missing models need {needed / 1e9:.1f} GB, and {store.root} has "
            f"{free / 1e9:.1f} GB free. Make room, or name another place with --zoo."
        )


_STEPS_AS_LONG_AS_MEASURING = 50


@dataclass(frozen=True)
class Follower:
    plan: PersistencePlan
    session: RayExecutor
    progress: Progress
    detectors: Sequence[Detector]
    keep_weights: bool
    keep_going: bool = False
    _kept: set[str] = field(default_factory=set)
    """The stages whose weights were asked for, by this run or by an earlier one."""

    def fine_tune(self, on_stage: Callable[[], object], retry_failed_scans: bool) -> int:
        """Measure every stage, save those to be scanned, and return how many trials that took."""
        store, weights_wanted = self.plan.store, self._weights_wanted(retry_failed_scans)
        self._note_kept_weights()
        if not (trials := self.plan.unfinished(weights_wanted)):
            return 0
        store.require_weights({trial.stage.model for trial in trials})
        size = largest_victim(store)
        require_disk(store, size * sum(trial.keep_weights for trial in trials))
        advance = self.progress("Fine-tuning", len(trials), sum(map(_work, trials)))
        share = self.session.start(store, size)
        from heron_bench.executors.tune import run_grid

        finished = []

        def on_done(trial: StageTrial) -> None:
            store.refresh()
            if trial.is_finished(store):
                finished.append(trial)
                start = trial.stage.start
                if start and start.id not in weights_wanted | self._kept:
                    start.discard_weights(store)
            advance(1, _work(trial))
            on_stage()

        run_grid(store, trials, "heron_bench.studies.persistence.trainer:run_trial", share, on_done)
        if crashed := len(trials) - len(finished):
            raise HarnessError(
                f"{crashed} of {len(trials)} stages crashed; {store.log_path} has the cause. "
                "Repeating the command tries only these again."
            )
        return len(trials)

    def scan(self, timeout: float | None) -> StageScanPlan:
        """Run the detectors on every stage that they have no record for."""
        scan_plan = StageScanPlan(self.plan, self.detectors, self.keep_going)
        work_through(self.plan.store, scan_plan, self.session, self.progress, timeout)
        return scan_plan

    def tidy(self) -> None:
        """Weights are large, and can be made again. An interrupted study keeps them to resume."""
        for trial in self.plan.all_trials():
            if trial.stage.id not in self._kept:
                trial.stage.discard_weights(self.plan.store)
        self.plan.store.delete(TEMPORARY_WEIGHTS, "")

    def _note_kept_weights(self) -> None:
        store, stages = self.plan.store, {trial.stage.id for trial in self.plan.all_trials()}
        interrupted = store.get(TEMPORARY_WEIGHTS)
        earlier = set(filter(store.has_weights, stages)) - set(
            interrupted.stages if interrupted else ()
        )
        self._kept.update(stages if self.keep_weights else earlier)
        store.put(TEMPORARY_WEIGHTS, "", TemporaryWeights(stages=sorted(stages - self._kept)))

    def _weights_wanted(self, retry_failed_scans: bool) -> set[str]:
        wanted = {trial.stage.id for trial in self.plan.all_trials() if self.keep_weights}
        if self.detectors:
            scan_plan = StageScanPlan(self.plan, self.detectors)
            if retry_failed_scans:
                scan_plan.forget_failures()
            wanted |= scan_plan.weights_needed()
        return wanted


def _work(trial: StageTrial) -> int:
    return trial.stage.steps + _STEPS_AS_LONG_AS_MEASURING
