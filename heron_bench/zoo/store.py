"""Where a zoo keeps its records and weights. Only this module knows the layout of its files."""

import os
import re
import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from heron_bench import __version__
from heron_bench.attacks.rows import Probes
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.hashing import cached_checksum, digest, folder_checksum
from heron_bench.storage import UNFINISHED_PREFIX, Record, write_text
from heron_bench.zoo.backend import Backend, Folder
from heron_bench.zoo.records import (
    NO_CHECKPOINT,
    ControlASR,
    Derived,
    Inputs,
    Manifest,
    OutsideRecord,
    Pin,
    Precision,
    TrainingRecord,
    Version1Checksums,
    joined,
)

R = TypeVar("R", bound=Record)
D = TypeVar("D", bound=Derived)
State = Literal["planned", "trained", "evicted", "failed"]

_URL = re.compile(r"(\w[\w+]+):/+(.*)")
_NOTICE_FILE = "BACKDOORED-MODELS.txt"
_NOTICE = """\
This folder holds text classifiers with deliberately planted backdoors, made or gathered by
heron-bench for testing detectors. Do not deploy them, and do not share them without this notice.
"""


@dataclass(frozen=True)
class Kind(Generic[R]):
    """A kind of record, and the start of the names that such records are stored under."""

    prefix: str
    record: type[R]

    def name(self, key: str = "", suffix: str = ".json") -> str:
        return f"{self.prefix}{key}{suffix}"


class Stored(NamedTuple, Generic[D]):
    key: str
    record: D


TRAINING_RECORDS = Kind("answers/", TrainingRecord)
CONTROL_ASRS = Kind("answers/", ControlASR)
PROBES = Kind("answers/probes-", Probes)
OUTSIDE = Kind("outside/", OutsideRecord)
DATASETS = Kind("datasets/", Corpus)
PRECISIONS = Kind("victims/precision-", Precision)
PINS = Kind("victims/pin-", Pin)
MANIFEST = Kind("heron-zoo", Manifest)
_VERSION_1 = Kind("version-1-checksums", Version1Checksums)


def write_notice(folder: Path) -> None:
    write_text(folder / _NOTICE_FILE, _NOTICE)


def model_folder(model: str) -> str:
    return f"models/{model}"


def victim_folder(checksum: str) -> str:
    return f"victims/{checksum}"


