"""Running work on Ray: training as a Tune grid, and detectors on actors."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

from heron_bench.errors import InputError, positive_setting
from heron_bench.executors import Job, RunTasks
from heron_bench.executors.connection import connected, is_connected
from heron_bench.executors.resources import (
    WAIT_VARIABLE,
    Resources,
    SchedulingTimeout,
    TaskResources,
    default_gpu_share,
    live_nodes,
)
from heron_bench.zoo.store import Store

# Ray sets it on the nodes that `ray up` or KubeRay starts.
_AUTOSCALED_LABEL = "ray.io/node-group"
_AUTOSCALING_VARIABLE = "HERON_AUTOSCALING"
# Long enough for a cloud machine to boot and install torch.
_PATIENCE_SECONDS = 1800
_PATIENCE_SECONDS_WITH_FIXED_NODES = 180

log = logging.getLogger(__name__)


class RayExecutor:
    """Connects to Ray when there first is work. On exit it ends a Ray that it started itself."""

    is_local = False

    def __init__(
        self,
        address: str | None = None,
        cpus_per_task: float = 1,
        gpus_per_task: float | None = None,
    ) -> None:
        if not 0.001 <= cpus_per_task < math.inf or (cpus_per_task > 1 and cpus_per_task % 1):
            raise InputError("--cpus-per-task must be a whole number, or a share from 0.001 to 1.")
        if gpus_per_task and (not 0.001 <= gpus_per_task <= 1):
            raise InputError(
                "--gpus-per-task must be 0, or a share from 0.001 to 1. A model trains on one GPU."
            )
        self.address = None if address in (None, "", "local") else address
        self._cpus, self._gpus = cpus_per_task, gpus_per_task
        self._stated_patience = positive_setting(WAIT_VARIABLE, "seconds")
        self._stated_autoscaling = _stated_autoscaling()
        self._nodes_seen: list[Resources] = []
        self._exit_stack = ExitStack()
        self._started = self._is_private = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._started, self._nodes_seen = False, []
        self._exit_stack.close()

    def prepare(self, store: Store, model_bytes: int) -> int:
        self._resources = self.start(store, model_bytes)
        return max(self._resources.slots(list(live_nodes().values())), 1)

    def train(
        self, store: Store, jobs: Sequence[Job], function: str, on_done: Callable[[Job], None]
    ) -> None:
        from heron_bench.executors.tune import run_grid

        run_grid(store, jobs, function, self._resources, on_done)

    @contextmanager
    def scanners(self, store: Store, timeout: float | None) -> Iterator[RunTasks]:
        from heron_bench.executors.actors import DetectorActors

        with DetectorActors(store, self._resources, timeout) as scanners:
            yield scanners.run

    def start(self, store: Store, model_bytes: int) -> TaskResources:
        """Start Ray if need be, and refuse a request that no node will ever meet."""
        sentinel = self._exit_stack.enter_context(store.sentinel())
        if not self._started:
            self._is_private = not (self.address or is_connected())
            self._exit_stack.enter_context(connected(self.address))
            self._started = True
        may_grow = self._may_grow()
        is_fixed = not (self._is_private or may_grow)
        usual = _PATIENCE_SECONDS_WITH_FIXED_NODES if is_fixed else _PATIENCE_SECONDS
        patience = self._stated_patience or usual
        resources = TaskResources(self._cpus, self._gpus or 0, sentinel, patience, may_grow)
        nodes = list(live_nodes().values())
        if may_grow and not resources.slots(nodes):
            _await_a_node(resources)
            nodes = list(live_nodes().values())
        if self._gpus is None:
            # An autoscaler may have ended an earlier stage's GPU nodes, and can start them again.
            self._nodes_seen = self._nodes_seen + nodes if may_grow else nodes
            resources = replace(resources, gpus=default_gpu_share(model_bytes, self._nodes_seen))
            # Ray does not tell which kinds of node its autoscaler could start.
            if may_grow and not resources.gpus:
                raise InputError(
                    "This cluster autoscales, and none of the nodes that are up has a GPU. Pass "
                    "--gpus-per-task 1, or a share, to have it start GPU nodes, or "
                    "--gpus-per-task 0 to work on CPUs."
                )
        if not (may_grow or resources.slots(nodes)):
            offers = {f"{n.get('CPU', 0):g} CPUs and {n.get('GPU', 0):g} GPUs" for n in nodes}
            later = (
                "" if self._is_private else f" To wait for nodes, set {_AUTOSCALING_VARIABLE}=1."
            )
            raise InputError(
                f"A task asks for {resources}, and the machines have "
                f"{', or '.join(sorted(offers))}. "
                f"Lower --cpus-per-task or --gpus-per-task.{later}"
            )
        return resources

    def _may_grow(self) -> bool:
        if self._is_private:
            return False
        stated = self._stated_autoscaling
        return is_autoscaled() if stated is None else stated


def is_autoscaled() -> bool:
    import ray

    return any(_AUTOSCALED_LABEL in node["Labels"] for node in ray.nodes() if node["Alive"])


def _stated_autoscaling() -> bool | None:
    if not (text := os.environ.get(_AUTOSCALING_VARIABLE)):
        return None
    if text not in ("0", "1"):
        raise InputError(f'{_AUTOSCALING_VARIABLE} is "{text}". It must be 1 or 0.')
    return text == "1"


def _await_a_node(resources: TaskResources) -> None:
    """Ask for one task's resources, which is what makes an autoscaler start a node."""
    from ray.util import placement_group, remove_placement_group

    log.warning("No node has %s yet. Waiting up to %g s for one.", resources, resources.patience)
    request = placement_group([{"CPU": resources.cpus, "GPU": resources.gpus}])
    scheduling = SchedulingTimeout(resources)
    try:
        while not request.wait(timeout_seconds=1):
            scheduling.check(served=False)
    finally:
        remove_placement_group(request)
