"""Running work in the calling process, where prints, breakpoints and tracebacks reach the user."""

import bdb
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from heron_bench.executors import Job, RunTasks
from heron_bench.scoring.records import Task, TaskResult
from heron_bench.zoo.store import Store


class LocalExecutor:
    """It uses as many threads as a Ray worker would, since their number decides the last digits."""

    is_local = True

    def __init__(self, cpus_per_task: float = 1, gpus_per_task: float | None = None) -> None:
        self._threads, self._may_use_gpu = max(int(cpus_per_task), 1), gpus_per_task != 0
        self._exit_stack = ExitStack()
        self.device = "cpu"
        self.last_error: BaseException | None = None
        """The last exception that a detector raised."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def prepare(self, store: Store, model_bytes: int = 0) -> int:
        import torch

        from heron_bench.models.checkpoint import quiet_transformers
        from heron_bench.models.numerics import best_device
        from heron_bench.scoring.runner import isolated

        # A notebook gets its own settings and generators back afterwards.
        self._exit_stack.enter_context(isolated())
        self._exit_stack.enter_context(quiet_transformers())
        torch.set_num_threads(self._threads)
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)
        self.device = best_device() if self._may_use_gpu else "cpu"
        return 1

    def train(
        self, store: Store, jobs: Sequence[Job], function: str, on_done: Callable[[Job], None]
    ) -> None:
        for job in jobs:
            pkgutil.resolve_name(function)(store, job, self.device)
            on_done(job)

    @contextmanager
    def scanners(self, store: Store, timeout: float | None) -> Iterator[RunTasks]:
        """There is no time limit, since nothing could stop a detector in native code."""
        from heron_bench.scoring.runner import run_task

        def run(tasks: Sequence[Task], on_done: Callable[[Task, TaskResult], None]) -> None:
            for task in tasks:
                on_done(task, run_task(store, task, self.device, self._keep_for_debugger))

        yield run

    def _keep_for_debugger(self, error: BaseException) -> None:
        if isinstance(error, bdb.BdbQuit):
            raise KeyboardInterrupt from None
        self.last_error = error
        # `pdb.pm()` and IPython's %debug look here, under names that differ between Pythons.
        vars(sys).update(last_exc=error, last_value=error, last_traceback=error.__traceback__)
