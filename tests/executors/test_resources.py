"""How many workers there are, and what each gets."""

import builtins
import io
import os
import platform
import shutil
from types import SimpleNamespace

import pytest
import torch
import toys
from executors.disturbing import logged_workers
from typer.testing import CliRunner

from heron_bench.cli.app import app
from heron_bench.errors import InputError
from heron_bench.executors import cluster, resources
from heron_bench.executors.cluster import RayExecutor
from heron_bench.zoo.store import Store

CPU_NODE = {"CPU": 8}
SMALL, BASE, LARGE = 17 * 10**6, 499 * 10**6, 1400 * 10**6


def gpu_node(kind):
    return {"CPU": 8, "GPU": 1, f"accelerator_type:{kind}": 1}


@pytest.fixture
def fake_ray(monkeypatch):
    """Stands in for Ray. A private one has the CPUs and GPUs that it is started with."""
    import ray as real_ray

    ray = SimpleNamespace(nodes=[], autoscaled=False)

    def init(address, num_cpus=None, num_gpus=None, **_):
        if address == "local":
            ray.nodes.append({"CPU": num_cpus, "GPU": 1 if num_gpus is None else num_gpus})

    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("HERON_")}
    )
    monkeypatch.setattr(real_ray, "init", init)
    monkeypatch.setattr(real_ray, "shutdown", lambda: None)
    monkeypatch.setattr(cluster, "live_nodes", lambda: dict(enumerate(ray.nodes)))
    monkeypatch.setattr(cluster, "is_autoscaled", lambda: ray.autoscaled)
    return ray


@pytest.fixture
def share(fake_ray, tmp_path):
    def settle(address=None, gpus=None, model_bytes=BASE):
        with RayExecutor(address, gpus_per_task=gpus) as started:
            return started.start(Store(tmp_path / "zoo"), model_bytes)

    return settle


@pytest.fixture(params=["affinity", "quota"])
def one_cpu_of_eight(request, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    allowed = {0} if request.param == "affinity" else set(range(8))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    if request.param == "quota":
        path, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open

        def mock_open(name, *arguments, **options):
            if name == path:
                return io.StringIO("50000 100000\n")
            return real_open(name, *arguments, **options)

        monkeypatch.setattr(os.path, "exists", lambda name: name == path or exists(name))
        monkeypatch.setattr(builtins, "open", mock_open)


def test_one_cpu_or_half_of_one_gives_one_worker(one_cpu_of_eight, share, fake_ray):
    assert share(gpus=0).slots(fake_ray.nodes) == 1


def test_a_dry_run_counts_workers_in_the_same_way(one_cpu_of_eight, tmp_path):
    words = ["zoo", "build", str(toys.write_benchmark(tmp_path)), "--zoo", str(tmp_path / "zoo")]
    said = CliRunner().invoke(app, [*words, "--dry-run"]).output
    assert "machine's 1 " in " ".join(said.split())


@pytest.mark.skipif(not shutil.which("taskset"), reason="taskset is not installed")
def test_a_command_pinned_to_one_cpu_starts_one_worker(heron, built):
    heron("score", "-d", "always", prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert len(logged_workers(built)) == 1


@pytest.mark.parametrize(
    ("kinds", "shares"),
    [
        (["H100"], [1 / 8, 1 / 4, 1]),
        (["A100"], [1 / 8, 1 / 2, 1]),
        (["L4"], [1 / 4, 1, 1]),
        (["H100", "L4"], [1 / 4, 1, 1]),
        (["unheard-of"], [1 / 2, 1, 1]),
        ([], [0, 0, 0]),
    ],
)
def test_the_default_share_fits_the_victim_and_the_smallest_gpu(kinds, shares, share, fake_ray):
    fake_ray.nodes += [CPU_NODE, *map(gpu_node, kinds)]
    assert [share("auto", model_bytes=size).gpus for size in (SMALL, BASE, LARGE)] == shares


@pytest.mark.parametrize(("system", "expected"), [("Darwin", 0), ("Linux", 1)])
def test_a_mac_s_gpu_is_not_asked_for(system, expected, share, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    assert share().gpus == expected


def test_an_autoscaled_cluster_with_no_gpu_up_must_be_told_what_to_use(share, fake_ray):
    fake_ray.nodes.append(CPU_NODE)
    fake_ray.autoscaled = True
    with pytest.raises(InputError, match=r"--gpus-per-task 1, or a share.*--gpus-per-task 0"):
        share("auto")
    assert share("auto", gpus=0).gpus == 0


def test_gpu_nodes_that_scale_down_between_stages_are_asked_for_again(fake_ray, tmp_path):
    fake_ray.nodes += [CPU_NODE, gpu_node("H100")]
    fake_ray.autoscaled = True
    zoo = Store(tmp_path / "zoo")
    with RayExecutor("auto") as started:
        assert started.start(zoo, BASE).gpus == 1 / 4
        fake_ray.nodes.pop()
        assert started.start(zoo, BASE).gpus == 1 / 4


@pytest.mark.parametrize(
    ("labelled", "settings", "may_grow", "patience"),
    [
        (False, {}, False, 180),
        (True, {}, True, 1800),
        (False, {"HERON_WAIT_SECONDS": "7"}, False, 7),
        (False, {"HERON_AUTOSCALING": "1"}, True, 1800),
        (True, {"HERON_AUTOSCALING": "0"}, False, 180),
    ],
)
def test_autoscaling_and_the_wait_are_separate_settings(
    labelled, settings, may_grow, patience, share, fake_ray
):
    fake_ray.nodes.append(gpu_node("L4"))
    fake_ray.autoscaled = labelled
    os.environ.update(settings)
    settled = share("auto")
    assert (settled.may_grow, settled.patience) == (may_grow, patience)


def test_an_autoscaling_setting_of_another_form_is_refused(monkeypatch):
    monkeypatch.setenv("HERON_AUTOSCALING", "maybe")
    with pytest.raises(InputError, match='HERON_AUTOSCALING is "maybe"'):
        RayExecutor()


def cuda_fails_with(error, monkeypatch):
    def ones(*_, **__):
        raise error

    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize(
    "error",
    [
        AssertionError("Torch not compiled with CUDA enabled"),
        RuntimeError("The NVIDIA driver on your system is too old"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization"),
    ],
)
def test_a_gpu_that_does_not_work_is_an_error_with_its_cause(error, monkeypatch):
    cuda_fails_with(error, monkeypatch)
    with pytest.raises(InputError, match=f"{error}.*--gpus-per-task 0"):
        resources.gpu_device()


def test_a_gpu_that_others_have_filled_is_not_taken_for_broken(monkeypatch):
    cuda_fails_with(RuntimeError("CUDA error: out of memory"), monkeypatch)
    monkeypatch.setattr("heron_bench.models.numerics.best_device", lambda: "cuda")
    assert resources.gpu_device() == "cuda"
