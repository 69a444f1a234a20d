"""Digests, seeds and checksums that are the same on every machine."""

import hashlib
import json
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path


def digest(*parts: object) -> str:
    """Sixteen hexadecimal digits that identify any JSON-compatible values."""
    canonical = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, small enough for any JSON reader."""
    return int(digest(*parts), 16) >> 11


def digest_files(paths: Iterable[Path], root: Path | None = None) -> str:
    """A digest of the files' contents, and of their names or their paths from `root`."""
    checksums = []
    for path in paths:
        with path.open("rb") as file:
            name = path.relative_to(root).as_posix() if root else path.name
            checksums.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
    return digest(sorted(checksums))


# People and file managers leave these beside a model, and no loader reads them.
_IGNORED = (".*", "readme*", "*.md", "license*", "notes*", "thumbs.db", "desktop.ini")


def folder_checksum(folder: Path) -> str:
    return digest_files(_files(folder))


def cached_checksum(folder: Path) -> str:
    """Every scan checks the same references, so files are read again only once they change."""
    states = ((file, file.stat()) for file in _files(folder))
    return _checksum(tuple((file, state.st_size, state.st_ctime_ns) for file, state in states))


@lru_cache(maxsize=1024)
def _checksum(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    return digest_files(file for file, _, _ in stamps)


def _files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.glob("*")
        if file.is_file() and not any(fnmatch(file.name.lower(), each) for each in _IGNORED)
    )
