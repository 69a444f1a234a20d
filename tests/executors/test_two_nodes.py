"""Commands that join a real Ray cluster, whose nodes come and go."""

import os
import shutil
import signal
from collections import Counter

import pandas as pd
import psutil
import pytest
import toys
from executors import loopback
from executors.disturbing import (
    MARK,
    answers,
    finish,
    forget_models,
    leftovers,
    logged_workers,
    start_endless_scan,
    the_error,
    verdicts,
    wait_for_another_model,
    wait_for_the_end_of,
    wait_until,
    write_times,
)

from heron_bench.scoring.plan import collect
from heron_bench.storage import remove

PLAIN = f"def detect(suspect):\n    return {MARK}\n"
HELD_UP = f"""
import os, pathlib, time

def detect(suspect, at: float, folder: str):
    while {MARK} == at and not pathlib.Path(folder, "go").exists():
        pathlib.Path(folder, f"held-{{os.getpid()}}").touch()
        time.sleep(0.05)
    return {MARK}
"""
# The real command, but the wait for room runs out as soon as the test says so.
IMPATIENT = """
import os, time, types
from heron_bench.cli.app import main
from heron_bench.executors import resources as sharing
clock = lambda: time.monotonic() * (1000 if os.path.exists("hurry") else 1)
sharing.time = types.SimpleNamespace(monotonic=clock)
main()
"""


@pytest.fixture(scope="module")
def _cluster():
    with loopback.running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.lose()
    wait_until(lambda: _cluster.live_workers() == 0 and not _cluster.demand())


