"""A zoo in an object store. Its files have the same names as in a folder."""

import filecmp
import math
import os
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from posixpath import dirname

from heron_bench.errors import reporting_a_full_disk
from heron_bench.hashing import digest
from heron_bench.storage import UNFINISHED_PREFIX, remove
from heron_bench.zoo.cache import cached_folder, temporary_path
from heron_bench.zoo.remote import Client, FileInfo, Lease, best_effort, repeated

# No folder can be renamed into place, so one with this file in it counts as absent.
_UNFINISHED = f"{UNFINISHED_PREFIX}upload"
_FOLDERS_OF_FOLDERS = ("models", "victims")
_SECONDS_BETWEEN_REFRESHES = 5
# A task asks about a few models, and a command about all of them.
_REQUESTS_BEFORE_BULK = 8
_LARGEST_IN_BULK = 2**17
_COMPARED_BYTES = 4096
_SECONDS_BETWEEN_LOG_UPLOADS = 10
_LOG_PART_BYTES = 2**20


@dataclass
class _View:
    """What this process has seen of the zoo since it last refreshed."""

    started: float = field(default_factory=time.monotonic)
    contents: dict[str, bytes | None] = field(default_factory=dict)
    listings: dict[str, dict[str, FileInfo]] = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)
    """How many single files or folders were asked for in each folder."""
    read_in_bulk: dict[str, set[str]] = field(default_factory=dict)
    """The names that each such folder had."""


class Bucket:
    """Implements `Backend`."""

    def __init__(self, url: str) -> None:
        self.location, self.log_location = url, f"{url}/logs/"
        self._client = Client(url)
        self._last_view = _View()
        self._versions: dict[str, tuple[str, bytes]] = {}
        """Outlasts a refresh, so that a record is fetched again only if it has changed."""
        self._lease: Lease | None = None

    def path(self, name: str) -> str:
        return f"{self.location}/{name}".rstrip("/")

    def connect(self) -> None:
        self._client.connect()
        self.refresh()

    def refresh(self) -> None:
        self._last_view = _View()

    @property
    def _view(self) -> _View:
        if time.monotonic() - self._last_view.started > _SECONDS_BETWEEN_REFRESHES:
            self.refresh()
        return self._last_view

    # Reading

    def read(self, name: str) -> bytes | None:
        view, folder = self._view, dirname(name)
        if name not in view.contents:
            if folder not in view.read_in_bulk and self._is_popular(view, folder):
                self._read_in_bulk(view, folder)
            if folder in view.read_in_bulk and name not in view.read_in_bulk[folder]:
                return None
        if name not in view.contents:
            view.contents[name] = self._client.read(name)
        return view.contents[name]

    def _is_popular(self, view: _View, folder: str) -> bool:
        view.requests[folder] += 1
        # The top of the zoo has few files, and a listing of it would take in everything.
        return bool(folder) and view.requests[folder] > _REQUESTS_BEFORE_BULK

    def _read_in_bulk(self, view: _View, folder: str) -> None:
        started = time.monotonic()
        files = {f"{folder}/{name}": info for name, info in self._files(view, folder).items()}
        small = {
            name: info.version
            for name, info in files.items()
            if dirname(name) == folder and info.size <= _LARGEST_IN_BULK
        }
        known = {name: self._versions[name] for name in small.keys() & self._versions.keys()}
        unchanged = {name: body for name, (old, body) in known.items() if old == small[name]}
        fetched = self._client.read_many(small.keys() - unchanged.keys())
        self._versions.update({name: (small[name], body) for name, body in fetched.items()})
        view.contents.update(unchanged | fetched)
        view.read_in_bulk[folder] = set(files)
        # Or a slow server's answer would be out of date as it arrived.
        view.started += time.monotonic() - started

    def _files(self, view: _View, folder: str) -> dict[str, FileInfo]:
        parent = dirname(folder)
        if folder not in view.listings and parent in _FOLDERS_OF_FOLDERS:
            if parent not in view.listings and self._is_popular(view, parent):
                self._files(view, parent)
            if parent in view.listings:
                return view.listings.get(folder, {})
        if folder not in view.listings:
            started = time.monotonic()
            view.listings[folder] = files = self._client.files(folder)
            view.started += time.monotonic() - started
            if folder in _FOLDERS_OF_FOLDERS:
                view.listings.update({f"{folder}/{k}": v for k, v in _by_child(files).items()})
        return view.listings[folder]

    def exists(self, name: str) -> bool:
        view, (folder, _, file) = self._view, name.rpartition("/")
        if not _is_file(name):
            files = self._files(view, name)
            return bool(files) and _UNFINISHED not in files
        return file in self._files(view, folder) if folder else self.read(name) is not None

    def children(self, name: str) -> list[str]:
        children = _by_child(self._files(self._view, name))
        return sorted(
            c for c, files in children.items() if c[0] != "." and _UNFINISHED not in files
        )

    def folder(self, name: str, cached: bool = True) -> Path:
        files = self._files(self._view, name)

        def download(folder: Path) -> None:
            folder.mkdir()
            for file in files:
                if ".." not in Path(file).parts and not Path(file).is_absolute():
                    self._client.download(f"{name}/{file}", folder / file)

        return cached_folder(*self._cache_key(name, files), download, cached)

    def _cache_key(self, name: str, files: dict[str, FileInfo]) -> tuple[str, int]:
        return digest(self.path(name), files), sum(info.size for info in files.values())

    def has_copy(self, name: str, file: Path) -> bool:
        folder, _, own_name = name.rpartition("/")
        info, size = self._files(self._view, folder).get(own_name), file.stat().st_size
        if info is None or info.size != size:
            return False
        with file.open("rb") as local:
            start = local.seek(max(size - _COMPARED_BYTES, 0))
            if self._client.read(name, start) != local.read():
                return False
        copy = self.folder(folder)
        return filecmp.cmp(copy / own_name, file, shallow=False)

    # Writing

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        if self._lease:
            self._lease.require()
        try:
            yield
        finally:
            view = self._view
            for folder in [name, *map(str, Path(name).parents)]:
                view.listings.pop(folder, None)
            # The next read of it is a request of its own.
            view.contents.pop(name, None)
            view.read_in_bulk.get(dirname(name), set()).add(name)

    def write(self, name: str, content: bytes) -> None:
        with self._changing(name):
            self._client.write(name, content)
        self._view.contents[name] = content

    def create(self, name: str, content: bytes) -> None:
        with self._changing(name):
            self._client.create(name, content)

    @contextmanager
    def _unfinished(self, folder: str) -> Iterator[None]:
        """Empty a folder, and let it count as absent until the block has ended well."""
        with self._changing(folder):
            self._client.write(f"{folder}/{_UNFINISHED}", b"")
            for file in self._client.files(folder).keys() - {_UNFINISHED}:
                self._client.delete(f"{folder}/{file}")
            yield
            self._client.delete(f"{folder}/{_UNFINISHED}")

    @contextmanager
    def put_folder(self, name: str) -> Iterator[Path]:
        local = temporary_path()
        try:
            with reporting_a_full_disk(f"writing {local}"):
                yield local
            with self._unfinished(name):
                for file in filter(Path.is_file, local.rglob("*")):
                    self._client.upload(file, f"{name}/{file.relative_to(local)}")
            # The machine that trained a model need not download it.
            cached_folder(*self._cache_key(name, self._client.files(name)), local.rename)
        finally:
            remove(local)

    def move(self, name: str, target: str) -> None:
        if files := self._client.files(name):
            with self._unfinished(target):
                for file in files:
                    self._client.copy(f"{name}/{file}", f"{target}/{file}")
        else:
            with self._changing(target):
                self._client.copy(name, target)
        self.delete(name)

    def delete(self, name: str) -> None:
        if name.startswith(UNFINISHED_PREFIX):
            with best_effort():  # Or the next command does, so it is not worth a wait.
                self._client.delete(name)
        elif _is_file(name):
            with self._changing(name):
                self._client.delete(name)
        elif self._client.files(name):
            with self._unfinished(name):
                pass

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = temporary_path()
        folder.mkdir()
        try:
            yield folder
        finally:
            remove(folder)

    def free_bytes(self) -> float:
        return math.inf

    def is_writable(self) -> bool:
        """It takes a request to find out, and a refused one raises with the server's reason."""
        self._log.upload(even_if_unchanged=True)
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        lease = Lease(self._client)
        with lease.held(), ExitStack() as stack:
            self._lease = lease
            stack.callback(setattr, self, "_lease", None)
            stack.callback(self.save_log)
            self.refresh()
            leftovers = [n for n in self._client.top_level() if n.startswith(UNFINISHED_PREFIX)]
            for parent in _FOLDERS_OF_FOLDERS:
                children = _by_child(self._files(self._view, parent))
                leftovers += [f"{parent}/{c}" for c in children if _UNFINISHED in children[c]]
            for name in leftovers:
                self.delete(name)
            yield

    # The log

    @cached_property
    def _log(self) -> "_Log":
        return _Log(self._client)

    @property
    def log_path(self) -> Path:
        return self._log.path

    def save_log(self) -> None:
        with best_effort():
            self._log.upload()


