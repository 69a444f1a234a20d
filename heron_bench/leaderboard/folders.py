"""Output folders, in which a command replaces only what it wrote itself."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from heron_bench import __version__
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.records import MODELS, SCANS, STUDY, render_records
from heron_bench.storage import Record, write_bytes

RECEIPT = "figures.json"
"""A leaderboard's."""

FileName = Annotated[str, StringConstraints(pattern=r"^(figures/)?[\w.-]+$")]


class OutputManifest(Record, frozen=True):
    paths: list[FileName]
    """The figures."""
    drawn_from: str | None = None
    checksums: dict[FileName, str] = {}
    outgoing: dict[FileName, str] = {}
    """The checksums of the files that are being replaced, in case the write is interrupted."""


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    receipt_name: str = RECEIPT
    """Each command has its own, so that several can share a folder."""

    def check(self, names: Iterable[str]) -> None:
        """Refuse now what `write` would refuse after long work."""
        self._own_files(dict.fromkeys(names))

    def write(self, files: Mapping[str, bytes], drawn_from: str | None = None) -> None:
        """Write `files`, and delete the others that this command wrote before."""
        checksums = {name: _checksum(content) for name, content in files.items()}
        present = self._own_files(checksums)
        figures = [name for name in files if name.endswith(".png")]
        receipt = OutputManifest(paths=figures, drawn_from=drawn_from, checksums=checksums)
        try:
            receipt.model_copy(update={"outgoing": present}).write(self.path / self.receipt_name)
            for name in present.keys() - files.keys():
                (self.path / name).unlink()
            for name, content in files.items():
                if present.get(name) != checksums[name]:
                    write_bytes(self.path / name, content)
            receipt.write(self.path / self.receipt_name)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error}. Choose another folder with --out."
            ) from error

    def holds(self, drawn_from: str) -> bool:
        """Whether a write from that source finished here, and every file is as it was written."""
        receipt = self._receipt()
        return (
            receipt is not None
            and (receipt.drawn_from, receipt.outgoing) == (drawn_from, {})
            and self._present(receipt.checksums) == receipt.checksums
        )

    def _own_files(self, incoming: Mapping[str, str | None]) -> dict[str, str]:
        """The checksums of the files that a write would replace or delete, if it may."""
        receipt = self._receipt()
        known = [incoming, receipt.checksums, receipt.outgoing] if receipt else [incoming]
        names = {name for checksums in known for name in checksums}
        present = self._present(names)
        foreign = {
            name
            for name, checksum in present.items()
            if all(checksum != checksums.get(name) for checksums in known)
        }
        if receipt is None:
            foreign |= self._present([self.receipt_name]).keys()
        folders = {str(Path(name).parent) for name in incoming}
        foreign |= {name for name in folders - {"."} if (self.path / name).is_file()}
        if foreign:
            raise InputError(
                f"{self.path} holds files that this command has no record of writing, or that have "
                f"changed since: {', '.join(sorted(foreign))}. None was replaced. Move them away, "
                "or choose another folder with --out."
            )
        return present

    def _receipt(self) -> OutputManifest | None:
        try:
            return OutputManifest.read(self.path / self.receipt_name)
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


def is_published(board: Leaderboard, out: Path) -> bool:
    """Whether `out` holds this very leaderboard. Asking imports no plotting library."""
    return OutputFolder(out).holds(source_digest(board))


def source_digest(board: Leaderboard) -> str:
    return digest(__version__, board.threshold, render_records(board.results))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


MARKER = "PUBLISHED"
"""A file of this name keeps a folder from being anybody's default."""

FILES = [
    *(STUDY, MODELS, SCANS, "models.csv", "scans.csv", "index.html"),
    *(f"leaderboard.{suffix}" for suffix in ("csv", "json", "parquet", "md", "tex")),
]


def default_folder(benchmark: str) -> Path:
    usual = Path("leaderboards", benchmark)
    return "results" / usual if (usual / MARKER).exists() else usual


def check_folder(out: Path, datasets: Collection[str]) -> None:
    """Refuse a folder in which a leaderboard of these datasets would replace somebody's files."""
    patterns = [
        figure_path(kind, dataset, "[0-9a-f]" * 8)
        for kind in ("detection", "roc", "grid")
        for dataset in datasets
    ]
    figures = [str(path.relative_to(out)) for pattern in patterns for path in out.glob(pattern)]
    # The patterns match no name themselves. They stand for the figures' folder, which is needed.
    OutputFolder(out).check([*FILES, *patterns, *figures])


def figure_path(kind: str, dataset: str, mark: str) -> str:
    """`mark` keeps apart names that differ only in what a file name cannot hold."""
    stem = re.sub(r"[^a-z0-9]+", "-", dataset.lower())[:40].strip("-")
    return f"figures/{'-'.join(filter(None, [kind, stem, mark]))}.png"