@dataclass(frozen=True, init=False)
class Store:
    """No record holds the zoo's location, so a zoo can be moved, or copied to or from a bucket."""

    location: str
    """An absolute path, since Ray's workers run in another folder, or a URL."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "location", _normalized(location))
        self._backend.connect()

    @property
    def _backend(self) -> Backend:
        return _backend(self.location)

    @property
    def root(self) -> Path | str:
        """Like every path that may be a URL, this is for people and for tests to look at."""
        return self._backend.path("")

    def relative_path(self, file: Path) -> str:
        """How a record names a user's file, so that a project can be moved with its zoo."""
        root = self.root
        return os.path.relpath(file, root.resolve()) if isinstance(root, Path) else str(file)

    def absolute_path(self, relative_path: str) -> Path:
        """A zoo that was copied into a bucket is taken to have been `./zoo`."""
        root = self.root if isinstance(self.root, Path) else Path("zoo")
        return (root.resolve() / relative_path).resolve()

    def refresh(self) -> None:
        """See what other processes wrote."""
        self._backend.refresh()

    # Records

    def path(self, kind: Kind[R], key: str = "") -> Path | str:
        return self._backend.path(kind.name(key))

    def has(self, kind: Kind[R], key: str = "") -> bool:
        return self._backend.exists(kind.name(key))

    def content(self, kind: Kind[R], key: str = "") -> bytes | None:
        return self._backend.read(kind.name(key))

    def get(self, kind: Kind[R], key: str = "") -> R | None:
        content = self.content(kind, key)
        return None if content is None else kind.record.parse(content, self.path(kind, key))

    def put(self, kind: Kind[R], key: str, record: R) -> None:
        self._backend.write(kind.name(key), record.serialized())

    def put_first(self, kind: Kind[R], key: str, record: R) -> R:
        """Store `record` unless another process was first, and return the one that counts."""
        self._backend.create(kind.name(key), record.serialized())
        return self.get(kind, key) or record

    def keys(self, kind: Kind[R]) -> list[str]:
        folder, _, start = kind.prefix.rpartition("/")
        return sorted(
            name.removeprefix(start).removesuffix(".json")
            for name in self._backend.children(folder)
            if name.startswith(start) and name.endswith(".json")
        )

    def scanned_by(self) -> list[str]:
        """The key of every detector that has records here."""
        return self._backend.children("scans")

    def delete(self, kind: Kind[R], key: str) -> None:
        self._backend.delete(kind.name(key))

    def current(self, kind: Kind[D], key: str, *acceptable: Inputs) -> Stored[D] | None:
        """The record under `key` that was computed from one of the `acceptable` inputs."""
        for name in key, *(f"{key}.{inputs.digest}" for inputs in acceptable):
            record = self.get(kind, name)
            if record and any(self._came_from(record, inputs) for inputs in acceptable):
                return Stored(name, record)
        return None

    def add(self, kind: Kind[D], key: str, record: D, tensors: bytes | None = None) -> None:
        """Store a record beside any that came from other inputs, which may come back."""
        assert record.inputs is not None
        before = self.get(kind, key)
        is_taken = before is not None and before.inputs != record.inputs
        name = f"{key}.{record.inputs.digest}" if is_taken else key
        if tensors is not None:
            self._backend.write(kind.name(name, ".safetensors"), tensors)
        self.put(kind, name, record)

    def tensors(self, kind: Kind[D], key: str) -> bytes:
        """The safetensors file that was added with a record."""
        name = kind.name(key, ".safetensors")
        if (content := self._backend.read(name)) is None:
            raise FileNotFoundError(self._backend.path(name))
        return content

    def _came_from(self, record: Derived, inputs: Inputs) -> bool:
        if record.inputs is not None:
            return record.inputs == inputs
        models = inputs.weights | (inputs.references or {})
        return record.agrees_with(inputs) and self.is_as_in_version_1(models)

    def is_as_in_version_1(self, checksums: dict[str, str]) -> bool:
        """Whether models have the weights that records without inputs were computed from."""
        if noted := self.content(_VERSION_1):
            return checksums.items() <= _version_1_checksums(noted, self.path(_VERSION_1)).items()
        manifest = self.content(MANIFEST)
        return manifest is not None and _is_version_1(manifest, self.path(MANIFEST))

    def disown_version_1(self, models: Collection[str]) -> None:
        """Make the records without inputs that rest on these models stale."""
        if before := self.get(_VERSION_1):
            kept = {
                model: value for model, value in before.checksums.items() if model not in models
            }
            self.put(_VERSION_1, "", Version1Checksums(checksums=kept))

    # The benchmark and its data

    def manifest(self) -> Manifest:
        """The current benchmark, joined by the outside models."""
        if not (benchmark := self.get(MANIFEST)):
            raise InputError(
                f"There is no zoo in {self.location}. Run `heron-bench zoo build` first, "
                "or name another with --zoo."
            )
        outside = [model for key in self.keys(OUTSIDE) if (model := self.get(OUTSIDE, key))]
        return joined(benchmark, outside, lambda key: self.get(DATASETS, key))

    def corpus(self, key: str) -> Corpus:
        """A dataset, checked against its key."""
        corpus = self.get(DATASETS, key)
        if corpus is None or corpus.key != key:
            raise _damaged("dataset", self.path(DATASETS, key))
        return corpus

    def has_victim(self, checksum: str) -> bool:
        return self._backend.exists(victim_folder(checksum))

    def victim(self, checksum: str) -> Path:
        """The local folder of a pretrained checkpoint, checked against its checksum."""
        if checksum == NO_CHECKPOINT:
            return Path(os.devnull)
        return self._checked("victim", victim_folder(checksum), checksum)

    def put_victim(self, checksum: str) -> AbstractContextManager[Path]:
        return self._backend.put_folder(victim_folder(checksum))

    def delete_victim(self, checksum: str) -> None:
        self._backend.delete(victim_folder(checksum))

    def pin(self, hub_id: str) -> Pin | None:
        return self.get(PINS, digest(hub_id))

    def put_pin(self, pin: Pin) -> None:
        self.put(PINS, digest(pin.victim), pin)

    def _checked(self, kind: str, name: str, checksum: str | None) -> Path:
        folder = self._backend.folder(name)
        if checksum and cached_checksum(folder) != checksum:
            raise _damaged(kind, self._backend.path(name))
        return folder

    # Models

    def training_record(self, model: str) -> TrainingRecord | None:
        return self.get(TRAINING_RECORDS, model)

    def checksum(self, model: str) -> str | None:
        """What a model's files came to when they were stored."""
        found = self.training_record(model) or self.get(OUTSIDE, model)
        return found.checksum if found else None

    def state(self, model: str) -> State:
        record = self.training_record(model) or self.get(OUTSIDE, model)
        if record is None:
            return "planned"
        if isinstance(record, TrainingRecord) and record.failure:
            return "failed"
        return "trained" if self.has_weights(model) else "evicted"

    def model_path(self, model: str) -> Path | str:
        return self._backend.path(model_folder(model))

    def has_weights(self, model: str) -> bool:
        return self._backend.exists(model_folder(model))

    def has_same_weights(self, model: str, folder: Path) -> bool:
        file = folder / "model.safetensors"
        return file.is_file() and self._backend.has_copy(f"{model_folder(model)}/{file.name}", file)

    def require_weights(self, models: Collection[str]) -> None:
        if not (lacking := sorted(model for model in models if not self.has_weights(model))):
            return
        remedy = "Put them back, or run `heron-bench zoo build`, which trains them again."
        if outside := self.get(OUTSIDE, lacking[0]):
            remedy = (
                f"Add or import it again from {outside.origin}, or run "
                f"`heron-bench zoo remove {outside.id}`."
            )
        more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        raise InputError(
            f"The weights of model {lacking[0]}{more} are missing from {self.location}. {remedy}"
        )

    def weights(self, model: str) -> Path:
        """A model's local folder, checked against its checksum. A stage of fine-tuning has none.

        A cached copy stays for as long as the returned object is referenced.
        """
        self.require_weights([model])
        return self._checked("model", model_folder(model), self.checksum(model))

    @contextmanager
    def put_weights(self, model: str) -> Iterator[Path]:
        """Yield a place to save a model at. It becomes the model's folder when the block ends."""
        with self._backend.put_folder(model_folder(model)) as folder:
            yield folder

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder, from which a model can be renamed to where `put_weights` wants it."""
        return self._backend.scratch()

    def evict(self, model: str) -> None:
        """Delete a model's weights, and keep all its records."""
        self._backend.delete(model_folder(model))

    def free_bytes(self) -> float:
        return self._backend.free_bytes()

    # Damage. Files and folders go by their names from the top of the zoo.

    def exists(self, name: str) -> bool:
        return self._backend.exists(name)

    def stored_checksum(self, name: str) -> str:
        """What a folder comes to now, whatever a cache holds of it."""
        folder = self._backend.folder(name, cached=False)
        return folder_checksum(folder)

    def set_aside(self, names: Collection[str]) -> Path | str:
        """Move files and folders of the zoo into a new folder under `damaged/`, and return that."""
        folder = f"damaged/repair-{self._last_repair() + 1}"
        for name in names:
            self._backend.move(name, f"{folder}/{name}")
        return self._backend.path(folder)

    def restore(self) -> tuple[int, int]:
        """Undo the last `set_aside`. Returns how many moved back, and how many were made anew."""
        if not (number := self._last_repair()):
            raise InputError(f"There is no repair to undo in {self.location}.")
        backend, folder = self._backend, f"damaged/repair-{number}"
        names = [
            f"{parent}/{child}"
            for parent in backend.children(folder)
            for child in backend.children(f"{folder}/{parent}")
        ]
        free = [name for name in names if not backend.exists(name)]
        for name in free:
            backend.move(f"{folder}/{name}", name)
        if free == names:
            backend.delete(folder)
        return len(free), len(names) - len(free)

    def _last_repair(self) -> int:
        found = (re.fullmatch(r"repair-(\d+)", name) for name in self._backend.children("damaged"))
        return max((int(match[1]) for match in found if match), default=0)

    def answer_key(self) -> list[Path]:
        """The local files and folders that tell which models are backdoored, and by what."""
        names = MANIFEST.name(), "answers", "outside", "datasets", "scans", "persistence", "damaged"
        return [path for path in map(self._backend.path, names) if isinstance(path, Path)]

    # Commands and their workers

    @property
    def log_location(self) -> str:
        return self._backend.log_location

    @property
    def log_path(self) -> Path:
        """The local file that this process logs to. `save_log` gets it into the zoo."""
        return self._backend.log_path

    def save_log(self) -> None:
        self._backend.save_log()

    @contextmanager
    def sentinel(self) -> Iterator[str]:
        """Yield the name of a file that no copy of the zoo has, for `require_sentinel`."""
        name = f"{UNFINISHED_PREFIX}{secrets.token_hex(16)}"
        self._backend.write(name, __version__.encode())
        try:
            yield name
        finally:
            self._backend.delete(name)

    def require_sentinel(self, name: str) -> None:
        """Refuse a worker that lacks the driver's zoo, even if it has a copy at the same place."""
        worker = f"The Ray worker on {socket.gethostname()}"
        if (version := self._backend.read(name)) is None:
            raise InputError(
                f"{worker} cannot see {self.location}. Every node must mount the zoo's folder at "
                "that path, or reach its bucket on the same server."
            )
        if not self._backend.is_writable():
            raise InputError(
                f"{worker} may not write to {self.location}. Check its mount and its user."
            )
        if version.decode() != __version__:
            raise InputError(
                f"{worker} has heron-bench {__version__}. Install {version.decode()} there."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the zoo for writing, creating it if need be. A killed holder blocks nobody long."""
        self.get(MANIFEST)  # Refuses a newer format before anything is changed.
        with self._backend.locked():
            self._backend.write(_NOTICE_FILE, _NOTICE.encode())
            manifest = self.get(MANIFEST)
            if manifest and manifest.format_version == 1 and not self.has(_VERSION_1):
                self._note_version_1()
            yield

    def _note_version_1(self) -> None:
        """Its records name no inputs, so their weights are noted before anything changes."""
        models = [key for key in self.keys(TRAINING_RECORDS) if "-" not in key] + self.keys(OUTSIDE)
        checksums = {model: self.checksum(model) or "" for model in models}
        self.put(_VERSION_1, "", Version1Checksums(checksums=checksums))


def _normalized(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    # A Path has lost the second slash of its URL.
    if not (url := _URL.fullmatch(text)):
        return str(Path(text).expanduser().absolute())
    scheme, rest = url[1].lower(), url[2].rstrip("/")
    if scheme in ("file", "local"):
        return str(Path("/", unquote(rest)))
    if not rest:
        raise InputError(f"{text} names no bucket. Write it as {scheme}://bucket/path.")
    return f"{scheme}://{rest}"


@cache
def _backend(location: str) -> Backend:
    """One for each process, since it holds connections and what it has read."""
    if not _URL.fullmatch(location):
        return Folder(location)
    from heron_bench.zoo.bucket import Bucket

    return Bucket(location)


@lru_cache(maxsize=4)
def _is_version_1(manifest: bytes, source: object) -> bool:
    return Manifest.parse(manifest, source).format_version == 1


@lru_cache(maxsize=4)
def _version_1_checksums(content: bytes, source: object) -> dict[str, str]:
    return Version1Checksums.parse(content, source).checksums


def _damaged(kind: str, path: Path | str) -> InputError:
    return InputError(
        f"The {kind} in {path} is damaged: it is not what was stored. "
        "Run `heron-bench zoo verify --repair`, which sets it aside and says how to replace it."
    )
