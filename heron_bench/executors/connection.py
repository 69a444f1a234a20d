"""Starting a private Ray on loopback, or joining a cluster, and leaving no trace in this process.

Ray reads some settings as it is imported, which the caller may have done long ago. So each is
given twice: in the environment for the processes that Ray starts, and by a patch for this one.
"""

import logging
import os
import platform
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

from heron_bench.errors import InputError
from heron_bench.executors.reaper import TAG_VARIABLE, Reaper
from heron_bench.logs import logging_restored, quieten_libraries, standard_error_discarded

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
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 100 * 2**20
# Ray's sockets lie deep inside its folder, and their paths may take 107 bytes.
_LONGEST_TEMPORARY_ROOT = 20
_LEAST_TEMPORARY_BYTES = 20 * 10**6
_SECONDS_TO_ANSWER = 10
_REMEDY = "Check --address and HERON_ADDRESS, or leave both out to run on this machine."

log = logging.getLogger(__name__)


def is_connected() -> bool:
    """Whether this process already runs Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Use the caller's Ray if one is running, or else the one at `address`, or a private one."""
    with patch.dict(os.environ), ExitStack() as stack:
        if address and not is_connected():
            require_listener(address)
            # Ray would wait for a quarter of an hour at a port that is not Ray's.
            os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_SECONDS_TO_ANSWER))
        import ray  # noqa: F401  # It sets up its logger, which is then the state to restore.

        stack.enter_context(logging_restored())
        quieten_libraries()
        os.environ.update(_ENVIRONMENT)
        if is_connected():
            _require_same_cluster(address)
        else:
            stack.enter_context(_joined(address) if address else _private())
        yield


def _require_same_cluster(address: str | None) -> None:
    import ray

    if ray.util.client.ray.is_connected():
        raise InputError("heron-bench cannot work through ray://. Run it on a node of the cluster.")
    if address not in (None, "auto", own := ray.get_runtime_context().gcs_address):
        raise InputError(
            f'This process is connected to the Ray at "{own}", and not "{address}". '
            "Call ray.shutdown() first, or leave the address out."
        )


@contextmanager
def _own_driver() -> Iterator[None]:
    """Keep the driver quiet, and away from the network's routes and this program's signals."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    constants = patch.multiple(
        "ray._private.ray_constants",
        # A driver that joins takes its node's address, and is only spared the look-up of a route.
        ENABLE_RAY_CLUSTER=False,
        RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
    )
    # Ray remembers the first token that it reads, and each private Ray has its own.
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    try:
        with (
            constants,
            patch.dict(os.environ, _LOOPBACK_ONLY),
            patch("ray._private.worker._worker_logs_enabled", False),
            patch("ray._private.utils.set_sigterm_handler", lambda sigterm_handler: None),
        ):
            yield
    finally:
        tokens.reset_cache()


@contextmanager
def confined() -> Iterator[None]:
    """Make any Ray that the block starts listen on loopback alone, and contact nothing."""
    token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)}
    with (
        patch.dict(os.environ, _ENVIRONMENT | token),
        _own_driver(),
        # The API server asks cloud metadata addresses about the machine, even with no dashboard.
        patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def _private() -> Iterator[None]:
    import joblib
    import ray

    with _scratch_folder() as scratch, confined(), ExitStack() as stack:
        # At Ray's own 15, any busy program would starve the workers into a time-out.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Or Ray's agents write their titles over their environment, where the reaper's tag is.
        os.environ["SPT_NOENV"] = "1"
        # Ray's own shutdown misses the processes that are still starting, and if this process is
        # killed, Ray's workers may never notice.
        reaper = Reaper(folder=scratch)
        stack.callback(reaper.close)
        stack.callback(ray.shutdown)
        with _tagged(reaper):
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
        yield


@contextmanager
def _tagged(reaper: Reaper) -> Iterator[None]:
    """Only what starts in the block is the reaper's to kill, so the caller's children are safe."""
    os.environ.update(reaper.environment)
    try:
        yield
    finally:
        del os.environ[TAG_VARIABLE]


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    root = root if len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
    if shutil.disk_usage(root).free < _LEAST_TEMPORARY_BYTES:
        raise InputError(
            f"The disk is full: Ray needs some room in {root}. Make room, or name another short "
            "path in RAY_TMPDIR."
        )
    return tempfile.TemporaryDirectory(prefix="ray", dir=root, ignore_cleanup_errors=True)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray
    from ray.exceptions import AuthenticationError

    one_try = patch("ray._private.ray_constants.NUM_REDIS_GET_RETRIES", 1)
    with _own_driver(), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            # Until it has joined, Ray's native code logs to the console.
            with one_try, standard_error_discarded():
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
        yield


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
