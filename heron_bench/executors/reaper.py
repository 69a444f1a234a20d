"""Ending the processes that this one started, even after it is killed itself.

They are known by a tag in their environment, which they keep when they lose their parent or leave
their process group. The reaper is a process of its own, and runs this file as a script.
"""

import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil

TAG_VARIABLE = "HERON_PROCESS_TAG"


class Reaper:
    """Once it is closed or this process is gone, kills all that inherited `environment`."""

    def __init__(self, grace_seconds: float = 0, folder: str = "") -> None:
        """The processes have `grace_seconds` to end by themselves. `folder` is then deleted."""
        self.environment = {TAG_VARIABLE: secrets.token_hex(16)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(grace_seconds), folder],
            env=os.environ | self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process.wait()  # For the half of its fork that exits at once.
        assert self._process.stdin
        # A forked child would hold the pipe open, and the reaper would wait for it too.
        os.register_at_fork(after_in_child=self._process.stdin.close)

    def close(self) -> None:
        """Returns when the processes have ended."""
        self._process.communicate()


def _tagged() -> list[psutil.Process]:
    tag, found = os.environ[TAG_VARIABLE], []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(TAG_VARIABLE) == tag:
                found.append(process)
    return found


def _reap(grace_seconds: float, folder: str) -> None:
    sys.stdin.read()  # The pipe closes when the process that holds it ends.
    psutil.wait_procs(_tagged(), grace_seconds)
    while survivors := _tagged():
        for process in survivors:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


# Ray kills a worker's children as the worker ends, so the reaper must not be one.
if __name__ == "__main__" and os.fork() == 0:
    _reap(float(sys.argv[1]), sys.argv[2])
