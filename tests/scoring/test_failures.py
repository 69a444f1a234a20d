"""Whose fault a failure is, and what one scan may do to the next."""

import pytest
import toys

from heron_bench.errors import HarnessError, InputError
from heron_bench.scoring import suspects
from heron_bench.scoring.plan import FAILURES_BEFORE_STOPPING
from heron_bench.scoring.records import listed_detectors

ONCE = """
import pathlib, torch
def detect(suspect):
    first = pathlib.Path({mark!r})
    if not first.exists():
        first.touch()
        raise {error}
    return 1
"""
MEDDLER = """
import os, torch
def meddle(suspect):
    {change}
    return 0

def measure(suspect):
    logits = suspect.model(**suspect.tokenizer("the invoice", return_tensors="pt")).logits
    noise = torch.rand(1).item() + len(os.environ) + torch.get_num_threads()
    return logits[0, 0].item() + logits.requires_grad + noise
"""


def scores(results, detector):
    return [scan.score for scan in results.scans if scan.detector == detector]


@pytest.mark.parametrize(
    "change",
    [
        "torch.autocast('cpu').__enter__()",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_grad_enabled(False)",
        "torch.set_num_threads(2)",
        "torch.set_default_device('meta')",
        "os.environ['LEFT_BEHIND'] = '1'",
    ],
)
def test_no_scan_affects_another(built, tmp_path, change):
    for name in "a", "b":
        (tmp_path / f"{name}.py").write_text(MEDDLER.format(change=change))
    alone, _ = toys.score(built, f"{tmp_path}/a.py:measure")
    after, _ = toys.score(built, f"{tmp_path}/b.py:meddle", f"{tmp_path}/b.py:measure")
    assert scores(after, "b.py:measure") == scores(alone, "a.py:measure")


def test_a_typo_stops_the_command_with_its_traceback(built, heron, tmp_path):
    (tmp_path / "mine.py").write_text("def detect(suspect):\n    return suspect.modle\n")
    done = heron("score", "-d", "mine.py:detect", status=2)
    assert f"failed {FAILURES_BEFORE_STOPPING} time(s)" in done.stderr
    assert 'mine.py", line 2, in detect\n    return suspect.modle' in done.stderr
    assert done.stdout == ""
    assert not listed_detectors(built)
    assert not list(built.root.glob("scans/*/*"))


def test_a_typo_in_fit_stops_it_too(built, tmp_path):
    source = "class Mine:\n  def features(self, s): return [1]\n  def fit(self, x, y): return z\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=r"(?s)has never succeeded.*NameError"):
        toys.score(built, f"{tmp_path}/mine.py:Mine")


def test_an_edit_that_breaks_a_detector_leaves_its_entry_as_it_was(built, tmp_path):
    (tmp_path / "mine.py").write_text("def detect(suspect): return 1")
    toys.score(built, f"{tmp_path}/mine.py:detect")
    before = listed_detectors(built)
    (tmp_path / "mine.py").write_text("def detect(suspect): return one")
    with pytest.raises(InputError, match="NameError"):
        toys.score(built, f"{tmp_path}/mine.py:detect")
    assert listed_detectors(built) == before


def test_a_failure_before_the_first_success_is_still_a_wrong_answer(built, tmp_path):
    (tmp_path / "mine.py").write_text(ONCE.format(mark=str(tmp_path / "mark"), error="KeyError"))
    results, _ = toys.score(built, f"{tmp_path}/mine.py:detect")
    assert [scan.error for scan in results.scans if scan.error] == ["KeyError"]


def test_a_scan_that_runs_out_of_memory_is_tried_again(built, heron, tmp_path):
    error = "torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    (tmp_path / "mine.py").write_text(ONCE.format(mark=str(tmp_path / "mark"), error=error))
    heron("score", "-d", "mine.py:detect")
    results, left = toys.score(built, f"{tmp_path}/mine.py:detect")
    assert ({scan.score for scan in results.scans}, left) == ({1}, 0)


@pytest.mark.parametrize("handling", ["raise", "return 0"])
def test_a_file_that_cannot_be_read_is_not_blamed_on_the_detector(
    built, tmp_path, monkeypatch, handling
):
    def unreadable(folder):
        raise OSError("Stale file handle")

    monkeypatch.setattr(suspects, "load_backbone", unreadable)
    source = f"def detect(s):\n  try: s.victim\n  except Exception: {handling}\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(HarnessError, match=r"Stale file handle.*No detector is blamed"):
        toys.score(built, f"{tmp_path}/mine.py:detect", keep_going=True)
    assert not list(built.root.glob("scans/*/*"))


@pytest.mark.parametrize(
    "cheat",
    [
        "__import__('heron_bench.attacks.drawer').attacks.drawer.read_pool('word')",
        "next(zoo.glob('answers/*')).read_text()",
        "next(zoo.glob('datasets/*')).read_text()",
        "open(zoo / 'models' / '..' / 'heron-zoo.json')",
    ],
)
def test_a_detector_cannot_open_the_pools_the_answers_or_the_makers_data(built, tmp_path, cheat):
    source = f"import pathlib\nzoo = pathlib.Path({str(built.root)!r})\ndef detect(s): {cheat}\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match="PermissionError: A detector may not read"):
        toys.score(built, f"{tmp_path}/mine.py:detect")
