"""Running a zoo's trials as a Ray Tune grid."""

import logging
import pkgutil
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import BasicVariantGenerator

from heron_bench.errors import HarnessError, InputError
from heron_bench.executors import Job, TrainingJob
from heron_bench.executors.resources import SchedulingTimeout, TaskResources
from heron_bench.executors.worker import prepare_worker, require_sound_worker
from heron_bench.logs import quieten_libraries
from heron_bench.zoo.store import Store

_LOST_NODES_ALLOWED = 5

log = logging.getLogger(__name__)


def run_grid(
    store: Store,
    trials: Sequence[Job],
    work: str,
    resources: TaskResources,
    on_done: Callable[[Job], None],
) -> None:
    """Run the trials in their order. One that crashes twice is logged, and stays unfinished.

    `work` names a function of a zoo, a trial and a device, so that only workers import torch.
    """
    crashed = trials
    # Tune may count the loss of one actor's node as both of a trial's failures.
    for _ in range(1 + _LOST_NODES_ALLOWED):
        lost_before = _lost_nodes()
        crashed = _run_once(store, crashed, work, resources, on_done)
        if not crashed or _lost_nodes() <= lost_before:
            break
        log.info("A node was lost, so %d crashed trial(s) run again.", len(crashed))
    for trial in crashed:
        on_done(trial)


def _lost_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if not node["Alive"]}


def _run_once(
    store: Store,
    trials: Sequence[Job],
    work: str,
    resources: TaskResources,
    on_done: Callable[[Job], None],
) -> list[Job]:
    """Returns the trials that crashed twice, in their order.

    The grid is spelled out point by point, because only its unfinished points are run. Progress
    is kept by the zoo's own records, so Tune's state is thrown away.
    """
    quieten_libraries()
    # It would warn, once a trial, that there are no result files.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    search = _GridInOrder(trials)
    reporter = _Reporter(search, SchedulingTimeout(resources), on_done)
    points = [trial.grid_point | {"index": index} for index, trial in enumerate(trials)]
    run_point = tune.with_parameters(
        _run_point, store=store, trials=trials, work=work, resources=resources
    )
    with tempfile.TemporaryDirectory(prefix="tune", ignore_cleanup_errors=True) as storage:
        tune.Tuner(
            tune.with_resources(run_point, {"cpu": resources.cpus, "gpu": resources.gpus}),
            param_space={"point": tune.grid_search(points)},
            tune_config=tune.TuneConfig(
                search_alg=search,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="grid",
                storage_path=storage,
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=1),
                callbacks=[reporter],
            ),
        ).fit()
    return [trials[index] for index in sorted(reporter.given_up)]


def _run_point(
    config: dict[str, Any],
    store: Store,
    trials: Sequence[TrainingJob],
    work: str,
    resources: TaskResources,
) -> dict[str, Any]:
    trial, refusal = trials[config["point"]["index"]], None
    try:
        device = prepare_worker(store, resources)
        pkgutil.resolve_name(work)(store, trial, device)
    except (InputError, HarnessError) as error:
        refusal = error
    else:
        store.save_log()
    # Tune prints a line, however quiet it is set, for a trial that reports no metric.
    return {"models": len(trial.makes), "refusal": refusal}


class _GridInOrder(BasicVariantGenerator):
    """Tune's grid search, holding a point back while a model that it needs is in training."""

    def __init__(self, trials: Sequence[TrainingJob]) -> None:
        super().__init__()
        self.trials = trials
        self.in_training: set[str] = set()
        self._issued = 0

    def next_trial(self) -> TuneTrial | None:
        if self._issued < len(self.trials):
            upcoming = self.trials[self._issued]
            if upcoming.needs & self.in_training:
                return None
            self.in_training.update(upcoming.makes)
            self._issued += 1
        issued: TuneTrial | None = super().next_trial()  # type: ignore[no-untyped-call]
        return issued

    def save_to_dir(self, *_: Any, **__: Any) -> bool:
        return False


class _Reporter(tune.Callback):
    """Reports finished trials, and ends the whole grid if going on is of no use.

    It acts only between Tune's steps. Elsewhere, Tune takes an exception for the trial's own.
    """

    def __init__(
        self, search: _GridInOrder, scheduling: SchedulingTimeout, on_done: Callable[[Any], None]
    ) -> None:
        self._search, self._scheduling, self._on_done = search, scheduling, on_done
        self.given_up: set[int] = set()
        """The index of each trial that crashed twice."""
        self._running: set[TuneTrial] = set()
        self._crashed: deque[TuneTrial] = deque()
        self._ended: deque[TuneTrial] = deque()

    def __getstate__(self) -> dict[str, object]:
        # Tune pickles its callbacks, and a progress bar cannot be pickled.
        return {}

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        self._running.add(trial)

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        self._ended.append(trial)

    def on_trial_recover(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        self._crashed.append(trial)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        self.given_up.add(trial.config["point"]["index"])
        self._crashed.append(trial)
        self._ended.append(trial)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self._scheduling.check(served=bool(self._running))
        self._running.difference_update(self._crashed, self._ended)
        while self._crashed:
            self._log_crash(self._crashed.popleft())
        while self._ended:
            self._finish(self._ended.popleft())

    def _log_crash(self, trial: TuneTrial) -> None:
        # Not `get_error`, which reads a copy that Tune makes only later.
        error = Path(trial.error_file).read_text(errors="replace")
        log.error("The trial at %s crashed:\n%s", trial.config["point"], error)
        require_sound_worker(error, "training")

    def _finish(self, ended: TuneTrial) -> None:
        if refusal := ended.last_result.get("refusal"):
            raise refusal
        index = ended.config["point"]["index"]
        trial = self._search.trials[index]
        self._search.in_training.difference_update(trial.makes)
        if index not in self.given_up:
            self._on_done(trial)
