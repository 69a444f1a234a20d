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


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents, wherever they lie."""
    checksums = []
    for path in paths:
        with path.open("rb") as file:
            checksums.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return digest(sorted(checksums))
