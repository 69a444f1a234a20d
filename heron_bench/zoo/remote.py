"""Requests to an object store through fsspec, and a lease that stands in for a file lock."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
import tenacity

from heron_bench.errors import HarnessError, InputError, positive_setting, require_room
from heron_bench.hashing import digest
from heron_bench.zoo.backend import busy

RETRY_VARIABLE = "HERON_STORE_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 5
# Each file system has its own names for what changes when a file is written again.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created", "size")
_CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
# Or s3fs first asks for the file's size, and the reply cannot tell a missing file from a missing
# bucket, since it has no body.
_ONE_REQUEST = {"max_concurrency": 1}
_LEASES = ".heron-lease"
RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 7

log = logging.getLogger(__name__)
T = TypeVar("T")
_is_patient = ContextVar("is_patient", default=True)


class FileInfo(NamedTuple):
    size: int
    version: str


class Client:
    """Every request may be repeated with no harm, and is repeated until the server is back."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            # Its own cache of listings would hide what other machines write.
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            is_s3 = url.startswith(("s3://", "s3a://"))
            remedy = "In your clone of heron-bench, run `pip install -c constraints.txt '.[s3]'`"
            raise InputError(
                f"{url} needs a package that {socket.gethostname()} lacks. "
                f"{remedy if is_s3 else str(error).rstrip('.')}."
            ) from None
        except ValueError as error:
            raise InputError(f"{url} is no URL that a zoo can have ({error}).") from None

    def connect(self) -> None:
        """With no wait, since a server that has never answered is probably the wrong one."""
        try:
            self._fs.ls(self._root)
        except Exception as error:
            if _code(error) == "NoSuchBucket":
                raise InputError(
                    f"The bucket of {self.url} does not exist. Create it, or check its name."
                ) from None
            if not isinstance(error, FileNotFoundError):
                raise self._refusal(error) or InputError(
                    f"Cannot reach {self.url} ({_cause(error)}). Check the URL and the server's "
                    "address, which for S3 is in AWS_ENDPOINT_URL."
                ) from None

    def files(self, folder: str) -> dict[str, FileInfo]:
        """All the files under a folder, by their names from there."""
        start = self._path(folder) + "/"
        found = self._request(lambda: self._fs.find(start, detail=True)) or {}
        return {
            path.removeprefix(start): FileInfo(info["size"], _version(info))
            for path, info in found.items()
            if path.startswith(start) and not path.endswith("/")
        }

    def top_level(self) -> list[str]:
        paths = self._request(lambda: self._fs.ls(self._root, detail=False)) or []
        return [path.rpartition("/")[2] for path in paths]

    def read(self, name: str, start: int | None = None) -> bytes | None:
        return self._request(
            lambda: self._fs.cat_file(self._path(name), start=start, **_ONE_REQUEST)
        )

    def read_many(self, names: Iterable[str]) -> dict[str, bytes]:
        """Concurrently. Files that could not be read are left out."""
        paths = {self._path(name): name for name in names}
        if not paths:
            return {}
        found = self._request(lambda: self._fs.cat([*paths], on_error="return", **_ONE_REQUEST))
        return {paths[path]: body for path, body in (found or {}).items() if type(body) is bytes}

    def write(self, name: str, content: bytes) -> None:
        self._request(lambda: self._fs.pipe_file(self._parented(name), content), writes=True)

    def create(self, name: str, content: bytes) -> bytes | None:
        """Write a file unless it exists, and return what it holds now."""

        def attempt() -> None:
            try:
                self._fs.pipe_file(self._parented(name), content, mode="create")
            except OSError as error:
                if not (isinstance(error, FileExistsError) or _code(error) == "PreconditionFailed"):
                    raise

        self._request(attempt, writes=True)
        return self.read(name)

    def upload(self, file: Path, name: str) -> None:
        self._request(lambda: self._fs.put_file(str(file), self._parented(name)), writes=True)

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._request(lambda: self._fs.get_file(self._path(name), str(file)))
        if not file.is_file():
            raise HarnessError(f"{self.url}/{name} was deleted meanwhile. Repeat the command.")

    def copy(self, name: str, target: str) -> None:
        """The file must exist, so a server that denies it is asked again."""
        source = self._path(name)
        self._request(lambda: self._fs.cp_file(source, self._parented(target)), writes=True)

    def delete(self, name: str) -> None:
        self._request(lambda: self._fs.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _parented(self, name: str) -> str:
        # Object stores have no folders, and would take this for a request to create the bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    def _request(self, call: Callable[[], T], writes: bool = False) -> T | None:
        """Returns None if there is no such file."""

        def attempt() -> T | None:
            try:
                return call()
            except Exception as error:
                # A server that is starting may not have found its buckets yet.
                is_missing = isinstance(error, FileNotFoundError) and _code(error) != "NoSuchBucket"
                if is_missing and not writes:
                    return None
                require_room(error, f"copying files of {self.url}")
                if refusal := self._refusal(error):
                    raise refusal from None
                log.info("A request to %s failed: %s", self.url, _cause(error))
                raise _Unanswered(_cause(error)) from error

        seconds = positive_setting(RETRY_VARIABLE, "seconds") or _DEFAULT_RETRY_SECONDS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Unanswered),
            wait=tenacity.wait_random_exponential(0.2, _LONGEST_PAUSE_SECONDS),
            stop=tenacity.stop_after_delay(seconds if _is_patient.get() else 0),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _Unanswered as error:
            raise HarnessError(
                f"{self.url} has not answered {socket.gethostname()} for {seconds:g} s ({error}). "
                f"Finished work is kept. Repeat the command, or raise {RETRY_VARIABLE}."
            ) from None

    def _refusal(self, error: Exception) -> InputError | None:
        if not (isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERRORS):
            return None
        return InputError(
            f"{socket.gethostname()} was refused access to {self.url} ({_cause(error)}). Check its "
            "credentials, which for S3 are in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a "
            "profile or a role. They must allow listing, reading, writing and deleting."
        )


