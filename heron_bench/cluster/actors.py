"""Running detectors' tasks on long-lived Ray actors.

Ray's own `ActorPool` drops a dead actor and the work queued for it, so the loop is written here.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from heron_bench.cluster.session import Share
from heron_bench.cluster.worker import prepare_worker
from heron_bench.errors import HarnessError
from heron_bench.scoring.tasks import Task
from heron_bench.zoo.store import Zoo

_POLL_SECONDS = 0.2
_FAILED_STARTS_ALLOWED = 3

log = logging.getLogger(__name__)


class Scanner:
    def start(self, zoo: Zoo, cpus: float) -> None:
        self._device = prepare_worker(zoo, cpus)
        from heron_bench.scoring.performing import perform

        self._perform = perform

    def perform(self, task: Task) -> None:
        self._perform(task, self._device)


@dataclass
class _Call:
    actor: Any
    task: Task | None
    """None while the actor starts, which no deadline counts."""
    started: float


class Scanners:
    def __init__(self, zoo: Zoo, share: Share, timeout: float | None = None) -> None:
        self._zoo, self._share, self._timeout = zoo, share, timeout
        self._idle: list[Any] = []
        self._calls: dict[Any, _Call] = {}
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in [*self._idle, *(call.actor for call in self._calls.values())]:
            ray.kill(actor)

    def run(self, tasks: Sequence[Task], on_done: Callable[[Task], None]) -> None:
        """Leave a record for every task, whatever its detector does."""
        waiting, left = deque(tasks), len(tasks)
        crashed_once: set[int] = set()
        while left:
            while waiting and self._idle:
                actor, task = self._idle.pop(), waiting.popleft()
                self._calls[actor.perform.remote(task)] = _Call(actor, task, time.monotonic())
            while len(self._idle) + len(self._calls) < min(self._share.slots, left):
                self._start_actor()
            ready, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
            for reference in dict.fromkeys([*ready, *self._overdue()]):
                call, death = self._calls.pop(reference), None
                if reference in ready:
                    death = self._settle(call, reference)
                else:
                    self._cut_off(call)
                if call.task is None:
                    continue
                # The first death may have been the machine's doing, not the detector's.
                if death and id(call.task) not in crashed_once:
                    crashed_once.add(id(call.task))
                    waiting.append(call.task)
                    continue
                if death:
                    call.task.fail("WorkerDied", death, time.monotonic() - call.started)
                left -= 1
                on_done(call.task)

    def _start_actor(self) -> None:
        share = self._share
        actor = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus)(Scanner).remote()
        self._calls[actor.start.remote(self._zoo, share.cpus)] = _Call(actor, None, 0)  # type: ignore[attr-defined]

    def _overdue(self) -> list[Any]:
        now = time.monotonic()
        return [
            reference
            for reference, call in self._calls.items()
            if self._timeout and call.task and now - call.started > self._timeout * call.task.scans
        ]

    def _cut_off(self, call: _Call) -> None:
        # Cancelling would not reach a hang in native code.
        ray.kill(call.actor)
        assert call.task is not None
        seconds = time.monotonic() - call.started
        call.task.fail("Timeout", f"It ran past the limit of {self._timeout:g} s a scan.", seconds)

    def _settle(self, call: _Call, reference: Any) -> str | None:
        """Take a finished call's result. Returns the cause if its actor died."""
        try:
            ray.get(reference)
        except RayTaskError as error:
            log.error("An actor could not do its work: %s", error)
            ray.kill(call.actor)
            raise error.cause from None
        except (RayActorError, OutOfMemoryError) as error:
            log.error("An actor died: %s", error)
            ray.kill(call.actor)
            self._failed_starts += call.task is None
            if self._failed_starts > _FAILED_STARTS_ALLOWED * self._share.slots:
                raise HarnessError(f"Ray's actors keep dying. See {self._zoo.log_path}.") from None
            return "Its process exited, crashed or ran out of memory, twice."
        self._idle.append(call.actor)
        return None
