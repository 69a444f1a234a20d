"""What a store asks of the place where its files lie, and how a local folder provides that.

Files and folders go by their names from the top of the zoo, such as `answers/<id>.json`.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import filelock

from heron_bench.errors import InputError
from heron_bench.storage import UNFINISHED_PREFIX, atomic, remove, write_bytes


class Backend(Protocol):
    """A file or a folder is either whole or absent, whenever its writer is killed."""

    location: str
    log_location: str

    def path(self, name: str) -> Path | str:
        """A path in a local zoo, and otherwise a URL."""

    def connect(self) -> None:
        """Refuse at once a place that cannot be reached."""

    def refresh(self) -> None:
        """See what other processes wrote."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists. Of several processes that try, one succeeds."""

    def exists(self, name: str) -> bool: ...

    def children(self, name: str) -> list[str]:
        """The sorted names of what is directly in a folder, apart from what is hidden."""

    def move(self, name: str, target: str) -> None: ...

    def delete(self, name: str) -> None: ...

    def folder(self, name: str, cached: bool = True) -> Path:
        """A folder on this machine. It lasts for as long as the returned object is referenced."""

    def put_folder(self, name: str) -> AbstractContextManager[Path]:
        """Yield a path to make a folder at, which is stored when the block ends."""

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder on the same disk as the paths that `put_folder` yields."""

    def has_copy(self, name: str, file: Path) -> bool:
        """Whether a stored file has the content of `file`. One that differs is hardly read."""

    def free_bytes(self) -> float: ...

    def is_writable(self) -> bool: ...

    def locked(self) -> AbstractContextManager[None]:
        """Be the only command that writes, and clear away what killed ones left unfinished."""

    @property
    def log_path(self) -> Path:
        """The local file that this process appends its log to."""

    def save_log(self) -> None: ...


def busy(location: str) -> InputError:
    return InputError(f"Another heron-bench command is writing to {location}. Wait for it to end.")


class Folder:
    """A zoo on a local disk, or on one that every node mounts."""

    def __init__(self, location: str) -> None:
        self.location, self._root = location, Path(location)
        self.log_path = self._root / "heron-bench.log"
        self.log_location = str(self.log_path)

    def path(self, name: str) -> Path:
        return self._root / name

    def connect(self) -> None:
        if self._root.is_file():
            raise InputError(f"{self._root} is a file. --zoo must name a folder.")

    def refresh(self) -> None:
        # NFS remembers a missing file until its folder is opened.
        for name in ".", "answers", "models", "victims", "datasets", "persistence":
            with suppress(FileNotFoundError):
                os.scandir(self.path(name)).close()

    def read(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self.path(name), content)

    def create(self, name: str, content: bytes) -> None:
        with filelock.FileLock(self.path(".heron-put-lock")):
            self.refresh()
            if not self.exists(name):
                self.write(name, content)

    def exists(self, name: str) -> bool:
        return self.path(name).exists()

    def children(self, name: str) -> list[str]:
        return sorted(path.name for path in self.path(name).glob("[!.]*"))

    def move(self, name: str, target: str) -> None:
        self.path(target).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).rename(self.path(target))

    def delete(self, name: str) -> None:
        remove(self.path(name))

    def folder(self, name: str, cached: bool = True) -> Path:
        return self.path(name)

    def put_folder(self, name: str) -> AbstractContextManager[Path]:
        return atomic(self.path(name))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._root, prefix=UNFINISHED_PREFIX) as folder:
            yield Path(folder)

    def has_copy(self, name: str, file: Path) -> bool:
        return self.exists(name) and filecmp.cmp(self.path(name), file, shallow=False)

    def free_bytes(self) -> float:
        return shutil.disk_usage(self._root).free

    def is_writable(self) -> bool:
        return os.access(self._root, os.W_OK) and os.access(self.log_path, os.W_OK)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path(".heron-lock")).acquire(blocking=False)
        except filelock.Timeout:
            raise busy(self.location) from None
        with lock:
            for depth in range(3):
                for leftover in self._root.glob("*/" * depth + UNFINISHED_PREFIX + "*"):
                    remove(leftover)
            yield

    def save_log(self) -> None:
        """Every process appends to the zoo's own file, so there is nothing to copy."""
