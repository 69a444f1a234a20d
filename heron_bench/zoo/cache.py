"""Local copies of a remote zoo's folders, which all the processes of a machine share.

An entry is a folder named `<key>-<bytes>`. A process that uses one holds a shared lock on it,
which the system releases however the process ends. Only entries that nobody holds are deleted.
"""

import gc
import os
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path, PosixPath

import filelock

from heron_bench.data.builtin import cache_folder
from heron_bench.errors import positive_setting, reporting_a_full_disk, require_posix
from heron_bench.hashing import cached_checksum
from heron_bench.storage import UNFINISHED_PREFIX, atomic, remove, write_text

LIMIT_VARIABLE = "HERON_CACHE_GB"
_DEFAULT_GIGABYTES = 20


class _HeldPath(PosixPath):
    """Its entry stays in the cache for as long as this object is referenced."""


def cached_folder(key: str, size: int, fill: Callable[[Path], object], reuse: bool = True) -> Path:
    """The folder under `key`. If it is missing or has changed, `fill` makes it at a given path."""
    folder = _hold(f"{key}-{size}")
    checksum = folder.with_name("checksum")
    # A process that wants the same folder waits here, and does not download it too.
    with filelock.FileLock(folder.with_name("lock")):
        if not (reuse and checksum.is_file() and checksum.read_text() == cached_checksum(folder)):
            for leftover in folder.parent.glob(f"{UNFINISHED_PREFIX}*"):
                remove(leftover)
            with atomic(folder) as scratch:
                fill(scratch)
            write_text(checksum, cached_checksum(folder))
    return folder


def temporary_path() -> Path:
    """A free path on the cache's disk. Once it is dropped, the next use of the cache deletes it."""
    return _hold(f"{uuid.uuid4().hex}-0")


def _hold(name: str) -> Path:
    require_posix()
    import fcntl

    limit = (positive_setting(LIMIT_VARIABLE, "gigabytes") or _DEFAULT_GIGABYTES) * 1e9
    entry = cache_folder().absolute() / "zoos" / name
    with reporting_a_full_disk(f"writing {entry}"), filelock.FileLock(entry.with_name(".lock")):
        entry.mkdir(exist_ok=True)
        entry.touch()
        descriptor, path = os.open(entry, os.O_RDONLY), _HeldPath(entry / "files")
        weakref.finalize(path, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if _trim(entry.parent, limit) > limit:
            gc.collect()  # Paths that only garbage refers to still hold their entries.
            _trim(entry.parent, limit)
    return path


def _trim(cache: Path, limit: float) -> int:
    """Delete temporary entries, and old ones until the rest fit. Returns the bytes left."""
    entries = sorted(cache.glob("*-*"), key=lambda entry: entry.stat().st_mtime_ns)
    sizes = {entry: int(entry.name.rpartition("-")[2]) for entry in entries}
    total = sum(sizes.values())
    for entry, size in sizes.items():
        if (total > limit or size == 0) and not _is_held(entry):
            remove(entry)
            total -= size
    return total


def _is_held(entry: Path) -> bool:
    import fcntl

    descriptor = os.open(entry, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
