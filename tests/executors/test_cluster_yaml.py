"""What can be checked of cluster.yaml and kuberay.yaml with no cloud."""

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
import yaml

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
READ_MANIFEST = """
import json, sys
from ray.autoscaler._private.kuberay import autoscaling_config
print(json.dumps(autoscaling_config._derive_autoscaling_config_from_ray_cr(json.load(sys.stdin))))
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


@pytest.mark.parametrize("node", ["head", "worker"])
def test_workers_run_at_normal_priority(config, node):
    assert "RAY_worker_niceness=0 ray start" in config[f"{node}_start_ray_commands"][-1]


def test_every_command_is_valid_shell(config):
    for command in commands(config):
        # Ray wraps each in parentheses.
        assert subprocess.run(["bash", "-n", "-c", f"({command})"]).returncode == 0, command


def test_it_installs_the_tested_ray_and_the_package_from_the_files_that_it_sends(config, tmp_path):
    (install,) = {command for command in commands(config) if "pip install" in command}
    assert f" ~/heron-bench'[s3]' 'ray[default]=={version('ray')}' " in install
    assert not re.search(r"\sheron.bench", install)
    for target, source in config["file_mounts"].items():
        copy = tmp_path / Path(target).relative_to("~/heron-bench")
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, copy)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    assert list(tmp_path.glob("dist/heron_bench-*.whl"))


def test_a_bare_zoo_build_on_the_head_joins_the_cluster(config, tmp_path, monkeypatch):
    settings = [command for command in config["head_setup_commands"] if ".heron-env" in command]
    script = "\n".join([*settings, ". ~/.bashrc", "env"])
    shell = {"HOME": str(tmp_path), "PATH": os.defpath}
    for line in subprocess.check_output(["bash", "-c", script], env=shell, text=True).splitlines():
        if line.startswith("HERON_"):
            monkeypatch.setenv(*line.split("="))
    build = typer.main.get_command(app).commands["zoo"].commands["build"]
    given = build.make_context("build", []).params
    # The default share goes by the GPU of the first worker to come up.
    assert (given["address"], given["gpus"], os.environ["HERON_AUTOSCALING"]) == ("auto", None, "1")
    assert "s3://bucket-REPLACE-ME/zoo" in given.values()


def test_every_node_has_a_role_to_reach_the_bucket_with(config):
    nodes = [kind["node_config"] for kind in config["available_node_types"].values()]
    assert len({node["IamInstanceProfile"]["Name"] for node in nodes}) == 2


@pytest.fixture(scope="module")
def manifest():
    return yaml.safe_load((ROOT / "kuberay.yaml").read_text())


def test_the_kuberay_manifest_has_what_its_pods_need_to_start(manifest):
    install = "pip install -c constraints.txt '.[s3]' 'ray[default]'"
    assert install in (ROOT / "kuberay.yaml").read_text()
    assert manifest["spec"]["rayVersion"] == version("ray")
    assert manifest["spec"]["authOptions"] == {"mode": "token"}
    (workers,) = manifest["spec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    assert {"name": "RAY_worker_niceness", "value": "0"} in container["env"]
    (head,) = manifest["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert head["envFrom"] == container["envFrom"] == [{"secretRef": {"name": "heron-zoo"}}]


def test_ray_reads_the_kuberay_manifest_as_an_idle_head_and_gpu_workers(manifest):
    command = [sys.executable, "-c", READ_MANIFEST]
    printed = subprocess.check_output(command, input=json.dumps(manifest), text=True)
    kinds = json.loads(printed.splitlines()[-1])["available_node_types"]
    assert kinds["headgroup"]["resources"]["CPU"] == 0
    assert (kinds["gpu"]["resources"]["GPU"], kinds["gpu"]["min_workers"]) == (1, 0)
