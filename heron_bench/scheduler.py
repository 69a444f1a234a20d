"""Deciding what an executor runs next, and which weights must be on disk for that."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from heron_bench import console
from heron_bench.data.builtin import cache_folder
from heron_bench.errors import HarnessError, InputError, UnfinishedZooError
from heron_bench.executors import Executor
from heron_bench.logs import Progress
from heron_bench.models.opener import weights_size
from heron_bench.plugins.code import SentCode, load_code
from heron_bench.scoring.plan import ScanPlan
from heron_bench.scoring.records import Fit, Learn, Scan, Task, TaskResult
from heron_bench.zoo.benchmark import benchmark_folder
from heron_bench.zoo.records import NO_CHECKPOINT
from heron_bench.zoo.store import Store
from heron_bench.zoo.trials import Trial, steps_to_train, stored_trials
from heron_bench.zoo.victims import find_victim, store_victim

# Enough that few workers stand idle while the slowest model of a wave ends.
_MODELS_PER_SLOT_IN_A_WAVE = 4

log = logging.getLogger(__name__)


class Scheduler:
    """The zoo must be locked for as long as this is used."""

    def __init__(self, store: Store, executor: Executor, timeout: float | None = None) -> None:
        self.store, self.executor, self._timeout = store, executor, timeout
        self.trained = 0
        """How many models it has trained and saved."""
        self._slots = 0

    def prepare(self, model_bytes: int | None = None) -> int:
        """Start the executor, once. Returns how many jobs it runs at a time."""
        if not self._slots:
            size = model_bytes or max(self.model_sizes.values(), default=0)
            self._slots = self.executor.prepare(self.store, size)
        return self._slots

    @cached_property
    def model_sizes(self) -> dict[str, int]:
        """The bytes of a model, by the digest of its victim."""
        store, manifest = self.store, self.store.manifest()
        digests = {digest: name for name, digest in manifest.victims.items()}
        sizes = {
            digest: weights_size(self._victim(name, digest))
            for digest, name in digests.items()
            if digest != NO_CHECKPOINT
        }
        without_victim = {
            model.victim: model.id
            for model in manifest.outside.values()
            if model.victim_digest not in sizes and store.has_weights(model.id)
        }
        return sizes | {each: weights_size(store.weights(each)) for each in without_victim.values()}

    def _victim(self, name: str, digest: str) -> Path:
        """A zoo that was copied without its weights fetches its victims again."""
        try:
            return self.store.victim(digest)
        except InputError as missing:
            try:
                victim = find_victim(name, benchmark_folder(self.store), self.store)
            except InputError:
                raise missing from None
            if victim.digest != digest:
                raise
            store_victim(victim, self.store)
            return self.store.victim(digest)

    def require_disk(self, needed: int) -> None:
        if needed > (free := self.store.free_bytes()):
            raise InputError(
                f"The missing models need {needed / 1e9:.1f} GB, and {self.store.location} has "
                f"{free / 1e9:.1f} GB free. Make room, name another place with --zoo, or use "
                "`run --evict`."
            )

    # Training

    def train(self, trials: Sequence[Trial], check_disk: bool = True) -> None:
        """Finish the trials. A model that was trained before is checked against its checksum."""
        store = self.store
        if not (unfinished := [trial for trial in trials if not trial.is_finished(store)]):
            return
        unfinished = self._with_code(unfinished)
        missing = {id(trial): trial.missing(store) for trial in unfinished}
        saved = [r for trial in unfinished if trial.keeps_weights for r in missing[id(trial)]]
        checksums = {recipe.id: store.checksum(recipe.id) for recipe in saved}
        if check_disk:
            self.require_disk(sum(self.model_sizes[recipe.victim] for recipe in saved))
        steps = {key: steps_to_train(recipes) for key, recipes in missing.items()}

        def order(trial: Trial) -> tuple[int, bool, int]:
            # What others wait for comes first, and then the longest, so that none straggles.
            waits = bool(trial.needs) + bool(trial.snapshots[0].partner)
            return waits, trial.grid_point["split"] != "reference", -steps[id(trial)]

        with console.progress_bars() as progress:
            advance = progress("Training", sum(map(len, missing.values())), sum(steps.values()))
            self.prepare()
            self.executor.train(
                store,
                sorted(unfinished, key=order),
                "heron_bench.zoo.trainer:run_trial",
                lambda trial: advance(len(missing[id(trial)]), steps[id(trial)]),
            )
        store.refresh()
        if crashed := sum(not trial.is_finished(store) for trial in unfinished):
            raise HarnessError(
                f"{crashed} of {len(unfinished)} trials crashed; {store.log_location} has the "
                "cause. The others are saved, and repeating the command tries these again."
            )
        self.trained += len(saved)
        if changed := [m for m, old in checksums.items() if old and old != store.checksum(m)]:
            log.warning(
                "%d model(s) came out with other weights than before, such as %s, so their earlier "
                "scans no longer count. The hardware, a library or --cpus-per-task has changed.",
                *(len(changed), changed[0]),
            )
            # A run that stopped at another step leaves its noisy and decoy controls out of date.
            self.train(trials, check_disk)

    def _with_code(self, trials: Sequence[Trial]) -> list[Trial]:
        """With their triggers' and methods' code, from the folder of the zoo's benchmark."""
        stated, folder = self.store.manifest().code or {}, benchmark_folder(self.store)

        @cache
        def sendable(key: str) -> SentCode:
            try:
                code = load_code(stated[key], folder, cache_folder())
            except InputError as error:
                raise InputError(
                    f"Some models have to be trained again, which takes their code. {error}"
                ) from error
            if code.key != key:
                raise InputError(
                    f"{code.title} has changed since its models were planned, so they cannot be "
                    "trained. Put the earlier version back, or repeat the `heron-bench zoo build`."
                )
            return code.sendable()

        return [
            replace(trial, code={key: sendable(key) for key in trial.needed_code(self.store)})
            for trial in trials
        ]

    def retrain(self, models: Collection[str]) -> None:
        """Train evicted models again from the recipes in their records."""
        manifest = self.store.manifest()
        self.store.require_weights([model for model in models if model in manifest.outside])
        if evicted := [model for model in models if not self.store.has_weights(model)]:
            console.say(f"Training {len(evicted)} model(s) again, whose weights are gone.")
            self._train_for(stored_trials(self.store, manifest), evicted)
            self.store.require_weights([m for m in evicted if self.store.state(m) != "failed"])

    def _train_for(self, trials: Sequence[Trial], models: Collection[str] = ()) -> None:
        """Finish the trials' records, and bring back no other evicted weights than `models`'."""
        controls = {control for trial in trials for control in trial.unmeasured(self.store)}
        self.train([replace(trial, restores=frozenset({*models, *controls})) for trial in trials])

    # Scanning

    def scan(
        self, plan: ScanPlan, retry_failed: bool = False, trials: Sequence[Trial] | None = None
    ) -> None:
        """Leave no task of the plan pending.

        With `trials`, they are trained in waves, and each model is evicted once it is scanned.
        Models that had to be trained again are evicted again in any case.
        """
        store = self.store
        temporary = {model for trial in trials or () for model in trial.makes}
        waves = deque(self._waves(trials) if trials else ())
        try:
            plan.begin(bool(waves), retry_failed)
        except UnfinishedZooError:
            # A model that was being trained again may have left its pair unmeasured.
            manifest = store.manifest()
            if any(store.state(entry.id) == "planned" for entry in manifest.models):
                raise
            self._train_for(stored_trials(store, manifest))
            plan.begin(bool(waves), retry_failed)
        while True:
            tasks = self._run_ready_tasks(plan, fits=not waves)
            upcoming = {model for trial in waves[0] for model in trial.makes} if waves else set()
            needed = {model for task in tasks for model in task.weights} | plan.waiting
            needed |= upcoming | plan.references_of(upcoming)
            for model in filter(store.has_weights, temporary - needed):
                store.evict(model)
            if tasks:
                temporary |= {e.id for e in store.manifest().models if not store.has_weights(e.id)}
                self.retrain(self._next_weights(tasks))
            elif waves:
                self._train_for(waves.popleft())
            else:
                return plan.finish()
            plan.read_models(unfinished=bool(waves))

    def _run_ready_tasks(self, plan: ScanPlan, fits: bool) -> list[Task]:
        """Run all whose weights are there, and return the others."""

        def pending() -> tuple[list[Task], list[Task]]:
            # A fit made before the last wave would only have to be made again.
            tasks = [task for task in plan.pending() if fits or not isinstance(task, Fit)]
            present = set(filter(self.store.has_weights, {m for t in tasks for m in t.weights}))
            return [task for task in tasks if present.issuperset(task.weights)], tasks

        ready, tasks = pending()
        if not ready:
            return tasks
        # A live display would garble a detector's prints, and a debugger's prompt.
        with console.progress_bars(live=not self.executor.is_local) as progress:
            on_done = self._recorder(plan, ready, progress)
            self.prepare()
            with self.executor.scanners(self.store, self._timeout) as run:
                while ready:
                    run(ready, on_done)
                    ready, tasks = pending()
                    on_done = self._recorder(plan, ready, progress)
        return tasks

    def _recorder(
        self, plan: ScanPlan, tasks: Sequence[Task], progress: Progress
    ) -> Callable[[Task, TaskResult], None]:
        bars = {}
        for key, name in plan.names.items():
            if own := [task for task in tasks if task.detector_key == key]:
                bars[key] = progress(f"{own[0].verb} {name}", len(own), len(own))

        def on_done(task: Task, result: TaskResult) -> None:
            for stored in plan.record(task, result):
                if stored.traceback and self.executor.is_local:
                    console.show_traceback(stored.traceback)
            bars[task.detector_key](1, 1)

        return on_done

    def _next_weights(self, tasks: Sequence[Task]) -> set[str]:
        """Those of the next wave, from one victim and dataset. Learning goes first."""
        loading = [task for task in tasks if isinstance(task, Scan | Learn)]
        first = min((task.context.victim_name, task.context.corpus) for task in loading)
        own = [task for task in loading if (task.context.victim_name, task.context.corpus) == first]
        wanted: set[str] = set()
        for task in sorted(own, key=lambda task: (-len(task.weights), task.weights)):
            if len(wanted) >= self._wave_size() + len(task.weights) - 1:
                break
            wanted.update(task.weights)
        return wanted

    def _wave_size(self) -> int:
        return _MODELS_PER_SLOT_IN_A_WAVE * self.prepare()

    def _waves(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """For each victim and dataset, the defender's models, and then a few test models a time."""
        groups: dict[object, list[Trial]] = defaultdict(list)
        for trial in trials:
            groups[trial.grid_point["victim"], trial.grid_point["dataset"]].append(trial)

        def is_recorded(related: list[Trial]) -> bool:
            return all(replace(t, restores=frozenset()).is_finished(self.store) for t in related)

        waves = []
        for members in groups.values():
            defenders = [trial for trial in members if trial.grid_point["split"] != "test"]
            if not is_recorded(defenders):
                waves.append(defenders)
            wave: list[Trial] = []
            for related in _sharing_controls(
                [t for t in members if t.grid_point["split"] == "test"]
            ):
                if not is_recorded(related):
                    wave += related
                    if sum(len(trial.makes) for trial in wave) >= self._wave_size():
                        waves.append(wave)
                        wave = []
            if wave:
                waves.append(wave)
        return waves


def _sharing_controls(trials: Sequence[Trial]) -> list[list[Trial]]:
    """A run of controls, with the runs of all the backdoored models that it serves."""
    related = defaultdict(list)
    for trial in trials:
        control = next(iter(trial.controls.values()), trial.snapshots[0])
        related[control.family].append(trial)
    return list(related.values())
