"""Joining a running Ray cluster, or saying at once why that cannot be done."""

import logging
import os
import socket
from urllib.parse import urlsplit

from heron_bench.errors import InputError
from heron_bench.logs import standard_error_discarded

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
