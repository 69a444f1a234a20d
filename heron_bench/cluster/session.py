"""Starting a private Ray on loopback, or joining the cluster that the user names."""

import logging
import math
import os
import secrets
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from heron_bench.errors import InputError
from heron_bench.logs import quieten_libraries

# Ray reads these as it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would swallow Ctrl-C, and count unfinished trials as done.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
# Despite its name, this is what keeps Ray on loopback under Linux too.
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_OBJECT_STORE_BYTES = 100 * 2**20
# Ray's sockets lie deep inside its folder, and their paths may take 107 bytes.
_LONGEST_TEMPORARY_ROOT = 20
_LARGEST_MODEL_TO_SHARE_A_GPU = 150 * 2**20
_GPU_SHARE = 0.25


@dataclass(frozen=True)
class Share:
    """What each trial or actor gets, and how many fit at once."""

    cpus: float
    gpus: float
    slots: int


class Session:
    """Starts Ray when there first is work, and ends it on leaving the `with` block."""

    def __init__(
        self,
        address: str | None = None,
        cpus_per_task: float = 1,
        gpus_per_task: float | None = None,
    ) -> None:
        if not 0 < cpus_per_task < math.inf or (cpus_per_task > 1 and cpus_per_task % 1):
            raise InputError("--cpus-per-task must be a whole number, or a share between 0 and 1.")
        if gpus_per_task and (not 0 < gpus_per_task <= 1):
            raise InputError("--gpus-per-task must be from 0 to 1. A model trains on one GPU.")
        self.address = None if address in (None, "", "local") else address
        self._cpus, self._gpus = cpus_per_task, gpus_per_task
        self._exit_stack = ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._started = False

    def share(self, model_bytes: int) -> Share:
        """Start Ray if need be, and refuse a request that would leave it waiting for ever."""
        if not self._started:
            self._start()
            self._started = True
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = self._gpus
        if gpus is None:
            fitting = _GPU_SHARE if model_bytes <= _LARGEST_MODEL_TO_SHARE_A_GPU else 1
            gpus = fitting if any(node.get("GPU") for node in nodes) else 0
        slots = sum(_slots(node, self._cpus, gpus) for node in nodes)
        if slots == 0:
            most_cpus, most_gpus = (max(n.get(key, 0) for n in nodes) for key in ("CPU", "GPU"))
            raise InputError(
                f"A task asks for {self._cpus:g} CPUs and {gpus:g} GPUs, and no machine has more "
                f"than {most_cpus:g} and {most_gpus:g}. Lower --cpus-per-task or --gpus-per-task."
            )
        return Share(self._cpus, gpus, slots)

    def _start(self) -> None:
        os.environ.update(_ENVIRONMENT)
        if self.address is None:
            prepare_loopback()
        import ray
        import ray._private.worker
        import ray.tune

        quieten_libraries()
        ray._private.worker._worker_logs_enabled = False
        options: dict[str, object] = {"address": self.address}
        if self.address is None:
            root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
            root = root if len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
            scratch = tempfile.TemporaryDirectory(
                prefix="ray", dir=root, ignore_cleanup_errors=True
            )
            options = {
                # Any other value could join a cluster that somebody else started on this machine.
                "address": "local",
                "include_dashboard": False,
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_temp_dir": self._exit_stack.enter_context(scratch),
            }
        self._exit_stack.callback(ray.shutdown)
        try:
            ray.init(log_to_driver=False, configure_logging=False, **options)  # type: ignore[arg-type]
        except (ConnectionError, ValueError) as error:
            if self.address is None:
                raise
            logging.getLogger(__name__).info("Joining Ray failed", exc_info=True)
            raise InputError(
                f'No Ray cluster answers at "{self.address}" ({type(error).__name__}). '
                "Check --address and HERON_ADDRESS, or leave both out to run on this machine."
            ) from None


def prepare_loopback() -> None:
    """Make any Ray that this process starts listen on loopback alone, and contact nothing."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_ONLY) != "0":
        raise RuntimeError("Ray was imported before it could be confined to loopback.")
    os.environ.update(_ENVIRONMENT | {_LOOPBACK_ONLY: "0"})
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray._private.node

    # The API server asks cloud metadata addresses about the machine, even with no dashboard.
    ray._private.node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _slots(node: dict[str, float], cpus: float, gpus: float) -> int:
    by_cpu = math.floor(node.get("CPU", 0) / cpus + 1e-9)
    return min(by_cpu, int(node.get("GPU", 0)) * math.floor(1 / gpus + 1e-9)) if gpus else by_cpu
