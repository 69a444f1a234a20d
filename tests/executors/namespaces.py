"""Machines made of Linux namespaces, on a network of their own that has no route out.

Each has its own address, host name, processes and home folder. Run as a script, this file is one
machine's Ray node.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

RAY_PORT = 6379
# The first process of a machine. It lasts until it is killed, or the test's process ends.
_INIT = 'hostname "$0" && mount --bind "$1" "$2" && echo up && read _'


def ip(*arguments):
    return subprocess.check_output(["ip", *arguments], text=True)


class Machine:
    def __init__(self, name, address, namespace, folder, environment):
        self.address, self.disk = address, folder / name
        self._home = folder / "home"
        self.disk.mkdir()
        own = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(self._home))
        self._environment = environment | own | {"HERON_CACHE_DIR": f"{self._home}/cache"}
        isolated = "unshare", "--uts", "--pid", "--kill-child", "--mount-proc"
        init = "bash", "-c", _INIT, name, self.disk, self._home
        self._holder = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *isolated, *init],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        (self._init,) = psutil.Process(self._holder.pid).children()

    def start(self, *command, log):
        """Its output goes to the file `log` on this machine's disk."""
        enter = "nsenter", "--target", self._init.pid, "--mount", "--net", "--uts", "--pid"
        words = *enter, "env", "--chdir", self._home, *command
        with (self.disk / log).open("ab") as output:
            return subprocess.Popen(
                list(map(str, words)), env=self._environment, stdout=output, stderr=output
            )

    def start_ray(self, head):
        return self.start(sys.executable, "-P", __file__, self.address, head.address, log="ray.log")

    def kill(self):
        """End all its processes at once, with no warning."""
        if self._holder.poll() is None:
            self._init.kill()
            self._holder.communicate()


@contextmanager
def network(names, environment):
    """Yield a machine for each name, at 10.77.0.1 and onwards."""
    prefix = f"heron-{secrets.token_hex(3)}"
    with ExitStack() as stack:
        # Ray's sockets need a short path.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="n", dir="/tmp")))
        (folder / "home").mkdir()

        def new_namespace(name):
            ip("netns", "add", namespace := f"{prefix}-{name}")
            stack.callback(ip, "netns", "delete", namespace)
            ip("-n", namespace, "link", "set", "lo", "up")
            return namespace

        switch = new_namespace("switch")
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        machines = []
        for number, name in enumerate(names, 1):
            namespace, address, port = new_namespace(name), f"10.77.0.{number}", f"port{number}"
            # Both ends are made inside the namespaces, so the real machine gains no interface.
            peer = "peer", "name", "eth0", "netns", namespace
            ip("-n", switch, "link", "add", port, "type", "veth", *peer)
            ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", namespace, "link", "set", "eth0", "up")
            routes = ip("-n", namespace, "route").splitlines()
            assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]
            machines.append(Machine(name, address, namespace, folder, environment))
            stack.callback(machines[-1].kill)
        yield machines


def _run_ray_node(address, head):
    from heron_bench.executors.connection import confined

    # This keeps out the API server, which sends the statistics and probes for cloud metadata.
    with confined():
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        os.environ.update(RAY_worker_niceness="0")
        if is_head := address == head:
            role = {"num_cpus": 0, "gcs_server_port": RAY_PORT, "no_monitor": True}
        else:
            role = {"num_cpus": 1, "gcs_address": f"{head}:{RAY_PORT}"}
        parameters = RayParams(
            node_ip_address=address,
            num_gpus=0,
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            include_log_monitor=False,
            **role,
        )
        Node(parameters, head=is_head)
        print("Ray is up", flush=True)
        signal.pause()


if __name__ == "__main__":
    _run_ray_node(*sys.argv[1:])
