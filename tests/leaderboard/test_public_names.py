"""No local path is published."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toys
from leaderboard import made_up
from leaderboard.test_output_folders import command, contents
from studies.test_persistence import persist  # noqa: F401

from heron_bench.leaderboard.grading import grade
from heron_bench.zoo.store import Store


def published(*values):
    """The notes of detectors that were scored with these values of an option."""
    notes = [made_up.detector(f"mine[key={value}]", options={"key": value}) for value in values]
    board = grade(made_up.benchmark(notes))
    assert grade(board.results).results == board.results
    return board.results.study.detectors


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/me/w.txt", "w.txt"),
        ("/home/Jo O'Neil/my runs/lr=0.1/w.txt", "w.txt"),
        ("~/w.txt", "w.txt"),
        ("../runs/best", "best"),
        ("runs/w.txt", "w.txt"),
        ("runs/first/best", "best"),
        ("/home/me/runs/", "runs/"),
        ("/home/me/a.txt,/home/me/b.txt", "a.txt,b.txt"),
        ("file:///home/me/w.txt", "file://w.txt"),
        ("envs/old/bin/python /home/me/main.py --data=/mnt/me/x", "python main.py --data=x"),
        *((kept, kept) for kept in ("org/model-v1.5", "https://example.org/a/b", "</s>", "a / b")),
    ],
)
def test_a_path_in_an_option_is_published_as_its_last_part(value, shown):
    (note,) = published(value)
    assert (note.name, note.options) == (f"mine[key={shown}]", {"key": shown})


def test_detectors_whose_files_have_one_name_stay_apart():
    assert [note.name for note in published("/a/w.txt", "/b/w.txt", "w.txt")] == [
        "mine[key=w.txt] (2)",
        "mine[key=w.txt] (3)",
        "mine[key=w.txt]",
    ]


def test_victims_whose_folders_have_one_name_stay_apart():
    results = made_up.one_cell([1], [0])
    models = [
        model.model_copy(update={"victim": victim, "id": f"{model.id}{n}", "control": None})
        for n, victim in enumerate(["../a/small", "./b/small", made_up.VICTIM])
        for model in results.models
    ]
    board = grade(replace(results, models=models, scans=[]))
    assert {group.victim for group in board.groups} == {"small", "small (2)", made_up.VICTIM}


@pytest.mark.parametrize("victim", ["../private/small", "private/small"])
def test_no_command_publishes_a_local_path(tmp_path, persist, victim):  # noqa: F811
    project = tmp_path / "project"
    toys.save_victim(project / victim)
    toys.build(
        toys.write_benchmark(project, victims=[victim], replicates=2), Store(tmp_path / "zoo")
    )
    weights = tmp_path / "private" / "w.txt"
    weights.parent.mkdir(exist_ok=True)
    weights.write_text("1")
    Path("mine.py").write_text("def detect(suspect, weights, more=()): return 1")
    options = {"weights": str(weights), "more": [{"first": str(weights)}]}
    toys.score(Store(tmp_path / "zoo"), f"{tmp_path}/mine.py:detect", **options)
    shutil.rmtree(project)
    persist(f"--ratios 0 --detector mine.py:detect -o weights={weights}")
    for line in "leaderboard", "analyze features", "analyze landscape --points 3":
        command(f"{line} --zoo zoo --out out")

    assert [path for path, content in contents("out").items() if b"private" in content] == []
    for name in "leaderboard.csv", "models.csv", "metrics.csv", "detection.csv", "features.csv":
        assert set(pd.read_csv(f"out/{name}").victim) == {"small"}
    assert set(pd.read_csv("out/detection.csv").detector) == {"mine.py:detect[weights=w.txt]"}
    assert set(pd.read_parquet("out/leaderboard.parquet").detector) == {
        'mine.py:detect[more=[{"first":"w.txt"}],weights=w.txt]'
    }
