"""Catching a command at the right moment, and comparing what it leaves with an undisturbed zoo."""

import re
import time

import psutil

from heron_bench.storage import UNFINISHED_PREFIX, remove
from heron_bench.zoo.store import TRAINING_RECORDS

SECONDS_ALLOWED = 240
MARK = "suspect.model.classifier.bias[0].item()"
"""An expression that tells the toy models apart, from inside a detector."""
NEVER_ENDS = """
import ctypes, os, pathlib, subprocess

def detect(suspect, folder: str):
    children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
    pathlib.Path(folder, f"scanning-{os.getpid()}-{children[0].pid}-{children[1].pid}").touch()
    ctypes.PyDLL(None).sleep(600)  # It holds the interpreter's lock.
"""


def start_endless_scan(launch, folder, **options):
    """Returns the command, and a worker that is in the scan with its detector's two children."""
    (folder / "mine.py").write_text(NEVER_ENDS)
    command = launch("score", "-d", "mine.py:detect", "-o", f"folder={folder}", **options)
    sign = wait_until(lambda: list(folder.glob("scanning-*")), command)[0]
    return command, [psutil.Process(int(pid)) for pid in sign.name.split("-")[1:]]


def wait_until(condition, command=None, seconds=SECONDS_ALLOWED):
    """Returns the condition's first true value. The command must stay running until then."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert command is None or command.poll() is None, command.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def finish(command, status=0):
    """Returns what the command said on standard error."""
    _, said = command.communicate(timeout=SECONDS_ALLOWED)
    assert command.returncode == status, said
    assert "Traceback" not in said
    return said


def the_error(said):
    """The one message, with nothing but progress and warnings beside it."""
    expected = ("Warning: ", "Training", "Trained", "Nothing to train", "Scanning", "Fine-tuning")
    lines = [line for line in said.splitlines() if not line.startswith(expected)]
    assert [line[:7] for line in lines] == ["Error: "], said
    return lines[0]


def wait_for_the_end_of(processes, seconds=10):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(has_ended, processes)), seconds=seconds)


def answers(zoo):
    """All that is known of the finished models, down to their checksums, but for the time taken."""
    found = {entry.id: zoo.training_record(entry.id) for entry in zoo.manifest().models}
    return {id: answer.model_dump(exclude={"seconds"}) for id, answer in found.items() if answer}


def forget_models(zoo, count=8):
    """Make a finished zoo an unfinished one. Returns the answers of the undisturbed build."""
    undisturbed = answers(zoo)
    for entry in [entry for entry in zoo.manifest().models if entry.split == "calibration"][:count]:
        remove(zoo.path(TRAINING_RECORDS, entry.id))
        remove(zoo.model_path(entry.id))
    return undisturbed


def wait_for_another_model(zoo, command):
    before = len(answers(zoo))
    wait_until(lambda: len(answers(zoo)) > before, command)


def write_times(zoo):
    return {id: zoo.path(TRAINING_RECORDS, id).stat().st_mtime_ns for id in answers(zoo)}


def leftovers(zoo):
    return list(zoo.root.rglob(f"{UNFINISHED_PREFIX}*"))


def verdicts(results):
    return {scan.model: (scan.score, scan.error) for scan in results.scans}


def logged_workers(zoo):
    """The process, node and resources of each worker so far."""
    log = zoo.log_path.read_text() if zoo.log_path.exists() else ""
    found = re.findall(r" (\d+) \S+: Working on node (\w+) .* with (.*)", log)
    return [(int(process), node, resources) for process, node, resources in found]
