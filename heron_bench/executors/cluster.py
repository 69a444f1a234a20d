"""Starting a private Ray on loopback, or joining the cluster that the user names."""

import logging
import math
import os
import platform
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Self
from urllib.parse import urlsplit

from heron_bench import __version__
from heron_bench.errors import InputError
from heron_bench.executors import Job, RunTasks
from heron_bench.executors.reaper import TAG_VARIABLE, Reaper
from heron_bench.executors.resources import (
    WAIT_VARIABLE,
    Resources,
    SchedulingTimeout,
    TaskResources,
    default_gpu_share,
    live_nodes,
)
from heron_bench.logs import quieten_libraries, standard_error_discarded
from heron_bench.storage import UNFINISHED_PREFIX, write_text
from heron_bench.zoo.store import Store

_SECONDS_TO_ANSWER = 10
_REMEDY = "Check --address and HERON_ADDRESS, or leave both out to run on this machine."
# Ray sets it on the nodes that `ray up` or KubeRay starts.
_AUTOSCALED_LABEL = "ray.io/node-group"

log = logging.getLogger(__name__)


def require_listener(address: str) -> None:
    """Ray would knock at a dead address for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(
            f'"{address}" is no address to join. Give the head\'s HOST:PORT, as `ray start` prints '
            "it, or auto, and run the command on a node of the cluster."
        )
    try:
        socket.create_connection((host, port), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f'No Ray cluster answers at "{address}" ({error}). {_REMEDY}') from None


def join(address: str) -> None:
    import ray
    from ray.exceptions import AuthenticationError

    try:
        # Until it has joined, Ray's native code logs to the console.
        with standard_error_discarded():
            ray.init(address, log_to_driver=False, configure_logging=False)
    except AuthenticationError:
        raise InputError(
            f'The Ray cluster at "{address}" needs its token. Put it in RAY_AUTH_TOKEN or '
            "~/.ray/auth_token. For a cluster that has none, set RAY_AUTH_MODE=disabled."
        ) from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        log.info("Joining Ray failed", exc_info=True)
        raise InputError(
            f'Cannot join a Ray cluster at "{address}" ({" ".join(str(error).split())}). That '
            f"takes a node of the cluster, with its versions of Ray and Python. {_REMEDY}"
        ) from None


def prepare_to_join() -> None:
    """Shorten Ray's quarter of an hour at a port that is not Ray's. Call it before the import."""
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_SECONDS_TO_ANSWER))


def is_autoscaled() -> bool:
    import ray

    return any(_AUTOSCALED_LABEL in node["Labels"] for node in ray.nodes() if node["Alive"])


# Ray reads these as it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would swallow Ctrl-C, and count unfinished trials as done.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Ray would answer SIGTERM with a native stack dump.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
# Despite its name, this is what keeps Ray on loopback under Linux too.
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_OBJECT_STORE_BYTES = 100 * 2**20
# Ray's sockets lie deep inside its folder, and their paths may take 107 bytes.
_LONGEST_TEMPORARY_ROOT = 20
_LEAST_TEMPORARY_BYTES = 20 * 10**6
_AUTOSCALING_VARIABLE = "HERON_AUTOSCALING"
# Long enough for a cloud machine to boot and install torch.
_PATIENCE_SECONDS = 1800
_PATIENCE_SECONDS_WITH_FIXED_NODES = 180


class RayExecutor:
    """Starts Ray when there first is work, and ends it on leaving the `with` block."""

    is_local = False

    def __init__(
        self,
        address: str | None = None,
        cpus_per_task: float = 1,
        gpus_per_task: float | None = None,
    ) -> None:
        if not 0.001 <= cpus_per_task < math.inf or (cpus_per_task > 1 and cpus_per_task % 1):
            raise InputError("--cpus-per-task must be a whole number, or a share from 0.001 to 1.")
        if gpus_per_task and (not 0.001 <= gpus_per_task <= 1):
            raise InputError(
                "--gpus-per-task must be 0, or a share from 0.001 to 1. A model trains on one GPU."
            )
        self.address = None if address in (None, "", "local") else address
        self._cpus, self._gpus = cpus_per_task, gpus_per_task
        self._stated_patience = _stated_patience()
        self._stated_autoscaling = _stated_autoscaling()
        self._nodes_seen: list[Resources] = []
        self._exit_stack = ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._started = False

    def prepare(self, store: Store, model_bytes: int) -> int:
        self._resources = self.start(store, model_bytes)
        return max(self._resources.slots(list(live_nodes().values())), 1)

    def train(
        self, store: Store, jobs: Sequence[Job], function: str, on_done: Callable[[Job], None]
    ) -> None:
        from heron_bench.executors.tune import run_grid

        run_grid(store, jobs, function, self._resources, on_done)

    @contextmanager
    def scanners(self, store: Store, timeout: float | None) -> Iterator[RunTasks]:
        from heron_bench.executors.actors import Scanners

        with Scanners(store, self._resources, timeout) as scanners:
            yield scanners.run

    def start(self, store: Store, model_bytes: int) -> TaskResources:
        """Start Ray if need be, and refuse a request that no node will ever meet."""
        mark = self._leave_mark(store)
        if not self._started:
            self._start()
            self._started = True
        may_grow = self._may_grow()
        is_fixed = self.address and not may_grow
        usual = _PATIENCE_SECONDS_WITH_FIXED_NODES if is_fixed else _PATIENCE_SECONDS
        patience = self._stated_patience or usual
        resources = TaskResources(self._cpus, self._gpus or 0, mark, patience, may_grow)
        nodes = list(live_nodes().values())
        if may_grow and not resources.slots(nodes):
            _await_a_node(resources)
            nodes = list(live_nodes().values())
        if self._gpus is None:
            # An autoscaler may have ended an earlier stage's GPU nodes, and can start them again.
            self._nodes_seen = self._nodes_seen + nodes if may_grow else nodes
            resources = replace(resources, gpus=default_gpu_share(model_bytes, self._nodes_seen))
            # Ray does not tell which kinds of node its autoscaler could start.
            if may_grow and not resources.gpus:
                raise InputError(
                    "This cluster autoscales, and none of the nodes that are up has a GPU. Pass "
                    "--gpus-per-task 1, or a share, to have it start GPU nodes, or "
                    "--gpus-per-task 0 to work on CPUs."
                )
        if not (may_grow or resources.slots(nodes)):
            offers = {f"{n.get('CPU', 0):g} CPUs and {n.get('GPU', 0):g} GPUs" for n in nodes}
            later = f" To wait for nodes, set {_AUTOSCALING_VARIABLE}=1." if self.address else ""
            raise InputError(
                f"A task asks for {resources}, and the machines have {', or '.join(sorted(offers))}. "
                f"Lower --cpus-per-task or --gpus-per-task.{later}"
            )
        return resources

    def _may_grow(self) -> bool:
        if self.address is None:
            return False
        stated = self._stated_autoscaling
        return is_autoscaled() if stated is None else stated

    def _leave_mark(self, store: Store) -> Path:
        mark = store.root / f"{UNFINISHED_PREFIX}{secrets.token_hex(16)}"
        write_text(mark, __version__)
        self._exit_stack.callback(mark.unlink, missing_ok=True)
        return mark

    def _start(self) -> None:
        os.environ.update(_ENVIRONMENT)
        if self.address is None:
            self._start_private_ray()
        else:
            require_listener(self.address)
            prepare_to_join()
            # A driver takes its node's address. This only spares it the look-up of a route.
            os.environ[_LOOPBACK_ONLY] = "0"
            self._exit_stack.callback(_quiet_ray().shutdown)
            join(self.address)

    def _start_private_ray(self) -> None:
        import joblib

        scratch = self._exit_stack.enter_context(_scratch_folder())
        prepare_loopback()
        # At Ray's own 15, any busy program would starve the workers into a time-out.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Or Ray's agents write their titles over their environment, where the reaper's tag is.
        os.environ["SPT_NOENV"] = "1"
        ray = _quiet_ray()
        # Ray's own shutdown misses the processes that are still starting, and if this process is
        # killed, Ray's workers may never notice.
        reaper = Reaper(folder=scratch)
        self._exit_stack.callback(reaper.close)
        self._exit_stack.callback(ray.shutdown)
        os.environ.update(reaper.environment)
        try:
            ray.init(
                # Any other value could join a cluster that somebody else started on this machine.
                address="local",
                # Ray's own count ignores CPU affinity, and rounds half a CPU down to none.
                num_cpus=joblib.cpu_count(),
                # Ray counts Apple's GPU, which has no CUDA.
                num_gpus=0 if platform.system() == "Darwin" else None,
                include_dashboard=False,
                log_to_driver=False,
                configure_logging=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=scratch,
            )
        finally:
            del os.environ[TAG_VARIABLE]


def prepare_loopback() -> None:
    """Make any Ray that this process starts listen on loopback alone, and contact nothing."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_ONLY) != "0":
        raise RuntimeError("Ray was imported before it could be confined to loopback.")
    os.environ.update(_ENVIRONMENT | {_LOOPBACK_ONLY: "0"})
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray._private.node

    # The API server asks cloud metadata addresses about the machine, even with no dashboard.
    ray._private.node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _quiet_ray() -> ModuleType:
    import ray._private.utils
    import ray._private.worker

    quieten_libraries()
    ray._private.worker._worker_logs_enabled = False
    # Ray would put its own handler in place of this program's.
    ray._private.utils.set_sigterm_handler = lambda sigterm_handler: None
    return ray


