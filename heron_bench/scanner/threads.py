"""Giving torch only as many threads as there are cores to spare.

Its threads wait for one another after every operation, so a single one that has to share its core
holds up all the others.
"""

import os
import time

import psutil

from heron_bench.logs import Advance, Progress

_SHORTEST_SAMPLE_SECONDS = 1.0
_FORGIVEN_LOAD = 0.25  # In cores. No machine is quite idle.
# A waiting thread spins this often before it sleeps. The default, 300,000, costs most when cores
# fill up between two samples, and 0 would lose the gain of several threads on small models.
_SPINS = "3000"


def shorten_spin_waits() -> None:
    """Call it before torch is imported, which reads the environment once."""
    os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)


class ThreadBudget:
    """Make it early: the time until the first update is its first sample of the load."""

    def __init__(self) -> None:
        self._most: int | None = None
        self._sample = _sample()

    def update(self) -> None:
        """Fit the threads to the load since the last update, up to torch's own choice."""
        import torch

        if time.monotonic() - self._sample[0] < _SHORTEST_SAMPLE_SECONDS:
            return
        (start, spare_before), (end, spare) = self._sample, (latest := _sample())
        self._sample = latest
        self._most = self._most or torch.get_num_threads()
        cores = int((spare - spare_before) / (end - start) + _FORGIVEN_LOAD)
        if (threads := min(max(cores, 1), self._most)) != torch.get_num_threads():
            torch.set_num_threads(threads)

    def updated_by(self, progress: Progress) -> Progress:
        """`progress`, with an update whenever the work reports."""

        def begin(title: str, items: int, work: float) -> Advance:
            self.update()
            shown = progress(title, items, work)

            def advance(more_items: int, more_work: float) -> None:
                self.update()
                shown(more_items, more_work)

            return advance

        return begin


def _sample() -> tuple[float, float]:
    """The time, and the seconds that this process's cores have spent idle or working for it."""
    now = time.monotonic()
    cores = dict(enumerate(psutil.cpu_times(percpu=True)))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else cores
    idle = sum(times.idle for core, times in cores.items() if core in allowed)
    return now, idle + time.process_time()
