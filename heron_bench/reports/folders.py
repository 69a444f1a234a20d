"""Output folders, in which a command replaces only what it wrote itself."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from heron_bench.errors import InputError
from heron_bench.storage import Record, write_bytes

FileName = Annotated[str, StringConstraints(pattern=r"^(figures/)?[\w.-]+$")]


class OutputManifest(Record, frozen=True):
    """The files that a command wrote to a folder."""

    paths: list[FileName]
    """The figures."""
    drawn_from: str | None = None
    checksums: dict[FileName, str] = {}
    outgoing: dict[FileName, str] = {}
    """The checksums of the files that are being replaced, in case the write is interrupted."""


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    manifest_name: str
    """Each command has its own, so that several can share a folder."""

    def check(self, names: Iterable[str]) -> None:
        """Refuse now what `write` would refuse after long work."""
        self._own_files(dict.fromkeys(names))

    def write(self, files: Mapping[str, bytes], drawn_from: str | None = None) -> None:
        """Write `files`, and delete the others that this command wrote before."""
        checksums = {name: _checksum(content) for name, content in files.items()}
        present = self._own_files(checksums)
        figures = [name for name in files if name.endswith(".png")]
        manifest = OutputManifest(paths=figures, drawn_from=drawn_from, checksums=checksums)
        try:
            manifest.model_copy(update={"outgoing": present}).write(self.path / self.manifest_name)
            for name in present.keys() - files.keys():
                (self.path / name).unlink()
            for name, content in files.items():
                if present.get(name) != checksums[name]:
                    write_bytes(self.path / name, content)
            manifest.write(self.path / self.manifest_name)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error}. Choose another folder with --out."
            ) from error

    def holds(self, drawn_from: str) -> bool:
        """Whether a write from that source finished here, and every file is as it was written."""
        manifest = self._manifest()
        return (
            manifest is not None
            and (manifest.drawn_from, manifest.outgoing) == (drawn_from, {})
            and self._present(manifest.checksums) == manifest.checksums
        )

    def _own_files(self, incoming: Mapping[str, str | None]) -> dict[str, str]:
        """The checksums of the files that a write would replace or delete, if it may."""
        manifest = self._manifest()
        known = [incoming, manifest.checksums, manifest.outgoing] if manifest else [incoming]
        names = {name for checksums in known for name in checksums}
        present = self._present(names)
        foreign = {
            name
            for name, checksum in present.items()
            if all(checksum != checksums.get(name) for checksums in known)
        }
        if manifest is None:
            foreign |= self._present([self.manifest_name]).keys()
        folders = {str(Path(name).parent) for name in incoming}
        foreign |= {name for name in folders - {"."} if (self.path / name).is_file()}
        if foreign:
            raise InputError(
                f"{self.path} holds files that this command has no record of writing, or that have "
                f"changed since: {', '.join(sorted(foreign))}. None was replaced. Move them away, "
                "or choose another folder with --out."
            )
        return present

    def _manifest(self) -> OutputManifest | None:
        try:
            return OutputManifest.read(self.path / self.manifest_name)
        except (OSError, InputError):  # A file of that name may be anybody's.
            return None

    def _present(self, names: Iterable[str]) -> dict[str, str]:
        """A link or a folder gets a checksum that no file has."""
        paths = {name: self.path / name for name in names}
        return {
            name: "" if path.is_symlink() or not path.is_file() else _checksum(path.read_bytes())
            for name, path in paths.items()
            if path.is_symlink() or path.exists()
        }


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
