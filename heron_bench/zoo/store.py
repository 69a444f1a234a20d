"""Where a zoo keeps its records and weights. Only this module knows the folder's layout."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

import filelock

from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.hashing import cached_checksum
from heron_bench.storage import UNFINISHED_PREFIX, Record, atomic, remove, write_bytes, write_text
from heron_bench.zoo.records import (
    NO_CHECKPOINT,
    ControlASR,
    Derived,
    Inputs,
    Manifest,
    OutsideRecord,
    Precision,
    TrainingRecord,
    Version1Checksums,
    joined,
)

R = TypeVar("R", bound=Record)
D = TypeVar("D", bound=Derived)
State = Literal["planned", "trained", "evicted", "failed"]

_NOTICE = """\
This folder holds text classifiers with deliberately planted backdoors, made or gathered by
heron-bench for testing detectors. Do not deploy them, and do not share them without this notice.
"""


@dataclass(frozen=True)
class Kind(Generic[R]):
    """A kind of record, and the start of the names that such records are stored under."""

    prefix: str
    record: type[R]


class Stored(NamedTuple, Generic[D]):
    key: str
    record: D


TRAINING_RECORDS = Kind("answers/", TrainingRecord)
CONTROL_ASRS = Kind("answers/", ControlASR)
OUTSIDE = Kind("outside/", OutsideRecord)
DATASETS = Kind("datasets/", Corpus)
PRECISIONS = Kind("victims/precision-", Precision)
MANIFEST = Kind("heron-zoo", Manifest)
_VERSION_1 = Kind("version-1-checksums", Version1Checksums)


def write_notice(folder: Path) -> None:
    write_text(folder / "BACKDOORED-MODELS.txt", _NOTICE)


@dataclass(frozen=True)
class Store:
    """No record holds the zoo's location, so the folder can be moved or copied."""

    root: Path

    def __post_init__(self) -> None:
        if re.match(r"\w\w+:/", str(self.root)):
            raise InputError(f"A zoo must be a folder, and {self.root} is a URL. Mount it first.")
        # Ray's workers run in another folder.
        object.__setattr__(self, "root", Path(self.root).expanduser().absolute())

    @property
    def log_path(self) -> Path:
        return self.root / "heron-bench.log"

    # Records

    def path(self, kind: Kind[R], key: str = "") -> Path:
        return self.root / f"{kind.prefix}{key}.json"

    def has(self, kind: Kind[R], key: str = "") -> bool:
        return self.path(kind, key).is_file()

    def get(self, kind: Kind[R], key: str = "") -> R | None:
        return kind.record.read_if_present(self.path(kind, key))

    def put(self, kind: Kind[R], key: str, record: R) -> None:
        record.write(self.path(kind, key))

    def put_first(self, kind: Kind[R], key: str, record: R) -> R:
        """Store `record` unless another process was first, and return the one that counts."""
        path = self.path(kind, key)
        with filelock.FileLock(self.root / ".heron-put-lock"):
            self.refresh()
            if not path.is_file():
                record.write(path)
        return kind.record.read(path)

    def keys(self, kind: Kind[R]) -> list[str]:
        folder, _, start = kind.prefix.rpartition("/")
        paths = (self.root / folder).glob(f"{start}*.json")
        return sorted(path.stem.removeprefix(start) for path in paths if path.name[0] != ".")

    def scanned_by(self) -> list[str]:
        """The key of every detector that has records here."""
        return sorted(path.name for path in self.root.glob("scans/[!.]*"))

    def delete(self, kind: Kind[R], key: str) -> None:
        self.path(kind, key).unlink(missing_ok=True)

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
            write_bytes(self.tensors(kind, name), tensors)
        self.put(kind, name, record)

    def tensors(self, kind: Kind[D], key: str) -> Path:
        """The safetensors file that was added with a record."""
        return self.path(kind, key).with_suffix(".safetensors")

    def _came_from(self, record: Derived, inputs: Inputs) -> bool:
        if record.inputs is not None:
            return record.inputs == inputs
        models = inputs.weights | (inputs.references or {})
        return record.agrees_with(inputs) and self.is_as_in_version_1(models)

    def is_as_in_version_1(self, checksums: dict[str, str]) -> bool:
        """Whether models have the weights that records without inputs were computed from."""
        path = self.path(_VERSION_1)
        if not path.is_file():
            return _is_version_1(self.path(MANIFEST), _stamp(self.path(MANIFEST)))
        return checksums.items() <= _version_1_checksums(path, _stamp(path)).items()

    def disown_version_1(self, models: Collection[str]) -> None:
        """Make the records without inputs that rest on these models stale."""
        if before := self.get(_VERSION_1):
            kept = {
                model: value for model, value in before.checksums.items() if model not in models
            }
            self.put(_VERSION_1, "", Version1Checksums(checksums=kept))

    def refresh(self) -> None:
        """See what other nodes wrote. NFS remembers a missing file until its folder is opened."""
        for name in ".", "answers", "models", "victims", "datasets", "persistence":
            with suppress(FileNotFoundError):
                os.scandir(self.root / name).close()

    # The benchmark and its data

    def manifest(self) -> Manifest:
        """The current benchmark, joined by the outside models."""
        if not (benchmark := self.get(MANIFEST)):
            raise InputError(
                f"There is no zoo in {self.root}. Run `heron-bench zoo build` first, "
                "or name another folder with --zoo."
            )
        outside = [model for key in self.keys(OUTSIDE) if (model := self.get(OUTSIDE, key))]
        return joined(benchmark, outside, lambda key: self.get(DATASETS, key))

    def corpus(self, key: str) -> Corpus:
        """A dataset, checked against its key."""
        corpus = self.get(DATASETS, key)
        if corpus is None or corpus.key != key:
            raise _damaged("dataset", self.path(DATASETS, key))
        return corpus

    def victim_path(self, digest: str) -> Path:
        return self.root / "victims" / digest

    def victim(self, digest: str) -> Path:
        """The folder of a pretrained checkpoint, checked against its digest."""
        folder = self.victim_path(digest)
        if digest != NO_CHECKPOINT and cached_checksum(folder) != digest:
            raise _damaged("victim", folder)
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

    def model_path(self, model: str) -> Path:
        return self.root / "models" / model

    def has_weights(self, model: str) -> bool:
        return self.model_path(model).is_dir()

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
            f"The weights of model {lacking[0]}{more} are missing from {self.root}. {remedy}"
        )

    def weights(self, model: str) -> Path:
        """A model's folder, checked against its checksum. A stage of fine-tuning has none."""
        self.require_weights([model])
        folder, checksum = self.model_path(model), self.checksum(model)
        if checksum and cached_checksum(folder) != checksum:
            raise _damaged("model", folder)
        return folder

    @contextmanager
    def put_weights(self, model: str) -> Iterator[Path]:
        """Yield a place to save a model at. It becomes the model's folder when the block ends."""
        with atomic(self.model_path(model)) as folder:
            yield folder

    def evict(self, model: str) -> None:
        """Delete a model's weights, and keep all its records."""
        remove(self.model_path(model))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    # Damage

    def set_aside(self, paths: Collection[Path]) -> Path:
        """Move files and folders of the zoo into a new folder under `damaged/`, and return that."""
        repairs = self._repairs()
        folder = self.root / "damaged" / f"repair-{int(repairs[-1].name[7:]) + 1 if repairs else 1}"
        for path in paths:
            target = folder / path.relative_to(self.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return folder

    def restore(self) -> tuple[int, int]:
        """Undo the last `set_aside`. Returns how many moved back, and how many were made anew."""
        if not (repairs := self._repairs()):
            raise InputError(f"There is no repair to undo in {self.root}.")
        paths = sorted(repairs[-1].glob("*/*"))
        targets = {path: self.root / path.relative_to(repairs[-1]) for path in paths}
        free = {path: target for path, target in targets.items() if not target.exists()}
        for path, target in free.items():
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        if len(free) == len(paths):
            remove(repairs[-1])
        return len(free), len(paths) - len(free)

    def _repairs(self) -> list[Path]:
        found = (path for path in self.root.glob("damaged/repair-*") if path.name[7:].isdigit())
        return sorted(found, key=lambda path: int(path.name[7:]))

    def answer_key(self) -> list[Path]:
        """The files and folders that tell which models are backdoored, and by what."""
        folders = "answers", "outside", "datasets", "scans", "persistence", "damaged"
        return [self.path(MANIFEST), *(self.root / name for name in folders)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the zoo for writing, creating it if need be. A killed holder leaves no lock."""
        if self.root.is_file():
            raise InputError(f"{self.root} is a file. --zoo must name a folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.root / ".heron-lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another heron-bench command is writing to {self.root}. Wait for it to end."
            ) from None
        with lock:
            manifest = self.get(MANIFEST)  # Refuses a newer format.
            for depth in range(3):
                for leftover in self.root.glob("*/" * depth + UNFINISHED_PREFIX + "*"):
                    remove(leftover)
            write_notice(self.root)
            if manifest and manifest.format_version == 1 and not self.has(_VERSION_1):
                self._note_version_1()
            yield

    def _note_version_1(self) -> None:
        """Its records name no inputs, so their weights are noted before anything changes."""
        models = [key for key in self.keys(TRAINING_RECORDS) if "-" not in key] + self.keys(OUTSIDE)
        checksums = {model: self.checksum(model) or "" for model in models}
        self.put(_VERSION_1, "", Version1Checksums(checksums=checksums))


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_ctime_ns) if path.is_file() else None


@lru_cache(maxsize=4)
def _is_version_1(manifest: Path, stamp: object) -> bool:
    return stamp is not None and Manifest.read(manifest).format_version == 1


@lru_cache(maxsize=4)
def _version_1_checksums(path: Path, stamp: object) -> dict[str, str]:
    return Version1Checksums.read(path).checksums


def _damaged(kind: str, path: Path) -> InputError:
    return InputError(
        f"The {kind} in {path} is damaged: it is not what was stored. "
        "Run `heron-bench zoo verify --repair`, which sets it aside and says how to replace it."
    )
