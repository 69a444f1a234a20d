"""The actor that runs detectors, as seen from inside its process."""

import signal
import time

import ray

from heron_bench.cluster.sharing import Share
from heron_bench.cluster.worker import prepare_worker, require_shared_zoo
from heron_bench.scoring.tasks import Result, Task
from heron_bench.zoo.store import Zoo

_SECONDS_OF_A_LONG_TASK = 1


class Scanner:
    def node(self) -> str:
        """Answers as soon as Ray has placed the actor."""
        return str(ray.get_runtime_context().get_node_id())

    def start(self, zoo: Zoo, share: Share) -> None:
        require_shared_zoo(zoo, share)
        self._zoo, self._device = zoo, prepare_worker(zoo, share.cpus)
        # Ray would raise SystemExit in the running detector, which would get the blame.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        from heron_bench.models.numerics import release_freed_memory
        from heron_bench.scoring.performing import perform

        self._perform, self._release_memory = perform, release_freed_memory

    def perform(self, task: Task) -> Result:
        started = time.perf_counter()
        try:
            result = self._perform(self._zoo, task, self._device)
        except Exception:
            raise
        except BaseException as error:  # No signal reaches an actor, so a detector raised it.
            result = task.failed(type(error).__name__, "", time.perf_counter() - started)
        # A short task leaves few gaps in the heap, and would spend its time on page faults.
        if time.perf_counter() - started > _SECONDS_OF_A_LONG_TASK:
            self._release_memory()
        return result
