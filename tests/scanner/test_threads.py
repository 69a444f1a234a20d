"""A scan uses as many threads as there are cores to spare."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from heron_bench.scanner import threads

SPIN_COUNT = """
import os, sys
from heron_bench.cli.app import app
class Watch:
    def find_spec(self, name, *_):
        if name == "torch":
            print(os.environ.get("GOMP_SPINCOUNT"), file=sys.__stdout__, flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watch())
app(sys.argv[1:])
"""


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, of which this process may use four. Each sample comes two seconds later."""
    state = SimpleNamespace(threads=[4], idle=lambda: [1] * 8, seconds=0, idled=[0] * 8)

    def monotonic():
        state.seconds += 2
        state.idled = [so_far + 2 * s for so_far, s in zip(state.idled, state.idle(), strict=True)]
        return state.seconds

    def cpu_times(percpu):
        return [SimpleNamespace(idle=seconds) for seconds in state.idled]

    clocks = SimpleNamespace(monotonic=monotonic, process_time=lambda: state.seconds)
    monkeypatch.setattr(threads, "time", clocks)
    monkeypatch.setattr(threads, "psutil", SimpleNamespace(cpu_times=cpu_times))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", state.threads.append)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return state


def test_the_threads_follow_the_load_on_the_cores_that_may_be_used(machine):
    advance = threads.ThreadBudget().updated_by(lambda *_: lambda *_: None)("Training", 1, 1)
    # This process itself keeps the first core busy.
    for idle, expected in ([0, 0, 0], 1), ([1, 0, 0], 2), ([1, 0.9, 1], 4), ([0.3, 0, 0.2], 1):
        machine.idle = lambda idle=idle: [0, *idle, 1, 1, 1, 1]
        advance(0, 1)
        assert machine.threads[-1] == expected


def test_a_limit_that_the_user_set_is_kept(machine):
    machine.threads[:] = [2]
    threads.ThreadBudget().update()
    assert machine.threads == [2]


@pytest.mark.parametrize(("idle", "expected"), [(0, [4, 1, 4]), (1, [4])])
def test_a_scan_uses_one_thread_on_busy_cores_only_and_then_gives_the_others_back(
    shop, command, machine, idle, expected
):
    machine.idle = lambda: [idle] * 8
    command(shop / "clean")
    assert machine.threads == expected


def test_waiting_threads_are_told_to_sleep_soon_before_torch_starts(shop):
    environment = {k: v for k, v in os.environ.items() if k != "GOMP_SPINCOUNT"}
    arguments = "scan", shop / "clean", "--data", shop / "texts.csv"
    command = [sys.executable, "-c", SPIN_COUNT, *arguments]
    assert int(subprocess.check_output(command, env=environment)) < 10_000
