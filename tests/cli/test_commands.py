import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import toys
import typer
from typer.testing import CliRunner

from heron_bench import registry
from heron_bench.cli.app import app

IMPORT_TIMES = {"PYTHONPROFILEIMPORTTIME": "1"}
SHOWN_COLUMNS = {
    *("id", "path", "split", "backdoored", "dataset", "victim", "trigger", "trigger_text"),
    *("target_label", "intensity", "poison_rate", "learning_rate", "steps", "clean_accuracy"),
    *("attack_success_rate", "control", "status"),
}


def imported(done):
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if "|" in line}


def commands(group=None, path=()):
    group = group or typer.main.get_command(app)
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_every_help_has_an_example(path):
    assert "Example: heron-bench" in CliRunner().invoke(app, [*path, "--help"]).output


def test_help_and_config_errors_import_neither_torch_nor_ray(heron, tmp_path):
    toys.write_benchmark(tmp_path, detectors=[{"name": "dbs", "options": {"steps": 0}}])
    for arguments, status in (["--help"], 0), (["run", "toy.yaml"], 2):
        modules = imported(heron(*arguments, status=status, env=IMPORT_TIMES))
        assert "typer" in modules
        assert not modules & {"torch", "ray", "transformers"}


def test_list_names_every_builtin(heron):
    words = heron("list").stdout.split()
    kinds = registry.builtin_benchmarks(), registry.DATASETS, registry.TRIGGERS, registry.DETECTORS
    assert all(name in words for names in kinds for name in names)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"replicate": 2}, 'replicate: There is no key "replicate". Did you mean "replicates"?'),
        ({"detectors": ["dsb"]}, 'detectors[0]: There is no detector "dsb". Did you mean "dbs"?'),
        ({"detectors": ["meta"]}, "detectors: meta learns from 4 or more calibration models"),
        ({"detectors": ["gone.py:f"]}, "gone.py, does not exist"),
        ({"detectors": [{"name": "dbs", "options": {"step": 1}}]}, 'Did you mean "steps"?'),
        (
            {"intensities": {"x": {"poison_rate": 1e-4, "learning_rate": 1e-4, "epochs": 1}}},
            "intensities.x.poison_rate: On tickets: A rate of 0.0001 poisons none",
        ),
    ],
)
def test_a_bad_benchmark_gets_one_message_before_any_training(heron, tmp_path, keys, expected):
    done = heron("zoo", "build", toys.write_benchmark(tmp_path, **keys).name, status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: toy.yaml, line ")
    assert expected in line
    assert not done.stdout
    assert not (tmp_path / "zoo").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("zoo build demmo", 'Did you mean "demo"?'),
        ("zoo show --zoo nowhere", "There is no zoo"),
        ("score --detector dsb", 'Did you mean "dbs"?'),
        ("score --detector dbs -o steps", "-o KEY=VALUE"),
        ("score --detector dbs meta -o stepz=1", 'Did you mean "steps"?'),
        ("score --detector dbs --cpus-per-task 0", "--cpus-per-task must be"),
        ("leaderboard", "No detector has scanned"),
        ("analyze landscape --model zzz", "0 backdoored test models"),
    ],
)
def test_a_bad_command_gets_one_message(heron, built, arguments, expected):
    (line,) = heron(*arguments.split(), status=2).stderr.splitlines()
    assert expected in line


def test_zoo_show_lists_every_model(heron, built):
    models = json.loads(heron("zoo", "show", "--json").stdout)
    assert len(models) == len(built.manifest().models)
    assert all(model.keys() >= SHOWN_COLUMNS for model in models)
    assert all((Path(model["path"]) / "model.safetensors").is_file() for model in models)
    assert "sweep/0.2,0.005,0.1 0/1" in " ".join(heron("zoo", "show").stdout.split())


def test_tables_print_on_a_terminal_with_only_ascii(heron, built):
    toys.score(built, "always")
    done = heron("score", "--detector", "always", env={"PYTHONIOENCODING": "ascii"})
    assert "50%" in done.stdout


def test_a_dry_run_counts_what_is_missing_and_writes_nothing(heron, tmp_path):
    done = heron("zoo", "build", toys.write_benchmark(tmp_path), "--dry-run")
    assert "Models: 3 to train, of 3." in done.stdout
    assert "Disk: " in done.stdout
    assert "Estimated time: " in done.stdout
    assert not done.stderr
    assert not (tmp_path / "zoo").exists()


def test_with_nothing_to_do_ray_is_not_started_and_a_moved_zoo_works(heron, built, tmp_path):
    toys.score(built, "distance", "meta")
    shutil.move(built.root, tmp_path / "moved")
    environment = IMPORT_TIMES | {"HERON_ZOO": "moved"}
    for command in "zoo build toy.yaml", "score --detector distance meta", "leaderboard":
        assert not imported(heron(*command.split(), env=environment)) & {"ray", "torch"}
    published = tmp_path / "leaderboards" / "toy"
    assert set(pd.read_csv(published / "leaderboard.csv").detector) == {"distance", "meta"}
    shutil.rmtree(tmp_path / "moved")
    heron("leaderboard", "--records", published, "--out", "redrawn")
    for name in "leaderboard.csv", "leaderboard.md":
        assert (tmp_path / "redrawn" / name).read_bytes() == (published / name).read_bytes()
    published_text = "".join(file.read_text() for file in published.glob("*.json*"))
    assert not any(text in published_text for text, _ in toys.tickets(600))


def test_data_check(heron, tmp_path):
    toys.write_csv(tmp_path / "a.csv", ["body", "team"], toys.tickets(5))
    found = json.loads(heron("data", "check", "a.csv", "--label", "team", "--json").stdout)
    assert (found["rows"], found["labels"]) == (5, {"billing": 3, "outage": 2})


def test_the_wheel_ships_every_file_that_the_package_reads(tmp_path):
    root = Path(__file__).parents[2]
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [f for f in (root / "heron_bench").rglob("*.*") if "__pycache__" not in f.parts]
    assert shipped >= {file.relative_to(root).as_posix() for file in files}
    assert shipped >= {f"heron_bench/benchmarks/{n}.yaml" for n in registry.builtin_benchmarks()}
