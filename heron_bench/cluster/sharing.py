"""What a task asks of a cluster, and how long it may wait for that."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

from heron_bench.errors import HarnessError

WAIT_VARIABLE = "HERON_WAIT_SECONDS"
_SECONDS_BEFORE_A_WARNING = 60

log = logging.getLogger(__name__)

Resources = dict[str, float]


@dataclass(frozen=True)
class Share:
    """What each trial or actor gets."""

    cpus: float
    gpus: float
    mark: Path
    """A file in the zoo that only this command has, holding the driver's version."""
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


class Queueing:
    """Gives up on a cluster that runs nothing, since Ray itself would wait for ever."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._since: float | None = None
        self._warned = False

    def check(self, served: bool) -> None:
        """Call this often, saying whether any of the command's tasks has a worker."""
        if served:
            self._since, self._warned = None, False
            return
        if self._since is None:
            self._since = time.monotonic()
        waited, share = time.monotonic() - self._since, self._share
        if waited > share.patience:
            raise HarnessError(
                f"Ray found no room for a task of {share} in {share.patience:g} s: {self._why()}. "
                f"Finished work is kept. Repeat the command, or raise {WAIT_VARIABLE}."
            )
        if waited > _SECONDS_BEFORE_A_WARNING and not self._warned:
            self._warned = True
            log.warning("Waiting up to %g s for %s: %s.", share.patience, share, self._why())

    def _why(self) -> str:
        if self._share.slots(list(live_nodes().values())):
            return "other work holds the nodes that have them, or their workers do not start"
        return "no node that has them is up"
