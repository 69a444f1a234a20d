"""Running detectors' tasks on long-lived Ray actors.

Ray's own `ActorPool` drops a dead actor and the work queued for it, so the loop is written here.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from heron_bench.errors import HarnessError
from heron_bench.executors.resources import SchedulingTimeout, TaskResources, live_nodes
from heron_bench.executors.worker import DetectorActor, require_sound_worker
from heron_bench.scoring.records import Task, TaskResult
from heron_bench.zoo.store import Store

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_NODE_COUNTS = 1
_FAILED_STARTS_ALLOWED = 3
_LOST_NODES_ALLOWED = 5
_FEWEST_ACTORS_TO_GROW_BY = 8

log = logging.getLogger(__name__)


@dataclass
class _Job:
    task: Task
    crashed: bool = False
    lost_nodes: int = 0


@dataclass
class _Actor:
    handle: Any
    node: str | None = None
    """None until Ray has placed it."""
    job: _Job | None = None
    """None while it starts, which no time-out counts."""
    job_started: float = 0


@dataclass
class _Backlog:
    """The unfinished tasks of one `run`."""

    left: int
    on_done: Callable[[Task, TaskResult], None]
    waiting: deque[_Job]
    crashed: deque[_Job] = field(default_factory=deque)
    """Tried once more, each alone, since a neighbour may have taken the memory."""

    def finish(self, job: _Job, result: TaskResult) -> None:
        self.left -= 1
        self.on_done(job.task, result)


class DetectorActors:
    def __init__(
        self, store: Store, resources: TaskResources, timeout: float | None = None
    ) -> None:
        self._store, self._resources, self._timeout = store, resources, timeout
        self._scanner: Any = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(
            DetectorActor
        )
        self._idle: list[_Actor] = []
        self._calls: dict[Any, _Actor] = {}
        self._scheduling = SchedulingTimeout(resources)
        self._slots, self._slots_counted = 0, -math.inf
        self._most_actors = self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors():
            ray.kill(actor.handle)

    def run(self, tasks: Sequence[Task], on_done: Callable[[Task, TaskResult], None]) -> None:
        """Get a result for every task, whatever its detector does."""
        backlog = _Backlog(len(tasks), on_done, deque(map(_Job, tasks)))
        while backlog.left:
            self._dispatch(backlog)
            self._resize(backlog.left)
            ray.wait(list(self._calls), timeout=_POLL_SECONDS)
            # All that are ready, or a driver that was held up would take them for overdue.
            now = time.monotonic()
            ready, busy = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
            for call in ready:
                self._settle(call, backlog)
            for call in busy:
                self._cut_off_if_overdue(call, now, backlog)
            self._scheduling.check(served=any(actor.node for actor in self._actors()))

    def _actors(self) -> list[_Actor]:
        return [*self._idle, *self._calls.values()]

    def _dispatch(self, backlog: _Backlog) -> None:
        while backlog.waiting and self._idle:
            self._assign(backlog.waiting.popleft())
        if backlog.crashed and self._idle and not any(a.job for a in self._calls.values()):
            self._assign(backlog.crashed.popleft())

    def _assign(self, job: _Job) -> None:
        actor = self._idle.pop()
        actor.job, actor.job_started = job, time.monotonic()
        self._calls[actor.handle.run_task.remote(job.task)] = actor

    def _resize(self, tasks_left: int) -> None:
        if time.monotonic() - self._slots_counted > _SECONDS_BETWEEN_NODE_COUNTS:
            self._slots = self._resources.slots(list(live_nodes().values()))
            self._slots_counted = time.monotonic()
        # Actors that find no room are what makes an autoscaler add nodes.
        spare = max(self._slots, _FEWEST_ACTORS_TO_GROW_BY) if self._resources.may_grow else 0
        wanted = min(max(self._slots + spare, 1), tasks_left)
        self._most_actors = max(self._most_actors, wanted)
        lacking = wanted - len(self._actors())
        for _ in range(lacking):
            handle = self._scanner.remote()
            self._calls[handle.node.remote()] = _Actor(handle)
        unplaced = [call for call, actor in self._calls.items() if actor.node is None]
        for call in unplaced[::-1][: max(-lacking, 0)]:
            ray.kill(self._calls.pop(call).handle)

    def _start(self, actor: _Actor) -> None:
        self._calls[actor.handle.start.remote(self._store, self._resources)] = actor

    def _settle(self, call: Any, backlog: _Backlog) -> None:
        actor = self._calls.pop(call)
        try:
            result = ray.get(call)
        except RayError as error:
            self._handle_failure(actor, error, backlog)
            return
        job, actor.job = actor.job, None
        if actor.node is None:
            actor.node = result
            self._start(actor)
        elif job and _spoils_the_process(result):
            ray.kill(actor.handle)
        else:
            self._failed_starts = 0
            self._idle.append(actor)
        if job and result.out_of_memory and not job.crashed:
            job.crashed = True
            backlog.crashed.append(job)
        elif job:
            backlog.finish(job, result)

    def _cut_off_if_overdue(self, call: Any, now: float, backlog: _Backlog) -> None:
        actor = self._calls[call]
        job, seconds = actor.job, now - actor.job_started
        if job and self._timeout and seconds > self._timeout * job.task.scans:
            # Cancelling would not reach a hang in native code.
            ray.kill(self._calls.pop(call).handle)
            message = f"It ran past the limit of {self._timeout:g} s a scan."
            backlog.finish(job, job.task.failed("Timeout", message, seconds))

    def _handle_failure(self, actor: _Actor, error: RayError, backlog: _Backlog) -> None:
        """Blame the detector only for the second death of a task on a node that is still up."""
        log.error("An actor failed: %s", error)
        ray.kill(actor.handle)
        cause = error.cause if isinstance(error, RayTaskError) else error
        require_sound_worker(cause, "scanning")
        if isinstance(error, RayTaskError):
            raise self._giving_up(f"An actor failed with {type(cause).__name__}: {cause}")
        # Whatever killed this one may have killed the idle ones, so each must answer again.
        while self._idle:
            self._start(self._idle.pop())
        if (job := actor.job) is None:
            self._failed_starts += 1
            if self._failed_starts > _FAILED_STARTS_ALLOWED * self._most_actors:
                raise self._giving_up("Ray's actors keep dying as they start")
        elif isinstance(error, ActorUnavailableError) or actor.node not in live_nodes():
            job.lost_nodes += 1
            if job.lost_nodes > _LOST_NODES_ALLOWED:
                raise self._giving_up(f"Nodes keep getting lost under {job.task.detector.name}")
            (backlog.crashed if job.crashed else backlog.waiting).append(job)
        elif not job.crashed:
            job.crashed = True
            backlog.crashed.append(job)
        else:
            message = "Its process exited, crashed or ran out of memory, twice."
            seconds = time.monotonic() - actor.job_started
            backlog.finish(job, job.task.failed("WorkerDied", message, seconds))

    def _giving_up(self, reason: str) -> HarnessError:
        return HarnessError(
            f"{reason.rstrip('.')}. {self._store.log_location} has more. Finished scans are kept."
        )


def _spoils_the_process(result: TaskResult) -> bool:
    """After some of its errors, CUDA fails every later call. A new process also frees memory."""
    failure = result.record.failure
    return result.out_of_memory or bool(failure and "CUDA" in failure.message)
