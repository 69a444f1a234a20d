"""Where a leaderboard is written, and the names of its files. It imports no plotting library."""

import re
from collections.abc import Collection
from pathlib import Path

from heron_bench.leaderboard.receipts import OutputFolder
from heron_bench.leaderboard.records import MODELS, SCANS, STUDY

MARKER = "PUBLISHED"
"""A file of this name keeps a folder from being anybody's default."""

FILES = [
    *(STUDY, MODELS, SCANS, "models.csv", "index.html"),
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
