"""What is decided, or refused, before any Ray runs."""

import errno
import logging
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys
import typer

from heron_bench import pipeline
from heron_bench.cli.app import app
from heron_bench.errors import DiskFullError, InputError, reporting_a_full_disk
from heron_bench.executors.cluster import RayExecutor
from heron_bench.executors.connection import require_listener
from heron_bench.executors.resources import TaskResources
from heron_bench.logs import log_to
from heron_bench.zoo.store import Store

FULL_DEVICE = Path("/dev/full")
needs_full_device = pytest.mark.skipif(not FULL_DEVICE.exists(), reason="there is no /dev/full")


@pytest.mark.parametrize("path", ["run", "zoo build", "score", "persist"])
def test_every_command_that_uses_ray_reads_its_settings_from_the_environment(path, monkeypatch):
    for name, value in {"ADDRESS": "head:1", "CPUS_PER_TASK": "2", "GPUS_PER_TASK": "0.5"}.items():
        monkeypatch.setenv(f"HERON_{name}", value)
    command = typer.main.get_command(app)
    for word in path.split():
        command = command.commands[word]
    given = command.make_context(path, []).params
    assert (given["address"], given["cpus"], given["gpus"]) == ("head:1", 2, 0.5)


@pytest.mark.parametrize(
    ("cpus", "gpus", "slots"),
    [(1, 0, 20), (0.1, 0, 200), (8, 0, 2), (1, 0.6, 2), (1, 0.2, 10), (1, 0.1, 16), (17, 0, 0)],
)
def test_a_task_straddles_neither_nodes_nor_gpus(cpus, gpus, slots):
    share = TaskResources(cpus, gpus, sentinel="", patience=1, may_grow=False)
    assert share.slots([{}, {"CPU": 4}, {"CPU": 16, "GPU": 2}]) == slots


@pytest.mark.parametrize(
    ("cpus", "gpus"), [(0, None), (1.5, None), (float("nan"), None), (1, 2), (1, -1), (1, 1e-9)]
)
def test_a_request_that_ray_cannot_take_is_refused(cpus, gpus):
    with pytest.raises(InputError, match="pus-per-task must be"):
        RayExecutor(None, cpus, gpus)


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_wait_that_is_no_time_is_refused(seconds, monkeypatch):
    monkeypatch.setenv("HERON_WAIT_SECONDS", seconds)
    with pytest.raises(InputError, match=f'HERON_WAIT_SECONDS is "{seconds}"'):
        RayExecutor()


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:1", ":1"])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        require_listener(address)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Ray cluster answers"):
            require_listener(f"127.0.0.1:{reserved.getsockname()[1]}")


def test_models_that_the_disk_cannot_hold_are_refused_before_ray_starts(tmp_path, monkeypatch):
    zoo = Store(tmp_path / "zoo")
    plan = toys.plan(toys.write_benchmark(tmp_path), zoo)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="The missing models need"):
        pipeline.build(zoo, plan, RayExecutor())


@needs_full_device
def test_a_full_disk_is_recognised_from_a_library_that_raises_no_oserror():
    with pytest.raises(DiskFullError, match="while saving"), reporting_a_full_disk("saving"):
        toys.tokenizer().backend_tokenizer.save(str(FULL_DEVICE))


@pytest.mark.parametrize(
    "error", [KeyError("my server says No space left on device"), OSError(errno.ENOENT, "gone")]
)
def test_other_errors_are_not_taken_for_a_full_disk(error):
    with pytest.raises(type(error)), reporting_a_full_disk("saving"):
        raise error


@needs_full_device
def test_a_log_on_a_full_disk_is_silent(capsys):
    handler = log_to(FULL_DEVICE)
    logging.getLogger("heron_bench").error("no room for this")
    logging.getLogger().removeHandler(handler)
    handler.close()
    assert not capsys.readouterr().err
