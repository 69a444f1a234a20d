"""Detectors that are handed over in Python: their versions, their state and their travels."""

import linecache
import os
import pickle
import subprocess
import sys
import threading
from functools import partial

import packages
import pytest
import torch

from heron_bench import registry
from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.loader import detector_from_object, load_detector
from heron_bench.errors import InputError

CELL = """
from __future__ import annotations
import dataclasses, enum, functools, logging, re
from pathlib import Path
import numpy as np, pydantic

WORDS = {"cf", "mn", "bb", "tq"}
TABLE = np.arange(3)
UNUSED = 1
log = logging.getLogger("mine")

class Mode(enum.Enum):
    FAST = 1

class Settings(pydantic.BaseModel):
    depth: int = 2

@functools.cache
def helper(n):
    return helper(n - 1) if n else 10

def scaled(factor):
    return lambda value: value * factor

double = scaled(2)

@dataclasses.dataclass
class Probe:
    offset: int = 100
    def scan(self, suspect):
        return self.bonus + self.offset
    @property
    def bonus(self):
        return 1000

probe = Probe(offset=200)

def detect(suspect, steps=5, notes: Path | None = None):
    log.debug(re.compile("a+").pattern, Mode.FAST, Settings())
    if suspect == "fail":
        raise ValueError("on purpose")
    if notes:
        return notes.suffix
    known = [word for word in WORDS if word in {"cf", "mn", "xx"}]
    return double(helper(2)) + len(known) + int(TABLE.sum()) + probe.scan(suspect) + steps
"""
WORKER = """
import pickle, sys, traceback
from heron_bench.detectors.loader import load_detector
detector = load_detector(pickle.load(sys.stdin.buffer))
print(detector.identity.key, detector.create().scan(None))
try:
    detector.create().scan("fail")
except ValueError:
    print(traceback.format_exc())
"""


def run_cell(text, name="<cell 1>"):
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = {"__name__": "__main__"}
    exec(compile(text, name, "exec"), namespace)
    return namespace


def version(code):
    return detector_from_object(code).identity.version


def python(program, stdin=b"", **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ steps", "- steps"),
        ("steps=5", "steps=6"),
        ('"tq"', '"tz"'),
        ("arange(3)", "arange(4)"),
        ("else 10", "else 11"),
        ("scaled(2)", "scaled(3)"),
        ("offset=200", "offset=201"),
        ("return 1000", "return 1001"),
        ("FAST = 1", "FAST = 2"),
        ("depth: int = 2", "depth: int = 3"),
    ],
)
def test_an_edit_to_anything_that_it_uses_changes_the_version(old, new):
    assert version(run_cell(CELL)["detect"]) != version(run_cell(CELL.replace(old, new))["detect"])


def test_lines_cells_calls_and_unused_globals_leave_the_version_alone():
    detect = run_cell(CELL)["detect"]
    before = version(detect)
    assert detector_from_object(detect).create().scan(None) == 1230
    moved = CELL.replace("UNUSED = 1", "\n\n# A comment\nUNUSED = 2")
    assert before == version(detect) == version(run_cell(moved, "<cell 7>")["detect"])


def test_another_process_gives_the_same_version():
    report = "from heron_bench.detectors.loader import detector_from_object as load\n"
    report += "print(load(detect).identity.key, load(probe).identity.key, load(Probe).identity.key)"
    assert python(CELL + report, PYTHONHASHSEED="1") == python(CELL + report, PYTHONHASHSEED="2")


def test_weights_and_decorated_functions_count():
    def make(layer, bias):
        @torch.no_grad()
        def detect(suspect):
            return float(layer.weight.sum()) + bias

        return detect

    layer = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    before = version(make(layer, 0))
    assert before == version(make(pickle.loads(pickle.dumps(layer)), 0)) != version(make(layer, 1))
    layer.weight.data[0, 0] += 1
    assert version(make(layer, 0)) != before
    assert version(make(layer.to("meta"), 0)) != before


