"""What runs inside the processes that Ray starts."""

import gc
import logging
import os
import signal
import socket
import sys
import time
from functools import cache

import ray

from heron_bench.errors import HarnessError, InputError, require_room
from heron_bench.executors.reaper import Reaper
from heron_bench.executors.resources import TaskResources, gpu_device
from heron_bench.logs import log_to, quieten_libraries
from heron_bench.scoring.records import Task, TaskResult
from heron_bench.zoo.store import Store

_PACKAGE = __name__.partition(".")[0]
# A detector's program may have a watcher that deletes its files once the worker is gone.
_SECONDS_TO_TIDY_UP = 2
_SECONDS_OF_A_LONG_TASK = 1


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
def prepare_worker(store: Store, resources: TaskResources) -> str:
    """Check the zoo, send all output to its log, and return the device that Ray allotted."""
    store.require_sentinel(resources.sentinel)
    with store.log_path.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    logging.getLogger().handlers.clear()
    log_to(store.log_path)
    quieten_libraries()
    context = ray.get_runtime_context()
    logging.getLogger(__name__).info(
        "Working on node %s (%s) with %s",
        *(context.get_node_id()[:8], socket.gethostname(), context.get_assigned_resources()),
    )
    store.save_log()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(resources.cpus > 1).lower())
    # Ray misses a detector's processes that have left the worker's process group.
    os.environ.update(_reaper().environment)

    # Collecting garbage would take a quarter of these imports' time, and find none.
    gc.disable()
    import torch

    import heron_bench.models.checkpoint  # noqa: F401
    from heron_bench.models.numerics import keep_freed_memory

    gc.freeze()
    gc.enable()
    torch.set_num_threads(max(int(resources.cpus), 1))
    keep_freed_memory()
    return gpu_device() if ray.get_gpu_ids() else "cpu"


class DetectorActor:
    def node(self) -> str:
        """Answers as soon as Ray has placed the actor."""
        return str(ray.get_runtime_context().get_node_id())

    def start(self, store: Store, resources: TaskResources) -> None:
        self._store, self._device = store, prepare_worker(store, resources)
        # Ray would raise SystemExit in the running detector, which would get the blame.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        from heron_bench.models.numerics import release_freed_memory
        from heron_bench.scoring.runner import run_task

        self._run_task, self._release_memory = run_task, release_freed_memory

    def run_task(self, task: Task) -> TaskResult:
        started = time.perf_counter()
        self._store.refresh()
        try:
            result = self._run_task(self._store, task, self._device)
        except Exception:
            raise
        except BaseException as error:  # No signal reaches an actor, so a detector raised it.
            result = task.failed(type(error).__name__, "", time.perf_counter() - started)
        finally:
            self._store.save_log()
        # A short task leaves few gaps in the heap, and would spend its time on page faults.
        if time.perf_counter() - started > _SECONDS_OF_A_LONG_TASK:
            self._release_memory()
        return result
