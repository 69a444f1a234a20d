"""A real Ray cluster on loopback, with logical GPUs.

It lives in a process of its own, because Ray has to be confined before it is imported.
"""

import ipaddress
import multiprocessing
import os
import re
import secrets
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from heron_bench.executors.connection import confined

_NOTICE_LOST_NODES_QUICKLY = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
}
_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


class Cluster:
    """A head with no CPUs, and the worker nodes that a test adds."""

    def __init__(self, folder):
        for key in [key for key in os.environ if key.startswith("RAY_")]:
            del os.environ[key]
        # Ray lowers its workers' priority, which starves them on a busy machine.
        os.environ.update(HOME=folder, RAY_TMPDIR=folder, RAY_worker_niceness="0")
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        os.chdir(folder)
        self._confinement = ExitStack()
        self._confinement.enter_context(confined())
        from ray import cluster_utils

        self._nodes = {}
        self._cluster = cluster_utils.Cluster()
        self._start_node(num_cpus=0, no_monitor=True, _system_config=_NOTICE_LOST_NODES_QUICKLY)

    def _start_node(self, **options):
        return self._cluster.add_node(
            include_dashboard=False,
            include_log_monitor=False,
            object_store_memory=80 * 2**20,
            **options,
        )

    def environment(self):
        """What a command needs to join."""
        kept = {key: os.environ[key] for key in ("HOME", "RAY_TMPDIR", "RAY_AUTH_TOKEN")}
        return kept | {"HERON_ADDRESS": self._cluster.address}

    def add(self, cpus=1, gpus=1, autoscaled=False, cuda_works=True):
        """Returns the node's id, as short as the zoo's log gives it."""
        with pytest.MonkeyPatch.context() as patch:
            if autoscaled:
                patch.setenv("RAY_NODE_TYPE_NAME", "any")  # As `ray up` and KubeRay do.
            patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
            if cuda_works:
                patch.setenv("RAY_preload_python_modules", "executors.logical_gpus")
            kind = {"accelerator_type:H100": 1} if gpus else {}
            node = self._start_node(num_cpus=cpus, num_gpus=gpus, resources=kind)
        self._nodes[node.node_id[:8]] = node
        return node.node_id[:8]

    def lose(self, *nodes):
        """Kill these worker nodes without warning, or all of them."""
        for node in nodes or list(self._nodes):
            lost = self._nodes.pop(node)
            raylet = psutil.Process(lost.all_processes["raylet"][0].process.pid)
            # On a real machine they would not outlive it.
            workers = raylet.children(recursive=True)
            self._cluster.remove_node(lost, allow_graceful=False)
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()

    def _state(self):
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        return get_cluster_resource_state(self._cluster.head_node.get_gcs_client())

    def live_workers(self):
        return sum(node["Alive"] for node in self._cluster.global_state.node_table()) - 1

    def demand(self):
        """The requests that an autoscaler would start nodes for."""
        state = self._state()
        single = [counted.request for counted in state.pending_resource_requests]
        grouped = [r for gang in state.pending_gang_resource_requests for r in gang.requests]
        return [dict(request.resources_bundle) for request in single + grouped]

    def free_gpus(self):
        alive = [
            node for node in self._state().node_states if node.node_id.hex()[:8] in self._nodes
        ]
        return sum(node.available_resources.get("GPU", 0) for node in alive)

    def addresses(self):
        """Both ends of every socket that the cluster has open."""
        found = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found |= {end.ip for c in process.net_connections() for end in c[3:5] if end}
        return found

    def hold_a_gpu(self):
        """Be another user of the cluster."""
        import ray

        self._cluster.connect()
        ray.util.placement_group([{"GPU": 1}]).wait(120)

    def release(self):
        import ray

        ray.shutdown()
        self._cluster.connected = False

    def shut_down(self):
        self._cluster.shutdown()


_cluster = cache(Cluster)


def _call(folder, method, *arguments, **options):
    return getattr(_cluster(folder), method)(*arguments, **options)


class _Remote:
    """Passes each call on to the `Cluster`, which must run in its process's main thread."""

    def __init__(self, host, folder):
        self._host, self._folder = host, folder

    def __getattr__(self, method):
        return lambda *a, **k: self._host.submit(_call, self._folder, method, *a, **k).result(300)


@contextmanager
def running_cluster():
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as host,
    ):
        cluster = _Remote(host, folder)
        try:
            yield cluster
        finally:
            cluster.shut_down()


def tracer():
    """A command prefix that writes every network call to calls.txt."""
    if not shutil.which("strace") and not os.environ.get("CI"):
        pytest.skip("strace is not installed")
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "-qq", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", "calls.txt"]


def assert_stayed_on_loopback(folder):
    addressed = [
        (line.split()[1].partition("(")[0], "".join(address))
        for line in (folder / "calls.txt").read_text().splitlines()
        for address in _ADDRESS.findall(line)
    ]
    assert {call for call, _ in addressed} >= {"bind", "connect"}
    assert [(call, address) for call, address in addressed if not is_loopback(address)] == []


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