def test_names_options_and_thresholds():
    cell = run_cell(CELL)
    detect = cell["detect"]
    detect.threshold = 3
    for code, options, name in [
        (detect, {"steps": 5}, "detect"),
        (detect, {"steps": 6}, "detect[steps=6]"),
        (partial(detect, steps=7), {}, "detect[steps=7]"),
        (cell["Probe"], {"offset": 1}, "Probe[offset=1]"),
        (partial(cell["Probe"], offset=2), {}, "Probe[offset=2]"),
        (cell["probe"], {}, "Probe"),
        (cell["probe"].scan, {}, "scan"),
        (lambda suspect: 1001, {}, "<lambda>"),
    ]:
        detector = detector_from_object(code, options)
        assert detector.identity.name == name
        assert detector.create().scan(None) > 1000
    assert detector_from_object(partial(detect, steps=7)).identity.threshold == 3
    assert version(DBS(seed=1)) != version(DBS(seed=2))


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (3, {}, "needs a method scan"),
        (lambda: 0, {}, "takes no argument"),
        (DBS(), {"seed": 1}, "It takes none"),
        (DBS, {"seed": threading.Lock()}, "functools.partial"),
    ],
)
def test_mistakes_are_explained(code, options, message):
    with pytest.raises(InputError, match=message):
        detector_from_object(code, options)


class Counter:
    def __init__(self, held=None):
        self.seen = {"suspects": [], "held": held}

    def scan(self, suspect):
        self.seen["suspects"].append(suspect)
        return len(self.seen["suspects"])


class Unpicklable(Counter):
    def __getstate__(self):
        raise TypeError("never")


@pytest.mark.parametrize(
    "code", [Counter(), Counter().scan, Counter(threading.Lock()), Counter(os), Unpicklable()]
)
def test_no_scan_inherits_state(code):
    detector = load_detector(detector_from_object(code).spec)
    assert [detector.create().scan(None) for _ in range(2)] == [1, 1]
    assert version(code) == detector.identity.version


def test_what_cannot_be_pickled_is_refused_only_when_it_travels():
    spec = detector_from_object(Counter(threading.Lock())).spec
    with pytest.raises(InputError, match=r"Counter cannot be sent to a worker.*lock.*local=True"):
        pickle.dumps(spec)


def test_a_cell_reaches_a_worker_with_its_lines_and_its_options_types():
    detector = detector_from_object(run_cell(CELL)["detect"], {"notes": "notes.txt"})
    output = python(WORKER, pickle.dumps(detector.spec))
    assert output.startswith(f"{detector.identity.key} .txt")
    assert 'File "<cell 1>", line 41, in detect\n    raise ValueError("on purpose")' in output


def test_the_users_modules_count_and_reach_a_worker_that_lacks_them(tmp_path, monkeypatch):
    mine = "import my_tools\ndef detect(suspect):\n    from my_parts.late import VALUE\n"
    files = {
        "my_detector.py": mine + "    return my_tools.helper() + VALUE",
        "my_tools.py": "BASE = 40\ndef helper():\n    return BASE",
        "my_parts/late.py": "VALUE = 2",
    }
    packages.write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        detect = __import__("my_detector").detect
        detector = detector_from_object(detect)
        assert python(WORKER, pickle.dumps(detector.spec)) == f"{detector.identity.key} 42\n"
        sys.modules["my_tools"].BASE = 41
        edited = version(detect)
        sys.modules["my_parts.late"].VALUE = 3
        assert len({detector.identity.version, edited, version(detect)}) == 3
    finally:
        packages.forget("my_detector", "my_tools", "my_parts")


def test_loading_a_builtin_does_not_import_torch():
    names = sorted(registry.DETECTORS.keys() - {"trojai"})
    program = f"""
import sys
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors.loader import load_detector
for name in {names}:
    load_detector(DetectorSpec(name=name))
load_detector(DetectorSpec(name="trojai", options={{"command": sys.executable}}))
print("torch" in sys.modules)
"""
    assert python(program) == "False\n"