def _is_file(name: str) -> bool:
    """Telling by the name saves a request. No folder of a model or a victim has a dot in its."""
    return "." in name.rpartition("/")[2]


def _by_child(files: dict[str, FileInfo]) -> dict[str, dict[str, FileInfo]]:
    """Split a listing by the first part of its names."""
    children: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for name, info in files.items():
        child, _, rest = name.partition("/")
        children[child][rest] = info
    return dict(children)


class _Log:
    """Objects cannot be appended to, so each process uploads a log of its own, in parts."""

    def __init__(self, client: Client) -> None:
        self._client, self.path = client, temporary_path()
        self.path.touch()
        started = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self._name = f"logs/{started}-{socket.gethostname()}-{os.getpid()}"
        self._part, self._part_start, self._uploaded = 1, 0, 0
        self._guard = threading.Lock()
        self._uploads = ExitStack()
        self._uploads.enter_context(repeated(self.upload, _SECONDS_BETWEEN_LOG_UPLOADS))

    def upload(self, even_if_unchanged: bool = False) -> None:
        # The user may have cleared the cache.
        with self._guard, suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._part_start)
            content = file.read()
            if even_if_unchanged or file.tell() > self._uploaded:
                self._client.write(f"{self._name}-{self._part:03}.log", content)
                self._uploaded = file.tell()
            if len(content) >= _LOG_PART_BYTES:
                self._part, self._part_start = self._part + 1, self._uploaded
