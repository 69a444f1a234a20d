"""Where work runs: in this process (`local`), or on Ray (`cluster`). Nothing else imports Ray."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeVar

from heron_bench.scoring.records import Task, TaskResult
from heron_bench.zoo.store import Store


class TrainingJob(Protocol):
    @property
    def grid_point(self) -> dict[str, object]: ...

    @property
    def makes(self) -> set[str]:
        """The ids of the models that it trains."""

    @property
    def needs(self) -> set[str]:
        """The ids of the models that earlier jobs must have finished."""


Job = TypeVar("Job", bound=TrainingJob)
RunTasks = Callable[[Sequence[Task], Callable[[Task, TaskResult], None]], None]
"""Gets a result for every task, and reports each as it comes."""


class Executor(Protocol):
    """It starts nothing until `prepare` is called, and ends all that it started on exit."""

    is_local: bool

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def prepare(self, store: Store, model_bytes: int) -> int:
        """Get ready for models of this size, and return how many jobs can run at once."""

    def train(
        self, store: Store, jobs: Sequence[Job], function: str, on_done: Callable[[Job], None]
    ) -> None:
        """Call `function(store, job, device)` for each job in order. It is an import path."""

    def scanners(self, store: Store, timeout: float | None) -> AbstractContextManager[RunTasks]:
        """Workers that run detectors for as long as the block lasts."""
