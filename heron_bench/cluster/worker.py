"""Setting up a process that Ray has started."""

import gc
import logging
import os
import socket
import sys
from functools import cache

import ray

from heron_bench import __version__
from heron_bench.cluster import gpus
from heron_bench.cluster.reaper import Reaper
from heron_bench.cluster.sharing import Share
from heron_bench.errors import HarnessError, InputError, require_room
from heron_bench.logs import log_to, quieten_libraries
from heron_bench.zoo.store import Zoo

_PACKAGE = __name__.partition(".")[0]
# A detector's program may have a watcher that deletes its files once the worker is gone.
_SECONDS_TO_TIDY_UP = 2


def require_shared_zoo(zoo: Zoo, share: Share) -> None:
    """Refuse a node that lacks the driver's zoo, even if it has a copy at the same path."""
    worker = f"The Ray worker on {socket.gethostname()}"
    if not os.access(share.mark, os.R_OK):
        raise InputError(
            f"{worker} cannot see {zoo.root}. Every node must mount the zoo at that path."
        )
    if not (os.access(zoo.root, os.W_OK) and os.access(zoo.log_path, os.W_OK)):
        raise InputError(f"{worker} may not write to {zoo.root}. Check its mount and its user.")
    if (version := share.mark.read_text()) != __version__:
        raise InputError(f"{worker} has heron-bench {__version__}. Install {version} there.")


def require_sound_worker(failure: object, doing: str) -> None:
    """Raise if a worker's failure is one that every other task would meet too."""
    if isinstance(failure, InputError | HarnessError):
        raise failure
    require_room(failure, doing)
    if f"No module named '{_PACKAGE}'" in str(failure):
        raise InputError("A Ray worker lacks heron-bench. Install your clone of it on every node.")


@cache
def _reaper() -> Reaper:
    """The cache keeps it open for as long as the process lives."""
    return Reaper(_SECONDS_TO_TIDY_UP)


@cache
def prepare_worker(zoo: Zoo, cpus: float) -> str:
    """Send all output to the zoo's log, and return the device that Ray allotted."""
    with zoo.log_path.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    logging.getLogger().handlers.clear()
    log_to(zoo.log_path)
    quieten_libraries()
    context = ray.get_runtime_context()
    logging.getLogger(__name__).info(
        "Working on node %s (%s) with %s",
        *(context.get_node_id()[:8], socket.gethostname(), context.get_assigned_resources()),
    )
    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(cpus > 1).lower())
    # Ray misses a detector's processes that have left the worker's process group.
    os.environ.update(_reaper().environment)

    # Collecting garbage would take a quarter of these imports' time, and find none.
    gc.disable()
    import torch

    import heron_bench.models.loading  # noqa: F401
    from heron_bench.models.numerics import keep_freed_memory

    gc.freeze()
    gc.enable()
    torch.set_num_threads(max(int(cpus), 1))
    keep_freed_memory()
    return gpus.gpu_device() if ray.get_gpu_ids() else "cpu"
