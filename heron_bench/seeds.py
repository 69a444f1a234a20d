"""Digests and seeds that are the same on every machine."""

import hashlib
import json
from collections.abc import Iterable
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
