"""The Ray executor inside somebody's own program, which has its own Ray, settings and children."""

from executors import loopback

SCRIPT = """
import logging, os, subprocess, warnings
import ray, ray.tune
from heron_bench.executors.cluster import RayExecutor
from heron_bench.executors.connection import connected
from heron_bench.zoo.store import Store

store, children = Store("zoo"), []

def settings():
    loggers = map(logging.getLogger, ["", "ray", "ray.tune"])
    return dict(os.environ), [(x.handlers[:], x.propagate) for x in loggers], warnings.showwarning

def use_executor():
    before = settings()
    with RayExecutor(gpus_per_task=0) as executor:
        assert executor.prepare(store, 1) >= 1
        children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        node = ray.get(ray.remote(lambda: ray.get_runtime_context().get_node_id()).remote())
    assert settings() == before
    return node

first = use_executor()
assert not ray.is_initialized()
with connected(None):
    (own,) = [node["NodeID"] for node in ray.nodes()]
    assert use_executor() == own != first
    assert ray.get(ray.put(1)) == 1
assert [child.poll() for child in children] == [None, None]
"""


def test_a_script_keeps_its_own_ray_settings_and_children(heron, tmp_path):
    heron(program=("-c", SCRIPT), prefix=loopback.tracer(), env={"HOME": str(tmp_path)})
    loopback.assert_stayed_on_loopback(tmp_path)
    assert not (tmp_path / ".ray").exists()
