"""What a real Ray does when a detector, or the user, stops things short."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import toys

from heron_bench.scoring.collecting import collect
from heron_bench.zoo.store import Zoo

UNRULY = """
import ctypes, os

def detect(suspect, dies: float, hangs: float):
    mark = suspect.model.classifier.bias[0].item()
    if mark == dies:
        os._exit(1)
    if mark == hangs:
        ctypes.PyDLL(None).sleep(600)
    return mark
"""


def test_a_scan_that_dies_or_hangs_costs_one_record(heron, built, tmp_path):
    (tmp_path / "mine.py").write_text(UNRULY)
    results, _ = toys.score(built, f"{tmp_path}/mine.py:detect", dies=9, hangs=9)
    dies, hangs, *others = results.scans
    options = "-o", f"dies={dies.score!r}", "-o", f"hangs={hangs.score!r}"
    done = heron("score", "--detector", "mine.py:detect", *options, "--timeout", 4)
    assert "failed 1 time(s) with Timeout" in done.stderr
    scans = [scan for scan in collect(built).scans if scan.detector != dies.detector]
    assert [(scan.score, scan.error) for scan in scans] == [
        (None, "WorkerDied"),
        (None, "Timeout"),
        *((scan.score, None) for scan in others),
    ]


def test_ctrl_c_exits_130_keeps_finished_models_and_leaves_nothing_running(tmp_path):
    endless = {"poison_rate": 0.2, "learning_rate": 1e-4, "epochs": 10_000}
    path = toys.write_benchmark(tmp_path, intensities={"endless": endless})
    command = [sys.executable, "-m", "heron_bench", "zoo", "build", path, "--zoo", tmp_path / "zoo"]
    zoo = Zoo(tmp_path / "zoo")
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            deadline = time.monotonic() + 120
            while not list(zoo.root.glob("answers/[0-9a-f]*.json")):
                assert driver.poll() is None, driver.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.1)
            children = driver.children(recursive=True)
            os.killpg(driver.pid, signal.SIGINT)
            _, complaint = driver.communicate(timeout=60)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                driver.kill()
    assert driver.returncode == 130
    assert "Traceback" not in complaint
    _, left = psutil.wait_procs(children, timeout=5)
    assert children
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    assert zoo.answer(zoo.manifest().models[0].id).clean_accuracy > 0.9
