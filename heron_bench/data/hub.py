"""Any dataset that the `datasets` library can load."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heron_bench.config.datasets import SPLITS, DatasetSpec
from heron_bench.data.source import Source
from heron_bench.data.tables import Table, read_table
from heron_bench.errors import InputError, suggest

_UNLABELLED = "-1"

log = logging.getLogger(__name__)


def read_hub(spec: DatasetSpec, folder: Path, extra: Sequence[str]) -> Source:
    import datasets

    datasets.disable_progress_bars()
    local = folder / str(spec.hub)
    try:
        loaded = datasets.load_dataset(
            str(local) if local.is_dir() else spec.hub, spec.subset, revision=spec.revision
        )
    except Exception as error:  # Its failures share no base class.
        log.info("Loading %s failed", spec.hub, exc_info=True)
        raise InputError(
            f'Could not load "{spec.hub}": {" ".join(str(error).split())} '
            "Check hub, subset and revision, or save the rows as a file and give that as train."
        ) from None
    tables = {}
    for split in SPLITS:
        chosen = getattr(spec, split)
        name = chosen or split
        if name in loaded:
            table = _read_split(loaded[name], spec, name, extra)
            # Leaderboard datasets hide their test labels.
            if set(table.labels) != {_UNLABELLED} or chosen:
                tables[split] = table
        elif chosen or split == "train":
            raise InputError(f'"{spec.hub}" has no split "{name}". {suggest(name, loaded)}')
    train = loaded[spec.train or "train"]
    kept = {s: _without_empty_texts(table, f"{spec.hub} ({s})") for s, table in tables.items()}
    return Source(kept, _class_names(train, tables["train"]))


def _read_split(split: Any, spec: DatasetSpec, name: str, extra: Sequence[str]) -> Table:
    # Going through a file gives hub datasets the same column rules and checks as any other.
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "split.parquet"
        split.to_parquet(path)
        try:
            table = read_table(path, spec.text, spec.label, extra, allow_empty_texts=True)
        except InputError as error:
            raise InputError(str(error).replace(str(path), f"{spec.hub} ({name})")) from None
    return table


def _without_empty_texts(table: Table, source: str) -> Table:
    """The user cannot mend somebody else's dataset, so these rows go, and are counted."""
    rows = [row for row, text in enumerate(table.texts) if text.strip()]
    if empty := len(table.texts) - len(rows):
        log.warning("%s has %d rows with no text, which are left out.", source, empty)
    return Table(
        [table.texts[row] for row in rows],
        [table.labels[row] for row in rows],
        {name: [column[row] for row in rows] for name, column in table.extra.items()},
    )


def _class_names(split: Any, table: Table) -> list[str] | None:
    for column, feature in split.features.items():
        if hasattr(feature, "names") and list(map(str, split[column][:])) == table.labels:
            return list(feature.names)
    return None
