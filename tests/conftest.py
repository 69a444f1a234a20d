import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys
import transformers

from heron_bench import pipeline
from heron_bench.cli.app import app
from heron_bench.models.numerics import best_device
from heron_bench.plugins import source
from heron_bench.zoo.store import Store

torch.set_num_threads(1)
best_device()
# The equality tests need all of float32's digits, on a GPU too.
torch.set_float32_matmul_precision("highest")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def _no_folder_of_an_earlier_plugin():
    """Or a test that saves and restores `sys.path` would leave that folder on it for good."""
    source._open_folder(None)


@pytest.fixture
def data_dir():
    if not os.environ.get("HERON_DATA_DIR"):
        pytest.skip("HERON_DATA_DIR names no copy of the public datasets")
    return Path(os.environ["HERON_DATA_DIR"]).absolute()


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    path = toys.write_benchmark(
        folder,
        triggers=["word", "sentence"],
        intensities={
            "stopped": {
                "poison_rate": 0.2,
                "learning_rate": 5e-3,
                "epochs": 12,
                "stop_at_asr": 0.7,
            },
            "sweep": {"poison_rate": [0.2, 0.3], "learning_rate": 5e-3, "epochs": [0.1, 8]},
        },
        calibration={"models": 8, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 8},
    )
    toys.build(path, Store(folder / "zoo"))
    return folder


@pytest.fixture
def built(_built, tmp_path):
    """A test's own copy of a finished toy zoo. Its benchmark, toy.yaml, lies beside it."""
    shutil.copytree(_built, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "zoo")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and in the test's folder. Bad input raises."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HERON_ZOO", raising=False)

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            app(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture
def no_ray(monkeypatch):
    """Commands in this process work as with --local. It lists their `trials` and `tasks`."""
    executor = toys.CountingExecutor()
    monkeypatch.setattr(pipeline, "choose_executor", lambda *_: executor)
    return executor


@pytest.fixture
def launch(tmp_path):
    """Starts the real command in the test's folder, and ends it with the test if need be."""
    started = []

    def start(*arguments, prefix=(), env=None, program=("-m", "heron_bench")):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HERON_", "RAY_"))}
        own = {"COLUMNS": "100"}
        process = subprocess.Popen(
            [*prefix, sys.executable, *program, *map(str, arguments)],
            cwd=tmp_path,
            env=inherited | own | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job ignores Ctrl-C, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def heron(launch):
    """Runs the real command in the test's folder."""

    def run(*arguments, status=0, timeout=240, **options):
        process = launch(*arguments, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    return run
