"""What can be checked of cluster.yaml with no cloud."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from heron_bench.cli.app import app

ROOT = Path(__file__).parents[2]
# In a process of its own, since Ray sets up logging as it is imported.
VALIDATE = """
import json, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
config = prepare_config(yaml.safe_load(open("cluster.yaml")))
validate_config(config)
print(json.dumps(config))
"""


@pytest.fixture(scope="module")
def config():
    """Valid by Ray's own schema, and with Ray's defaults filled in."""
    printed = subprocess.check_output([sys.executable, "-c", VALIDATE], cwd=ROOT)
    return json.loads(printed.splitlines()[-1])


def commands(config):
    return [line for key, lines in config.items() if key.endswith("_commands") for line in lines]


def test_the_head_has_no_room_for_tasks_and_gpu_workers_come_on_demand(config):
    kinds = dict(config["available_node_types"])
    assert kinds.pop(config["head_node_type"])["resources"] == {"CPU": 0}
    (workers,) = kinds.values()
    assert workers["resources"]["GPU"] >= 1
    assert workers["min_workers"] == 0 < workers["max_workers"] <= config["max_workers"]


def test_it_takes_a_token_and_opens_no_dashboard(config):
    assert config["auth_mode"] == "token"
    assert "--include-dashboard=false" in config["head_start_ray_commands"][-1]
    assert not any("0.0.0.0" in command for command in commands(config))


def test_every_command_is_valid_shell(config):
    for command in commands(config):
        # Ray wraps each in parentheses.
        assert subprocess.run(["bash", "-n", "-c", f"({command})"]).returncode == 0, command


def test_it_installs_the_tested_ray_and_the_package_from_the_files_that_it_sends(config, tmp_path):
    (install,) = {command for command in commands(config) if "pip install" in command}
    assert f" ~/heron-bench 'ray[default]=={version('ray')}' " in install
    assert not re.search(r"\sheron.bench", install)
    for target, source in config["file_mounts"].items():
        copy = tmp_path / Path(target).relative_to("~/heron-bench")
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, copy)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    assert list(tmp_path.glob("dist/heron_bench-*.whl"))


def test_a_bare_zoo_build_on_the_head_asks_the_cluster_for_gpus(config, tmp_path, monkeypatch):
    settings = [command for command in config["head_setup_commands"] if ".heron-env" in command]
    script = "\n".join([*settings, ". ~/.bashrc", "env"])
    shell = {"HOME": str(tmp_path), "PATH": os.defpath}
    for line in subprocess.check_output(["bash", "-c", script], env=shell, text=True).splitlines():
        if line.startswith("HERON_"):
            monkeypatch.setenv(*line.split("="))
    build = typer.main.get_command(app).commands["zoo"].commands["build"]
    given = build.make_context("build", []).params
    assert (given["address"], given["gpus"]) == ("auto", 0.25)
    mounted = f" {Path(given['folder']).parent})"
    assert any(mounted in command for command in config["initialization_commands"])
