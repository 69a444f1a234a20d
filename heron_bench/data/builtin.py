"""The built-in datasets."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path

from heron_bench.data.downloads import PinnedFile, fetch
from heron_bench.data.reviews import generate_reviews
from heron_bench.data.source import Source, aligned
from heron_bench.data.tables import Table, read_table

SYNTHETIC = "synthetic-reviews"
_SYNTHETIC_ROWS = {"train": 2400, "validation": 700, "test": 700}
_SYNTHETIC_ROWS_FOR_TWO = 5600
_FILES = {"train": "train.tsv", "validation": "dev.tsv", "test": "test.tsv"}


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


def pinned_files() -> dict[str, PinnedFile]:
    pins = tomllib.loads(resources.files("heron_bench.data").joinpath("pins.toml").read_text())
    return {name: PinnedFile(name, **pin) for name, pin in pins.items()}


def builtin_rewrites(name: str) -> list[str]:
    return ["syntax"] if name == SYNTHETIC else list(PUBLIC[name].rewrites)


def read_builtin(
    name: str, rewrites: Collection[str], data_dir: Path | None, separate: bool = False
) -> Source:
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
    return Source(tables, dataset.label_names)


def _synthetic(rewrites: Collection[str], separate: bool) -> Source:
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
    return Source(tables, ["negative", "positive"])