class _Unanswered(Exception):
    """A request failed in a way that may pass."""


def _code(error: BaseException) -> str | None:
    """S3's name for an error, which s3fs has turned into one of Python's."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _version(info: dict[str, Any]) -> str:
    return digest([str(info.get(field)) for field in _VERSION_FIELDS])


@contextmanager
def best_effort() -> Iterator[None]:
    """Give the block up at the first request that fails."""
    token = _is_patient.set(False)
    try:
        with suppress(HarnessError, InputError):
            yield
    finally:
        _is_patient.reset(token)


@contextmanager
def repeated(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` in the background, every few seconds, for as long as the block lasts."""
    stopped = threading.Event()

    def loop() -> None:
        while not stopped.wait(seconds):
            with best_effort():
                action()

    threading.Thread(target=loop, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


class Lease:
    """The right to write to a zoo, which its holder keeps by rewriting a file.

    The files are numbered, and the highest counts. A later command that sees it stay unchanged
    creates the next, which only one can do. So no two clocks have to agree.
    """

    def __init__(self, client: Client) -> None:
        self._client, self._holder = client, secrets.token_hex(16)
        self._guard = threading.Lock()
        self._number, self._renewed = 0, 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        try:
            with repeated(self._renew, RENEWAL_SECONDS):
                yield
        finally:
            self._release()

    def require(self) -> None:
        """Raise if another command took over, as it may while this one is suspended or cut off."""
        # Unlike the monotonic clock, this one goes on while a laptop sleeps.
        if abs(time.time() - self._renewed) > RENEWAL_SECONDS * _MISSED_RENEWALS / 2:
            self._renew()

    def _acquire(self) -> None:
        number, content = seen = self._current()
        if content is not None:
            for missed in range(_MISSED_RENEWALS):
                if missed == 2:
                    log.warning("Waiting for a killed command's lease on the zoo to run out.")
                time.sleep(RENEWAL_SECONDS)
                number, content = self._current()
                if content is None:
                    break
                if (number, content) != seen:
                    raise busy(self._client.url)
        own = self._content()
        if self._client.create(f"{_LEASES}/{number + 1}", own) != own:
            raise busy(self._client.url)
        self._number, self._renewed = number + 1, time.time()
        for name in self._client.files(_LEASES).keys() - {str(self._number)}:
            self._client.delete(f"{_LEASES}/{name}")

    def _renew(self) -> None:
        with self._guard:
            if not self._is_own():
                raise HarnessError(
                    f"Another command took over {self._client.url} while this one was suspended or "
                    "cut off. Finished work is kept."
                )
            self._client.write(f"{_LEASES}/{self._number}", self._content())
            self._renewed = time.time()

    def _release(self) -> None:
        # If the server is away, the lease runs out by itself.
        with self._guard, best_effort():
            if self._is_own():
                self._client.delete(f"{_LEASES}/{self._number}")

    def _is_own(self) -> bool:
        number, content = self._current()
        return number == self._number and (content or b"").startswith(self._holder.encode())

    def _current(self) -> tuple[int, bytes | None]:
        number = max(map(int, self._client.files(_LEASES)), default=0)
        return number, self._client.read(f"{_LEASES}/{number}") if number else None

    def _content(self) -> bytes:
        return f"{self._holder} {socket.gethostname()} {time.time_ns()}\n".encode()
