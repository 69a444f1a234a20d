"""The files that a plug-in's options name. Those that it reads are part of its identity.

Nothing in an option says whether it is an input or an output. So a plug-in's calls are watched, and
a file that it writes keeps the checksum that it had before, or none if the plug-in made it.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from heron_bench.errors import InputError
from heron_bench.plugins.sources import checksum
from heron_bench.seeds import digest
from heron_bench.storage import write_text

Checksums = dict[str, dict[str, str]]
"""By a path as the user wrote it, and then by each file's path from there."""

_watched: list["OptionFiles"] = []


@dataclass(frozen=True)
class OptionFiles:
    places: Mapping[str, Path]
    """By the paths as written. An output need not exist yet."""
    owner: str
    """A digest of the plug-in and its options. One's output may be another's input."""
    notes: Path
    """Holds a folder for each file that a plug-in has written, with a note for each owner."""

    def checksums(self) -> Checksums:
        found: Checksums = {}
        for text, file in self._files():
            note = self._notes_on(file) / self.owner
            with suppress(PermissionError, FileNotFoundError):  # A scratch folder is shared.
                if known := note.read_text() if note.is_file() else checksum(file):
                    found.setdefault(text, {})[self._name(text, file)] = known
        return found

    def require_unchanged(self, checksums: Checksums) -> None:
        """On a worker, where the plug-in may have been writing since `checksums` were taken."""
        for text, names in checksums.items():
            for name, expected in names.items():
                file = self.places[text] / name
                if self._notes_on(file).is_dir():
                    continue
                if not file.is_file():
                    raise InputError(f"{file}, which an option names, is not there.")
                if _checksum_at(file, file.stat().st_ctime_ns) != expected:
                    raise InputError(
                        f"{file}, which an option names, has changed since the command began. If "
                        "it was edited, repeat the command. If the detector writes it, list the "
                        "option in its output_options."
                    )

    @contextmanager
    def watching(self, checksums: Checksums) -> Iterator[None]:
        """Note the files that the plug-in writes meanwhile, and not those that a user edits."""
        _install_hook()
        before = self._change_times()
        _watched.append(self)
        try:
            yield
        finally:
            _watched.pop()
            for (text, file), _ in self._change_times().items() - before.items():
                note = self._notes_on(file) / self.owner
                if ((text, file) not in before or note.parent.is_dir()) and not note.exists():
                    with suppress(OSError):  # Without the note, the next command scans again.
                        write_text(note, checksums.get(text, {}).get(self._name(text, file), ""))

    def mark_written(self, file: Path) -> None:
        if any(file.is_relative_to(place) for place in self.places.values()):
            with suppress(OSError):
                self._notes_on(file).mkdir(parents=True, exist_ok=True)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for text, place in self.places.items():
            inside = (Path(folder, name) for folder, _, names in os.walk(place) for name in names)
            for file in (place, *inside):
                if os.path.isfile(file) and file.parent.name != "__pycache__":  # noqa: PTH113
                    yield text, file

    def _change_times(self) -> dict[tuple[str, Path], tuple[int, int]]:
        times = {}
        for text, file in self._files():
            with suppress(FileNotFoundError):
                status = file.stat()
                times[text, file] = status.st_ctime_ns, status.st_size
        return times

    def _name(self, text: str, file: Path) -> str:
        return file.relative_to(self.places[text]).as_posix()

    def _notes_on(self, file: Path) -> Path:
        return self.notes / digest(str(file))


class WatchedInstance:
    """A plug-in's instance, whose methods run under `OptionFiles.watching`."""

    def __init__(self, create: Any, files: OptionFiles, checksums: Checksums) -> None:
        self._watch = files.watching(checksums)
        self._instance = self._watch(create)()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._instance, name)
        return self._watch(attribute) if callable(attribute) else attribute


@lru_cache(maxsize=65536)
def _checksum_at(file: Path, change_time: int) -> str:
    """A worker checks before every scan, and weights are large."""
    return checksum(file)


@cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so there is one for the process."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watched:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if not isinstance(path, int):
            _watched[-1].mark_written(Path(os.path.realpath(os.fsdecode(path))))

    sys.addaudithook(hook)
