"""A file that an option names is part of a plug-in's identity, unless the plug-in writes it."""

import pickle
import shutil
import subprocess

import packages
import pytest
import toys

from heron_bench.attacks.triggers import as_rewriter
from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.loader import load_detector
from heron_bench.errors import InputError
from heron_bench.plugins.code import CodeSpec, load_code
from heron_bench.scoring.selection import choose_detectors

PLUGINS = """
import os
from pathlib import Path
from typing import Literal

def read(suspect, weights: str):
    return float(Path(weights).read_text())

def total(suspect, folders: list[Path]):
    return sum(float(file.read_text()) for folder in folders for file in folder.glob("*.txt"))

def choose(suspect, against: Literal["victim", "tables"] | None = None, separator: str = ","):
    return against, separator

def append(suspect, weights: str, log: str):
    with open(log, "a") as file:
        file.write("scanned")
    return read(suspect, weights)

def dump(suspect, weights: str, log: str):
    os.system(f"mkdir -p {log} && mktemp -p {log} > {log}/last")
    return read(suspect, weights)

def declared(suspect, weights: str, log: str):
    os.system(f"echo scanned >> {log}")
    return read(suspect, weights)

declared.output_options = ["log"]

def slow(suspect, weights: str):
    suspect()
    return 0

def sign(text, generator, name: str):
    return f"{text} {Path(name).read_text()}"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    packages.write(folder, {"mine.py": PLUGINS, "w.txt": "1", "tables/a.txt": "2"})
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(folder)
    return folder


def load(function, *settings):
    (detector,) = choose_detectors([f"mine.py:{function}"], settings)
    return detector


def on_a_worker(detector):
    received = load_detector(pickle.loads(pickle.dumps(detector.spec)))
    assert received.identity == detector.identity
    return received.create()


def score(zoo, project, function, **options):
    results, tasks = toys.score(zoo, f"{project}/mine.py:{function}", **options)
    return {scan.score for scan in results.scans}, tasks


def test_editing_a_file_that_an_option_names_scans_again(built, project):
    scores, models = score(built, project, "read", weights="w.txt")
    assert scores == {1}
    assert score(built, project, "read", weights="w.txt") == ({1}, 0)
    (project / "w.txt").write_text("5")
    assert score(built, project, "read", weights="w.txt") == ({5}, models)


def test_every_file_of_a_folder_counts(project):
    keys = [load("total", 'folders=["tables"]').identity.key]
    for name in "a.txt", "b.txt":
        (project / "tables" / name).write_text("3")
        keys.append(load("total", 'folders=["tables"]').identity.key)
    assert len(set(keys)) == 3


def test_a_worker_in_another_folder_reads_the_same_files(project, tmp_path, monkeypatch):
    detectors = load("read", "weights=./w.txt"), load("total", 'folders=["tables/"]')
    packages.write(tmp_path / "worker", {"w.txt": "9"})
    monkeypatch.chdir(tmp_path / "worker")
    assert [on_a_worker(detector).scan(None) for detector in detectors] == [1, 2]


def test_a_benchmarks_paths_start_from_its_folder_and_move_with_it(project, tmp_path):
    spec = DetectorSpec(name="mine.py:read", options={"weights": "w.txt"})
    copy = shutil.copytree(project, tmp_path / "copy")
    assert load_detector(spec.located(copy)).identity == load("read", "weights=w.txt").identity
    (copy / "w.txt").write_text("7")
    stored = DetectorSpec.model_validate_json(spec.located(copy).model_dump_json())
    assert load_detector(stored).create().scan(None) == 7
    assert load_detector(stored.with_options({"weights": "w.txt"})).create().scan(None) == 1


def test_a_worker_refuses_a_file_that_is_changed_or_missing(project):
    detector = load("read", "weights=w.txt")
    (project / "w.txt").write_text("5")
    with pytest.raises(InputError, match=r"w\.txt, which an option names, has changed"):
        on_a_worker(detector)
    (project / "w.txt").unlink()
    with pytest.raises(InputError, match=r"w\.txt, which an option names, is not there"):
        on_a_worker(detector)


def test_a_choice_or_a_separator_is_no_path(project, tmp_path, monkeypatch):
    detector = load("choose", "against=tables", "separator=/")
    assert detector.identity.version == load("choose").identity.version
    monkeypatch.chdir(tmp_path)
    assert on_a_worker(detector).scan(None) == ("tables", "/")


@pytest.mark.parametrize(
    ("function", "log"),
    [
        ("append", "new.log"),
        ("append", "old.log"),
        ("dump", "new"),
        ("dump", "tables"),
        ("declared", "old.log"),
    ],
)
def test_what_a_detector_writes_makes_no_score_stale(built, project, function, log):
    (project / "old.log").write_text("earlier")
    scores, models = score(built, project, function, weights="w.txt", log=log)
    assert scores == {1}
    assert score(built, project, function, weights="w.txt", log=log) == ({1}, 0)
    (project / "w.txt").write_text("5")
    assert score(built, project, function, weights="w.txt", log=log) == ({5}, models)
    assert score(built, project, function, weights="w.txt", log=log) == ({5}, 0)


def test_one_detectors_output_is_another_ones_input(project):
    load("append", "weights=w.txt", "log=made.txt").create().scan(None)
    before = load("read", "weights=made.txt").identity.key
    (project / "made.txt").write_text("3")
    assert load("read", "weights=made.txt").identity.key != before


def test_an_edit_by_another_program_during_a_scan_counts(project):
    detector = load("slow", "weights=w.txt")
    detector.create().scan(lambda: subprocess.run("echo 22 > w.txt", shell=True, check=True))
    assert load("slow", "weights=w.txt").identity.key != detector.identity.key


def test_a_triggers_file_is_found_from_the_benchmark_and_counts(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = CodeSpec(kind="trigger", name="mine.py:sign", options={"name": "w.txt"})
    before = as_rewriter(load_code(spec, project, tmp_path))
    assert before.rewrite("text", seed=0) == "text 1"
    (project / "w.txt").write_text("5")
    assert load_code(spec, project, tmp_path).version != before.version


@pytest.mark.parametrize(("options", "place"), [({}, "."), ({"folder": "tables"}, "tables")])
def test_a_trojai_command_runs_beside_its_benchmark(project, tmp_path, monkeypatch, options, place):
    (project / place / "detector.sh").write_text('echo ran > ran.log; echo 0.25 > "$6"')
    monkeypatch.chdir(tmp_path)
    spec = DetectorSpec(name="trojai", options={"command": "sh detector.sh"} | options)
    detector = load_detector(spec.located(project))
    suspect = Suspect(toys.classifier("bert"), toys.tokenizer(), toys.examples(4))
    assert on_a_worker(detector).scan(suspect).score == 0.25
    assert load_detector(spec.located(project)).identity == detector.identity
