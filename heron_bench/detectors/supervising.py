"""Running another program so that nothing of it outlives the scan."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# A worker that is killed cannot tidy up. So a watcher in the program's process group waits on a
# pipe from the worker, and once that closes, deletes the files and kills the group.
_WATCHED = """
exec 3<&0 </dev/null
leftovers=$1; shift
( (read -r _ <&3; rm -rf "$leftovers"; kill -s KILL 0) & )
exec "$@" 3<&-
"""
_SECONDS_TO_DIE = 2


def run_supervised(
    command: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    output: Path,
    seconds: float,
) -> int:
    """Run `command` in `folder`, and return its exit status.

    The folder of `output` is deleted if this process dies first.
    """
    with (
        output.open("wb") as file,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", output.parent, *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        ) as process,
    ):
        try:
            status = process.wait(seconds)
            if status == -signal.SIGKILL:
                # Ray kills a worker's children just before the worker. That is no fault of the
                # program's, and the watcher has to live to see it.
                time.sleep(_SECONDS_TO_DIE)
            return status
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"It ran past its timeout of {seconds:g} s.") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
