"""Checksums of the folders that hold models."""

from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

from heron_bench.seeds import digest_files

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