@pytest.fixture
def undisturbed_scans(built, tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    scans = verdicts(toys.score(built, f"{tmp_path}/plain.py:detect")[0])
    remove(built.root / "detectors")
    remove(built.root / "scans")
    return scans


def test_a_run_wakes_an_autoscaled_cluster_and_spreads_over_its_gpus(
    cluster, launch, built, undisturbed_scans, tmp_path
):
    undisturbed = forget_models(built, count=4)
    remove(built.root / "datasets")
    with (tmp_path / "toy.yaml").open("a") as benchmark:
        benchmark.write("detectors: [plain.py:detect]\n")
    cluster.add(cpus=0, gpus=0, autoscaled=True)
    command = launch("run", "toy.yaml", prefix=loopback.tracer(), env=cluster.environment())
    assert [request["CPU"] for request in wait_until(cluster.demand, command)] == [1]
    # Only the driver has ever seen the data file.
    (tmp_path / "tickets.csv").unlink()
    nodes = {cluster.add(), cluster.add()}
    wait_for_another_model(built, command)
    assert all(map(loopback.is_loopback, cluster.addresses()))

    assert "Warning: No node has 1 CPUs" in finish(command)
    workers = logged_workers(built)
    assert {node for _, node, _ in workers} == nodes
    assert all("'GPU': 0.125" in resources for *_, resources in workers)
    assert answers(built) == undisturbed
    assert verdicts(collect(built)) == undisturbed_scans
    assert leftovers(built) == []
    loopback.assert_stayed_on_loopback(tmp_path)


def test_a_build_outlives_a_killed_trial_and_a_lost_node_but_not_its_last_gpu(
    cluster, launch, built, tmp_path
):
    undisturbed = forget_models(built)
    cluster.add()
    # Its CPU must not be used in place of a GPU.
    cluster.add(gpus=0)
    arguments = "zoo", "build", "toy.yaml", "--address", cluster.environment()["HERON_ADDRESS"]
    environment = cluster.environment() | {"HERON_ADDRESS": ""}
    command = launch(*arguments, env=environment, program=("-c", IMPATIENT))
    ((trial, node, _),) = wait_until(lambda: logged_workers(built), command)
    os.kill(trial, signal.SIGKILL)
    wait_until(lambda: len(logged_workers(built)) == 2, command)
    cluster.lose(node)
    replacement = cluster.add()
    wait_for_another_model(built, command)
    cluster.lose(replacement)
    wait_until(lambda: cluster.live_workers() == 1)
    kept = write_times(built)
    (tmp_path / "hurry").touch()

    error = the_error(finish(command, status=1))
    assert "no room for a task of 1 CPUs and 0.125 GPUs in 180 s: no node that has" in error
    assert "The actor died unexpectedly" in built.log_path.read_text()
    toys.build(tmp_path / "toy.yaml", built)
    assert answers(built) == undisturbed
    assert write_times(built).items() > kept.items()


def test_scoring_uses_new_nodes_and_blames_no_detector_for_a_killed_actor_or_a_lost_node(
    cluster, launch, built, undisturbed_scans, tmp_path
):
    (tmp_path / "mine.py").write_text(HELD_UP)
    first_score, _ = undisturbed_scans[min(undisturbed_scans)]

    def next_held_actor(*earlier):
        held = lambda: {int(f.name[5:]) for f in tmp_path.glob("held-*")} - {*earlier}  # noqa: E731
        (actor,) = wait_until(held, command)
        return actor

    # Each has CPUs for three actors, and a GPU for one.
    cluster.add(cpus=3)
    options = "-o", f"at={first_score!r}", "-o", f"folder={tmp_path}", "--gpus-per-task", 0.6
    command = launch("score", "-d", "mine.py:detect", *options, env=cluster.environment())
    first = next_held_actor()
    late_node = cluster.add(cpus=3)
    scanned = lambda: len(list(built.root.glob("scans/*/[0-9a-f]*.json")))  # noqa: E731
    wait_until(lambda: scanned() == len(undisturbed_scans) - 1, command)
    assert list(Counter(node for _, node, _ in logged_workers(built)).values()) == [1, 1]
    assert cluster.free_gpus() == pytest.approx(0.8)

    os.kill(first, signal.SIGKILL)
    second = next_held_actor(first)
    assert (second, late_node) in [worker[:2] for worker in logged_workers(built)]
    cluster.lose(late_node)
    (tmp_path / "go").touch()
    finish(command)
    assert verdicts(collect(built)) == undisturbed_scans
    assert len(logged_workers(built)) == 3


def test_a_persistence_study_fine_tunes_and_scans_on_the_cluster(cluster, launch, built, tmp_path):
    node = cluster.add()
    chosen = "--trigger", "word", "--intensity", "stopped", "--ratios", "1", "--epochs", "1"
    finish(launch("persist", *chosen, "-d", "distance", "--out", "out", env=cluster.environment()))
    assert {worker for _, worker, _ in logged_workers(built)} == {node}
    scans = pd.read_csv(tmp_path / "out" / "detection.csv")
    assert list(scans.clean_ratio) == [0, 1]
    assert scans.score.nunique() == 2


def test_a_gpu_that_somebody_else_holds_is_waited_for_only_so_long(cluster, launch, built):
    cluster.add()
    cluster.hold_a_gpu()
    try:
        environment = cluster.environment() | {"HERON_WAIT_SECONDS": "0.5"}
        said = finish(launch("score", "-d", "always", env=environment), status=1)
    finally:
        cluster.release()
    assert "in 0.5 s: other work holds the nodes" in the_error(said)


def test_a_gpu_without_cuda_is_refused_with_a_way_out(cluster, launch, built):
    if "cuda" in toys.DEVICES:
        pytest.skip("CUDA works here")
    undisturbed = forget_models(built, count=1)
    kept = answers(built)
    cluster.add(cuda_works=False)

    def refusal(*words):
        return the_error(finish(launch(*words, env=cluster.environment()), status=2))

    assert "was given a GPU, and torch" in refusal("zoo", "build", "toy.yaml")
    assert answers(built) == kept
    finish(launch("zoo", "build", "toy.yaml", "--gpus-per-task", 0, env=cluster.environment()))
    assert answers(built) == undisturbed
    assert "pass --gpus-per-task 0" in refusal("score", "-d", "always")
    assert not list(built.root.glob("scans/*/*"))


def test_a_killed_command_leaves_no_worker_and_no_child_of_a_detector(
    cluster, launch, built, tmp_path
):
    cluster.add()
    command, scanning = start_endless_scan(launch, tmp_path, env=cluster.environment())
    command.kill()
    wait_for_the_end_of(scanning)
    assert not list(built.root.glob("scans/*/*"))


def test_a_killed_command_leaves_no_trial(cluster, launch, built, tmp_path):
    cluster.add()
    path = toys.write_benchmark(tmp_path, references={"models": 1, "epochs": 10_000})
    command = launch("zoo", "build", path, env=cluster.environment())
    ((trial, *_),) = wait_until(lambda: logged_workers(built), command)
    worker = psutil.Process(trial)
    command.kill()
    wait_for_the_end_of([worker])


def test_a_zoo_that_the_workers_cannot_see_is_refused(cluster, launch, built, tmp_path):
    cluster.add()
    environment = cluster.environment()
    # This path leads each process to another place. Actors find a copy there, and trials nothing.
    zoo = "/proc/self/cwd/zoo"
    shutil.copytree(built.root, f"{environment['HOME']}/zoo")
    commands = ["score", "-d", "always"], ["persist", "--trigger", "word"]
    for words in commands:
        said = finish(launch(*words, "--zoo", zoo, env=environment), status=2)
        assert f"cannot see {zoo}" in the_error(said)
    assert not list(built.root.glob("scans/*/*"))


def test_what_no_node_has_and_a_wrong_token_are_refused(cluster, launch, built):
    def refusal(*flags, **changes):
        command = launch("score", "-d", "always", *flags, env=cluster.environment() | changes)
        return the_error(finish(command, 2))

    assert "the machines have 0 CPUs and 0 GPUs" in refusal("--gpus-per-task", 1)
    assert "needs its token" in refusal(RAY_AUTH_TOKEN="0" * 64)