def _stated_patience() -> float | None:
    if not (text := os.environ.get(WAIT_VARIABLE)):
        return None
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise InputError(f'{WAIT_VARIABLE} is "{text}". It must be a number of seconds above 0.')


def _stated_autoscaling() -> bool | None:
    if not (text := os.environ.get(_AUTOSCALING_VARIABLE)):
        return None
    if text not in ("0", "1"):
        raise InputError(f'{_AUTOSCALING_VARIABLE} is "{text}". It must be 1 or 0.')
    return text == "1"


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    root = root if len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
    if shutil.disk_usage(root).free < _LEAST_TEMPORARY_BYTES:
        raise InputError(
            f"The disk is full: Ray needs some room in {root}. Make room, or name another short "
            "path in RAY_TMPDIR."
        )
    return tempfile.TemporaryDirectory(prefix="ray", dir=root, ignore_cleanup_errors=True)


def _await_a_node(resources: TaskResources) -> None:
    """Ask for one task's resources, which is what makes an autoscaler start a node."""
    from ray.util import placement_group, remove_placement_group

    log.warning("No node has %s yet. Waiting up to %g s for one.", resources, resources.patience)
    request = placement_group([{"CPU": resources.cpus, "GPU": resources.gpus}])
    queueing = SchedulingTimeout(resources)
    try:
        while not request.wait(timeout_seconds=1):
            queueing.check(served=False)
    finally:
        remove_placement_group(request)
