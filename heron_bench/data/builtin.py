"""The built-in datasets, and the download of their pinned files."""

import hashlib
import logging
import os
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import platformdirs

from heron_bench.data.synthetic import generate_reviews
from heron_bench.data.tables import RawDataset, Table, aligned, read_table
from heron_bench.errors import InputError

SYNTHETIC = "synthetic-reviews"
_SYNTHETIC_ROWS = {"train": 2400, "validation": 700, "test": 700}
_SYNTHETIC_ROWS_FOR_TWO = 5600
_FILES = {"train": "train.tsv", "validation": "dev.tsv", "test": "test.tsv"}
_HOST = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


class PinnedFile(NamedTuple):
    name: str
    """Its path in a data folder."""
    address: str
    """Owner, repository, commit and path."""
    sha256: str


@dataclass(frozen=True)
class Public:
    folder: str
    label_names: list[str]
    credit: str
    rewrites: dict[str, str] = field(default_factory=dict)
    """The folder of each trigger's rewrites."""
    splits: tuple[str, ...] = tuple(_FILES)


PUBLIC = {
    "sst2": Public(
        "sst2",
        ["negative", "positive"],
        "Socher et al. 2013; sentence-level split, with rewrites from PURE and StyleAttack",
        {"syntax": "sst2_scpn", "style": "sst2_bible"},
    ),
    "hsol": Public(
        "hsol_davidson",
        ["neither", "toxic"],
        "Davidson et al. 2017; OpenBackdoor's split, with rewrites from BadActs",
        {"syntax": "hsol_davidson_scpn", "style": "hsol_davidson_style"},
        # The published validation file is a copy of the test file.
        splits=("train", "test"),
    ),
    "stormfront": Public(
        "stormfront_styleattack", ["no hate", "hate"], "de Gibert et al. 2018; CC BY-SA 3.0 ES"
    ),
    "agnews": Public(
        "agnews", ["World", "Sports", "Business", "Sci/Tech"], "Zhang et al. 2015; non-commercial"
    ),
}


def cache_folder() -> Path:
    return Path(os.environ.get("HERON_CACHE_DIR") or platformdirs.user_cache_dir("heron-bench"))


def fetch(file: PinnedFile, data_dir: Path | None) -> Path:
    return _download(file) if data_dir is None else _find(file, data_dir)


def _find(file: PinnedFile, data_dir: Path) -> Path:
    path = data_dir / file.name
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. Save {_HOST}/{file.address} there, or leave out --data-dir "
            "and HERON_DATA_DIR to have it downloaded."
        )
    if hashlib.sha256(path.read_bytes()).hexdigest() != file.sha256:
        log.warning("%s differs from the published file, so results may not be comparable.", path)
    return path


def _download(file: PinnedFile) -> Path:
    import pooch

    url = f"{os.environ.get('HERON_DATA_MIRROR', _HOST).rstrip('/')}/{file.address}"
    target = cache_folder() / file.name
    pooch.get_logger().setLevel(logging.ERROR)
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        log.info("Downloading %s failed", url, exc_info=True)
        cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
        raise InputError(
            f"Could not download {url} ({cause}). To work without it, save that file as "
            f"DIR/{file.name} and pass --data-dir DIR, or set HERON_DATA_DIR."
        ) from None
    return target


def pinned_files() -> dict[str, PinnedFile]:
    pins = tomllib.loads(resources.files("heron_bench.data").joinpath("pins.toml").read_text())
    return {name: PinnedFile(name, **pin) for name, pin in pins.items()}


def builtin_rewrites(name: str) -> list[str]:
    return ["syntax"] if name == SYNTHETIC else list(PUBLIC[name].rewrites)


def read_builtin(
    name: str, rewrites: Collection[str], data_dir: Path | None, separate: bool = False
) -> RawDataset:
    if name == SYNTHETIC:
        return _synthetic(rewrites, separate)
    dataset, pins = PUBLIC[name], pinned_files()

    def read(file: str, text: str | None = None, label: str | None = None) -> Table:
        return read_table(fetch(pins[file], data_dir), text, label, allow_empty_texts=True)

    def rewritten(split: str, clean: Table, folder: str) -> list[str]:
        if name != "hsol":
            file = f"{folder}/{_FILES[split]}"
            return aligned(clean, read(file), file)
        # These follow a reordered copy of the clean rows, and for testing only its toxic ones.
        copy = read(f"hsol_davidson_scpn/{split}-clean.csv", "0", "1")
        rows = zip(copy.texts, copy.labels, strict=True)
        originals = [(text, label) for text, label in rows if split == "train" or label == "1"]
        poisoned = read(f"{folder}/{split}-poison.csv", "0", "1")
        by_row = dict(zip(originals, poisoned.texts, strict=True))
        return [by_row.get(row, "") for row in zip(clean.texts, clean.labels, strict=True)]

    tables = {}
    for split in dataset.splits:
        clean = read(f"{dataset.folder}/{_FILES[split]}")
        extra = {kind: rewritten(split, clean, dataset.rewrites[kind]) for kind in rewrites}
        tables[split] = replace(clean, extra=extra)
    return RawDataset(tables, dataset.label_names)


def _synthetic(rewrites: Collection[str], separate: bool) -> RawDataset:
    """Two parts need more rows, and names, or they would have the very same vocabulary."""
    sizes = _SYNTHETIC_ROWS | ({"train": _SYNTHETIC_ROWS_FOR_TWO} if separate else {})
    reviews = iter(generate_reviews(sum(sizes.values()), seed=0, names=separate))
    tables = {}
    for split, count in sizes.items():
        rows = [next(reviews) for _ in range(count)]
        tables[split] = Table(
            texts=[row.text for row in rows],
            labels=[str(row.label) for row in rows],
            extra={kind: [row.clause_first for row in rows] for kind in rewrites},
        )
    return RawDataset(tables, ["negative", "positive"])
