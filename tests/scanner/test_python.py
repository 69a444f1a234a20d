"""`scan` in a script and in a notebook."""

import os
import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from heron_bench.errors import InputError
from heron_bench.scanner.scan import scan

MINE = """
import os, torch
from heron_bench.detectors import Finding
def detect(suspect, score: float = 0, phrase: str = "zebra"):
    os.environ["LEFT_BEHIND"] = "1"
    torch.set_num_threads(3)
    return Finding(score, phrase, 1)
detect.threshold, detect.keeps_threshold = 0.5, True
def crash(suspect):
    raise ZeroDivisionError
"""


@pytest.fixture
def mine(shop, tmp_path):
    """Scans the clean model with a detector of `MINE`."""
    (tmp_path / "mine.py").write_text(MINE)

    def run(data=str(shop / "texts.csv"), name="detect", **details):
        detector = f"{tmp_path}/mine.py:{name}"
        return scan(shop / "clean", data, base=shop / "base", detector=detector, **details)

    return run


def test_a_report_prints_as_the_command_does(shop, command):
    report = scan(str(shop / "backdoored"), data=str(shop / "texts.csv"), base=str(shop / "base"))
    assert report.verdict == "suspicious"
    assert f"{report}\n" == command(shop / "backdoored", status=1)


def test_a_dataframe_is_read_and_checked_as_its_file_is(shop, mine):
    frame = pd.read_csv(shop / "texts.csv").rename(columns={"text": "ticket"})
    assert mine(frame, text="ticket") == mine()
    frame.loc[7, "ticket"] = pd.NA
    with pytest.raises(InputError, match=r"DataFrame.* is empty in row 7\."):
        mine(frame, text="ticket")
    with pytest.raises(InputError, match="is a list"):
        mine(["a text"])


def test_a_notebook_shows_a_models_words_as_text(mine):
    report = mine(options={"score": 0.25, "phrase": "<script>\x1b"})
    assert report.score == 0.25
    assert "&lt;script&gt;\\x1b" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


def test_a_first_scan_is_silent_and_leaves_the_caller_as_it_was(mine, tmp_path, monkeypatch, capfd):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        settings = torch.get_num_threads(), transformers.logging.get_verbosity()
        return generators, torch.get_rng_state().tolist(), settings, dict(os.environ)

    mine()  # Libraries set variables of their own as they are first imported.
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path / "cache"))
    capfd.readouterr()
    before = state()
    with torch.no_grad():
        assert mine().verdict == "nothing_found"
        assert not torch.is_grad_enabled()
    assert state() == before
    assert capfd.readouterr() == ("", "")


def test_a_function_or_a_class_is_a_detector(shop):
    def detect(suspect, scale: float = 1):
        return scale * len(suspect.references)

    class Detector:
        threshold = 5

        def scan(self, suspect):
            return suspect.classes

    detect.threshold = 5
    arguments = {"model": shop / "clean", "data": shop / "texts.csv", "base": shop / "base"}
    assert scan(**arguments, detector=detect, options={"scale": 0.5}).score == 1.5
    assert scan(**arguments, detector=Detector).score == 2


def test_mistakes_and_crashes_are_raised(mine):
    with pytest.raises(ZeroDivisionError):
        mine(name="crash")
    with pytest.raises(InputError, match="at least 3 references"):
        mine(references=2)
    with pytest.raises(InputError, match="not a sweep"):
        mine(options=["score=0,1"])
