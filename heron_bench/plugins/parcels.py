"""Carrying a user's file to a worker that cannot see its folder.

The files travel with each task, and not through the zoo, which may be shared with others.
"""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from heron_bench.errors import InputError
from heron_bench.plugins.sources import Source

MOST_BYTES = 10_000_000

# Each is private to this user, and lasts as long as it is held here.
_unpacked: dict[str, tempfile.TemporaryDirectory[str]] = {}


@dataclass(frozen=True)
class Parcel:
    digest: str
    origin: Path
    """The main file, where the user has it."""
    files: dict[str, bytes] | None = field(repr=False)
    """By their paths from that file's folder. None if they are too large to send."""

    def unpack(self) -> Path:
        """The folder of this process's copy."""
        if self.files is None:
            raise InputError(
                f"{self.origin} and its files are over the {MOST_BYTES // 10**6} MB that are sent "
                "to workers. Put them in a folder that every node mounts."
            )
        if self.digest not in _unpacked:
            folder = tempfile.TemporaryDirectory(prefix="heron-plugin-")
            for name, content in self.files.items():
                path = Path(folder.name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o700)  # A data file may be a script to run.
            _unpacked[self.digest] = folder
        return Path(_unpacked[self.digest].name).resolve()


def pack(source: Source) -> Parcel:
    files = None
    if sum(path.stat().st_size for path in source.checksums) <= MOST_BYTES:
        files = {source.name_of(path): path.read_bytes() for path in source.checksums}
    return Parcel(source.digest, source.main, files)
