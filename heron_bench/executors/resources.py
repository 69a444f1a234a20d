"""What a task asks of a cluster, and how long it may wait for that."""

import logging
import math
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass

from heron_bench.errors import HarnessError, InputError

WAIT_VARIABLE = "HERON_WAIT_SECONDS"
_SECONDS_BEFORE_A_WARNING = 60

log = logging.getLogger(__name__)

Resources = dict[str, float]


@dataclass(frozen=True)
class TaskResources:
    """What each trial or actor gets."""

    cpus: float
    gpus: float
    sentinel: str
    """The name of a file in the zoo that only this command has."""
    patience: float
    """For how many seconds on end the cluster may run none of this command's tasks."""
    may_grow: bool
    """Whether asking for more than there is may bring more nodes."""

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs and {self.gpus:g} GPUs"

    def slots(self, nodes: list[Resources]) -> int:
        """How many tasks fit at once. A share of a GPU cannot straddle two."""
        return sum(map(self._slots_on, nodes))

    def _slots_on(self, node: Resources) -> int:
        by_cpu = _times_into(node.get("CPU", 0), self.cpus)
        if not self.gpus:
            return by_cpu
        return min(by_cpu, int(node.get("GPU", 0)) * _times_into(1, self.gpus))


def _times_into(whole: float, part: float) -> int:
    return math.floor(whole / part + 1e-9)


def live_nodes() -> dict[str, Resources]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class SchedulingTimeout:
    """Gives up on a cluster that runs nothing, since Ray itself would wait for ever."""

    def __init__(self, resources: TaskResources) -> None:
        self._resources = resources
        self._since: float | None = None
        self._warned = False

    def check(self, served: bool) -> None:
        """Call this often, saying whether any of the command's tasks has a worker."""
        if served:
            self._since, self._warned = None, False
            return
        if self._since is None:
            self._since = time.monotonic()
        waited, resources = time.monotonic() - self._since, self._resources
        if waited > resources.patience:
            raise HarnessError(
                f"Ray found no room for a task of {resources} in {resources.patience:g} s: "
                f"{self._why()}. Finished work is kept. Repeat the command, or raise "
                f"{WAIT_VARIABLE}."
            )
        if waited > _SECONDS_BEFORE_A_WARNING and not self._warned:
            self._warned = True
            log.warning(
                "Waiting up to %g s for %s: %s.", resources.patience, resources, self._why()
            )

    def _why(self) -> str:
        if self._resources.slots(list(live_nodes().values())):
            return "other work holds the nodes that have them, or their workers do not start"
        return "no node that has them is up"


# Estimates for PICCOLO on long texts, which needs the most, by the most bytes in the victim.
_TASK_GIGABYTES = {150 * 10**6: 4, 600 * 10**6: 12, math.inf: math.inf}
# Ray tells a GPU's type, and not its memory. This is the least that each type is sold with.
_GPU_GIGABYTES = {
    **dict.fromkeys(["T4", "V100"], 16),
    **dict.fromkeys(["A10", "A10G", "L4", "GeForce-RTX-3090", "GeForce-RTX-4090"], 22),
    "GeForce-RTX-5090": 32,
    "A100": 40,
    **dict.fromkeys(["A40", "L40", "L40S", "RTX-A6000"], 45),
    **dict.fromkeys(["H100", "H200", "B200", "B300", "GB200", "GB300", "RTX-PRO-6000"], 80),
}
_UNKNOWN_GPU_GIGABYTES = 8
# Small models leave a GPU idle between launches, so several tasks on one pay.
_SHARES = (1 / 8, 1 / 4, 1 / 2)


def default_gpu_share(model_bytes: int, nodes: Iterable[Resources]) -> float:
    """The least share that holds a task on each of the nodes' GPUs, or 0 if they have none."""
    if not (memories := [_gigabytes(node) for node in nodes if node.get("GPU")]):
        return 0
    needed = next(size for most, size in _TASK_GIGABYTES.items() if model_bytes <= most)
    return next((share for share in _SHARES if share * min(memories) >= needed), 1)


def _gigabytes(node: Resources) -> int:
    known = (size for kind, size in _GPU_GIGABYTES.items() if f"accelerator_type:{kind}" in node)
    return next(known, _UNKNOWN_GPU_GIGABYTES)


def gpu_device() -> str:
    """The device of a task that was given a GPU. It is never the CPU."""
    import torch

    from heron_bench.models.numerics import best_device

    try:
        # `is_available` also holds for a GPU that this build of torch has no kernels for.
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        # A GPU that other tasks have filled does work, and may have room at the next try.
        if "out of memory" not in cause:
            raise InputError(
                f"A task on {socket.gethostname()} was given a GPU, and torch {torch.__version__} "
                f"cannot use it ({cause}). Install a CUDA build of torch that suits the GPU and "
                "its driver, or pass --gpus-per-task 0 to work on the CPU."
            ) from None
    return best_device()
