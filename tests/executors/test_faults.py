"""What a private Ray does when a detector, the disk or the user stops things short."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import toys
from executors.disturbing import (
    MARK,
    answers,
    finish,
    forget_models,
    leftovers,
    the_error,
    verdicts,
    wait_for_another_model,
    wait_for_the_end_of,
    wait_until,
    write_times,
)

from heron_bench.scoring.plan import collect
from heron_bench.zoo.store import Store

UNRULY = f"""
import ctypes, os, pathlib, resource, signal, time
import psutil

cuda_is_broken = False

def dies():
    if (tried := pathlib.Path(__file__).with_name("tried")).exists():
        os._exit(1)
    tried.touch()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)

def hangs():
    ctypes.PyDLL(None).sleep(600)

def breaks_cuda():
    global cuda_is_broken
    cuda_is_broken = True
    raise RuntimeError("CUDA error: device-side assert triggered")

def exhausts_memory():
    limits, hoard = resource.getrlimit(resource.RLIMIT_AS), []
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, limits[1]))
    try:
        while True:
            hoard.append(bytearray(4 * 10**7))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

def interrupts():
    raise KeyboardInterrupt

FAULTS = [
    hangs, dies, breaks_cuda, exhausts_memory, interrupts, lambda: 1 / 0, lambda: float("nan")
]

def detect(suspect, marks: list[float]):
    assert not cuda_is_broken
    mark = {MARK}
    if mark in marks and not pathlib.Path(__file__).with_name("mended").exists():
        return FAULTS[marks.index(mark)]()
    return mark
"""
FAILURES = ["Timeout", "WorkerDied", "RuntimeError", "MemoryError", "KeyboardInterrupt"]
FAILURES += ["ZeroDivisionError", "BadAnswerError"]
# It tidies up after itself, so there would be room for a record of its failure.
NEEDS_SCRATCH_SPACE = f"""
import tempfile

def detect(suspect, folder: str):
    with tempfile.TemporaryFile(dir=folder) as scratch:
        scratch.write(bytes(3 * 10**6))
    return {MARK}
"""


def test_a_detector_that_misbehaves_costs_one_record_each_time(heron, built, tmp_path):
    (tmp_path / "mine.py").write_text(UNRULY)
    name = f"{tmp_path}/mine.py:detect"
    undisturbed = verdicts(toys.score(built, name, marks=[])[0])
    shutil.rmtree(built.root / "detectors")
    expected = dict(zip(undisturbed, ((None, kind) for kind in FAILURES), strict=False))
    marks = [undisturbed[model][0] for model in expected]
    done = heron("score", "--detector", name, "-o", f"marks={marks}", "--timeout", 6)
    assert "with Timeout" in done.stderr
    assert verdicts(collect(built)) == undisturbed | expected

    (tmp_path / "mended").touch()
    results, repeated = toys.score(built, name, marks=marks, retry_failed=True)
    assert (verdicts(results), repeated) == (undisturbed, len(FAILURES))


def test_ctrl_c_exits_130_keeps_finished_models_and_leaves_nothing_running(launch, built, tmp_path):
    undisturbed = forget_models(built)
    command = launch("zoo", "build", "toy.yaml")
    wait_for_another_model(built, command)
    children, kept = psutil.Process(command.pid).children(recursive=True), write_times(built)
    os.killpg(command.pid, signal.SIGINT)
    assert "Interrupted. Finished work is kept" in finish(command, status=130)
    wait_for_the_end_of(children)

    toys.build(tmp_path / "toy.yaml", built)
    assert answers(built) == undisturbed
    assert write_times(built).items() > kept.items()


def test_ctrl_c_while_ray_starts_leaves_nothing_running(launch, built):
    command = launch("score", "--detector", "always")
    driver = psutil.Process(command.pid)
    # Once Ray's own children appear, which it has not yet taken note of.
    wait_until(lambda: len(driver.children(recursive=True)) > len(driver.children()), command)
    children = driver.children(recursive=True)
    os.killpg(command.pid, signal.SIGINT)
    finish(command, status=130)
    wait_for_the_end_of(children)


def test_a_second_command_is_refused_and_a_killed_one_resumes_in_a_copy(launch, built, tmp_path):
    undisturbed = forget_models(built)
    # A killed command cannot remove Tune's temporary folder.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = launch("zoo", "build", "toy.yaml", env={"TMPDIR": scratch})
        wait_for_another_model(built, command)
        command.send_signal(signal.SIGSTOP)
        children = psutil.Process(command.pid).children(recursive=True)
        second = finish(launch("zoo", "build", "toy.yaml"), status=2)
        assert "Another heron-bench command is writing" in the_error(second)
        command.kill()
        wait_for_the_end_of(children)
    assert leftovers(built)
    with built.locked():
        copy = Store(shutil.copytree(built.root, tmp_path / "copy"))
    shutil.rmtree(built.root)

    kept = write_times(copy)
    toys.build(tmp_path / "toy.yaml", copy)
    assert answers(copy) == undisturbed
    assert write_times(copy).items() > kept.items()
    assert leftovers(copy) == []


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 20 MB, which goes away with the process that holds it."""
    (mount := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=20m tmpfs "$0" && echo mounted && read _'
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no mount namespaces")
        yield Path(f"/proc/{holder.pid}/root{mount}")


def fill(disk, leaving=0):
    (disk / "ballast").unlink(missing_ok=True)
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))


def test_a_full_disk_gives_one_message_and_is_nobody_s_failure(launch, built, small_disk, tmp_path):
    undisturbed = forget_models(built, count=2)
    zoo = Store(shutil.copytree(built.root, small_disk / "zoo"))
    kept = write_times(zoo)

    def stopped_by_the_disk(command):
        error = the_error(finish(command, status=1))
        assert error.startswith("Error: The disk is full (No space left on device, while ")
        assert leftovers(zoo) == []
        return error

    # It fills up after the command has checked for room, and left its mark for the workers.
    command = launch("zoo", "build", "toy.yaml", "--zoo", zoo.root)
    wait_until(lambda: [f for f in zoo.root.glob(".unfinished-*") if not f.suffix], command)
    command.send_signal(signal.SIGSTOP)
    fill(small_disk, leaving=2**15)
    command.send_signal(signal.SIGCONT)
    assert "/zoo/models/" in stopped_by_the_disk(command)
    assert write_times(zoo) == kept

    fill(small_disk, leaving=10**6)
    (tmp_path / "mine.py").write_text(NEEDS_SCRATCH_SPACE)
    detector = {"name": f"{tmp_path}/mine.py:detect", "options": {"folder": str(small_disk)}}
    with (tmp_path / "toy.yaml").open("a") as benchmark:
        benchmark.write(f"detectors: [{detector}]\n")
    error = stopped_by_the_disk(launch("run", "toy.yaml", "--zoo", zoo.root))
    assert f"mine.py:detect[folder={small_disk}] was running" in error
    assert answers(zoo) == undisturbed

    (small_disk / "ballast").unlink()
    results, scanned = toys.score(zoo, detector["name"], **detector["options"])
    assert [scan.error for scan in results.scans] == [None] * scanned

    fill(small_disk, leaving=2**14)
    stopped_by_the_disk(launch("leaderboard", "--zoo", zoo.root, "--out", small_disk / "out"))
    assert not list(small_disk.glob("out/**/.unfinished-*"))
    assert verdicts(collect(zoo)) == verdicts(results)
