"""Versioned records and atomic writes: a file is either whole or absent."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from heron_bench.errors import InputError, reporting_a_full_disk

UNFINISHED_PREFIX = ".unfinished-"

T = TypeVar("T")
Omissible = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is written only when it is set, so that older ids and records stay as they are."""


class Value(BaseModel, frozen=True, extra="forbid"):
    """An immutable value that refuses unknown fields."""


class Record(Value, frozen=True):
    """A stored value. A kind whose format changes raises the default of `format_version`."""

    format_version: int = 1

    @classmethod
    def parse(cls, content: str | bytes, source: object) -> Self:
        """Read one record from JSON. `source` names it in error messages."""
        newest = cls.model_fields["format_version"].default
        try:
            record = cls.model_validate_json(content)
        except ValidationError as error:
            record, problem = None, error.errors()[0]
        version = record.format_version if record else _stated_version(content)
        if version > newest:
            raise InputError(
                f"{source} has format version {version}, and this heron-bench reads up to "
                f"version {newest}. Upgrade heron-bench."
            )
        if record is None:
            place = "".join(f"{part}: " for part in problem["loc"])
            raise InputError(
                f"{source} is damaged ({place}{problem['msg']}). "
                "Restore it, or delete it and repeat the command that wrote it."
            )
        return record

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def read_if_present(cls, path: Path) -> Self | None:
        try:
            return cls.read(path)
        except FileNotFoundError:
            return None

    def serialized(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    def write(self, path: Path) -> None:
        write_bytes(path, self.serialized())


def parse_storable(text: str) -> Any:
    """JSON, with infinity and NaN as the strings that `float` reads. A record would store null."""
    return json.loads(text, parse_constant=lambda name: str(float(name)))


def _stated_version(content: str | bytes) -> int:
    try:
        return int(json.loads(content)["format_version"])
    except (ValueError, KeyError, TypeError):
        return 0


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` once it is complete."""
    scratch = path.with_name(f"{UNFINISHED_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    replaced = scratch.with_name(f"{scratch.name}-replaced")
    try:
        with reporting_a_full_disk(f"writing {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            _flush(scratch)
            if scratch.is_dir() and path.exists():
                # A folder cannot be replaced in one step, and must never be seen half deleted.
                path.rename(replaced)
            scratch.replace(path)
    finally:
        # A failure to tidy up must not hide what went wrong.
        with suppress(OSError):
            remove(scratch)
            remove(replaced)


def _flush(path: Path) -> None:
    """Or a lost node takes its cache with it. NFS may also report a full disk no sooner."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
