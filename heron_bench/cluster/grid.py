"""Running a zoo's trials as a Ray Tune grid."""

import logging
import pkgutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import BasicVariantGenerator

from heron_bench.cluster.session import Share
from heron_bench.cluster.worker import prepare_worker
from heron_bench.errors import InputError
from heron_bench.zoo.store import Zoo

log = logging.getLogger(__name__)


class Trial(Protocol):
    @property
    def grid_point(self) -> dict[str, object]: ...

    @property
    def makes(self) -> set[str]:
        """The ids of the models that it trains."""

    @property
    def needs(self) -> set[str]:
        """The ids of the models that earlier trials must have finished."""


AnyTrial = TypeVar("AnyTrial", bound=Trial)


def run_grid(
    zoo: Zoo,
    trials: Sequence[AnyTrial],
    work: str,
    share: Share,
    on_done: Callable[[AnyTrial], None],
) -> None:
    """Run the trials in their order. One that crashes twice is logged, and stays unfinished.

    `work` names a function of a zoo, a trial and a device, so that only workers import torch.

    The grid is spelled out point by point, because only its unfinished points are run. Progress
    is kept by the zoo's own records, so Tune's state is thrown away.
    """
    # It would warn, once a trial, that there are no result files.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    search = _GridInOrder(trials)
    points = [trial.grid_point | {"index": index} for index, trial in enumerate(trials)]
    run_point = tune.with_parameters(_run_point, zoo=zoo, trials=trials, work=work, cpus=share.cpus)
    with tempfile.TemporaryDirectory(prefix=".unfinished-tune-", dir=zoo.root) as storage:
        tune.Tuner(
            tune.with_resources(run_point, {"cpu": share.cpus, "gpu": share.gpus}),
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
                callbacks=[_Reporter(search, on_done)],
            ),
        ).fit()


def _run_point(
    config: dict[str, Any], zoo: Zoo, trials: Sequence[Trial], work: str, cpus: float
) -> dict[str, Any]:
    trial, refusal = trials[config["point"]["index"]], None
    try:
        device = prepare_worker(zoo, cpus)
        pkgutil.resolve_name(work)(zoo, trial, device)
    except InputError as error:
        refusal = str(error)
    # Tune prints a line, however quiet it is set, for a trial that reports no figure.
    return {"models": len(trial.makes), "refusal": refusal}


class _GridInOrder(BasicVariantGenerator):
    """Tune's grid search, holding a point back while a model that it needs is in training."""

    def __init__(self, trials: Sequence[Trial]) -> None:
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
    def __init__(self, search: _GridInOrder, on_done: Callable[[Any], None]) -> None:
        self._search, self._on_done = search, on_done

    def __getstate__(self) -> dict[str, object]:
        # Tune pickles its callbacks, and a progress bar cannot be pickled.
        return {}

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        if refusal := trial.last_result.get("refusal"):
            raise InputError(refusal)
        self._finish(trial)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **_: Any) -> None:
        log.error("The trial at %s crashed:\n%s", trial.config["point"], trial.get_error())
        self._finish(trial)

    def _finish(self, finished: TuneTrial) -> None:
        trial = self._search.trials[finished.config["point"]["index"]]
        self._search.in_training.difference_update(trial.makes)
        self._on_done(trial)
