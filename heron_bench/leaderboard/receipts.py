"""What a published folder says about itself. Reading it imports no plotting library."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import StringConstraints

from heron_bench import __version__
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.records import render_records
from heron_bench.seeds import digest
from heron_bench.storage import Record

RECEIPT = "figures.json"


class Receipt(Record, frozen=True):
    paths: list[Annotated[str, StringConstraints(pattern=r"^figures/[a-z0-9-]+\.png$")]]
    """The figures, which are the only files that a later run may delete."""
    drawn_from: str | None = None
    checksums: dict[Annotated[str, StringConstraints(pattern=r"^(figures/)?[\w.-]+$")], str] = {}

    @classmethod
    def of(cls, board: Leaderboard, files: Mapping[str, bytes]) -> Self:
        return cls(
            paths=[name for name in files if name.endswith(".png")],
            drawn_from=_source(board),
            checksums={name: _checksum(content) for name, content in files.items()},
        )


def is_published(board: Leaderboard, out: Path) -> bool:
    """Whether `out` holds this very leaderboard, with every file as it was written."""
    if not out.is_dir() or (receipt := Receipt.read_if_present(out / RECEIPT)) is None:
        return False
    return receipt.drawn_from == _source(board) and all(
        (out / name).is_file() and _checksum((out / name).read_bytes()) == checksum
        for name, checksum in receipt.checksums.items()
    )


def _source(board: Leaderboard) -> str:
    return digest(__version__, board.threshold, render_records(board.results))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
