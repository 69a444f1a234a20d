"""A command on a private Ray that is killed, or told to end."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from executors.disturbing import finish, start_endless_scan, wait_for_the_end_of, wait_until

# Like the first process of many containers, it adopts orphans and never waits for them. Ray's
# workers take a dead raylet that nobody has waited for to be alive.
IDLE_INIT = """
import ctypes, subprocess, sys, time
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
command = subprocess.Popen(sys.argv[1:])
time.sleep(600)
"""
HANGS_UP = """
import os, signal
from heron_bench.cli import app
signal.signal(signal.SIGHUP, signal.SIG_IGN)
app.app = lambda **_: os.kill(os.getpid(), signal.SIGHUP)
app.main()
"""
FORKS = """
import os, subprocess, time
from heron_bench.executors.reaper import Reaper
reaper = Reaper()
tagged = subprocess.Popen(["sleep", "600"], env=os.environ | reaper.environment)
if os.fork():
    print(tagged.pid, flush=True)
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="prctl is Linux's")
def test_a_killed_command_leaves_no_process_record_or_folder(launch, built, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        options = {"prefix": [sys.executable, "-c", IDLE_INIT], "env": {"RAY_TMPDIR": scratch}}
        init, _ = start_endless_scan(launch, tmp_path, **options)
        init = psutil.Process(init.pid)
        everything = init.children(recursive=True)
        min(init.children(), key=lambda child: child.create_time()).kill()
        wait_for_the_end_of(everything)
        wait_until(lambda: not list(Path(scratch).iterdir()), seconds=10)
    assert not list(built.root.glob("scans/*/*"))


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGHUP)],
    ids=["kill", "timeout", "closed terminal"],
)
def test_a_request_to_end_acts_as_ctrl_c(send, number, launch, built, tmp_path):
    command, _ = start_endless_scan(launch, tmp_path)
    children = psutil.Process(command.pid).children(recursive=True)
    send(command.pid, number)
    said = [line for line in finish(command, 130).splitlines() if not line.startswith("Scanning")]
    assert [line.partition(",")[0] for line in said] == ["Interrupted. Finished work is kept"]
    wait_for_the_end_of(children)
    assert not list(built.root.glob("scans/*/*"))


def test_a_forked_child_does_not_hold_up_the_reaper(launch):
    command = launch(program=("-c", FORKS))
    tagged = psutil.Process(int(command.stdout.readline()))
    command.kill()
    try:
        wait_for_the_end_of([tagged])
    finally:
        os.killpg(command.pid, signal.SIGKILL)


def test_a_command_under_nohup_outlives_its_terminal(heron):
    heron(program=("-c", HANGS_UP))
