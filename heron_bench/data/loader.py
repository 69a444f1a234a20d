"""From an entry of a benchmark's `datasets` to its corpus, through files or the hub."""

import logging
import tempfile
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from heron_bench.config.schema import SPLITS, DatasetSpec, RewriteSpec
from heron_bench.data.builtin import builtin_rewrites, read_builtin
from heron_bench.data.corpus import Corpus, split_corpus
from heron_bench.data.tables import UNLABELLED, RawDataset, Table, aligned, check_splits, read_table
from heron_bench.errors import InputError, require_room, suggest
from heron_bench.storage import remove

_LONGEST_CAUSE = 300

log = logging.getLogger(__name__)


def load_corpus(
    spec: DatasetSpec,
    data_dir: Path | None = None,
    rewrites: Collection[str] = (),
    folder: Path = Path(),
    separate: bool = False,
) -> Corpus:
    """`rewrites` names the rewrite triggers wanted. Files are relative to `folder`.

    `separate` says that the training rows will be cut into a maker's and a defender's part.
    """
    available = builtin_rewrites(spec.name) if spec.is_builtin else list(spec.rewrites)
    for kind in rewrites:
        if kind not in available:
            raise InputError(
                f"{spec.name} has no {kind} rewrites, and the {kind} trigger needs them. Remove "
                "the trigger, or give a dataset of your own with aligned texts under rewrites."
            )
    if spec.is_builtin:
        source = read_builtin(spec.name, rewrites, data_dir, separate)
    else:
        source = _read_own(spec, {kind: spec.rewrites[kind] for kind in rewrites}, folder)
    return split_corpus(spec.name, *source.labelled(), spec.train_rows, separate)


def _read_own(spec: DatasetSpec, rewrites: dict[str, RewriteSpec], folder: Path) -> RawDataset:
    columns = [str(rewrite.column) for rewrite in rewrites.values() if not rewrite.train]
    read = partial(read_table, label=spec.label, encoding=spec.encoding)
    if spec.hub:
        source = read_hub(spec, folder, columns)
    else:
        paths = {s: folder / Path(file).expanduser() for s in SPLITS if (file := getattr(spec, s))}
        source = RawDataset({s: read(path, spec.text, extra=columns) for s, path in paths.items()})
        check_splits(source.tables, {split: str(path) for split, path in paths.items()})

    def rewritten(kind: str, split: str, clean: Table) -> list[str]:
        rewrite = rewrites[kind]
        if not rewrite.train:
            return clean.extra[str(rewrite.column)]
        if getattr(rewrite, split) is None:
            raise InputError(f"{spec.name} has a {split} split, so rewrites.{kind} needs one too.")
        path = folder / Path(getattr(rewrite, split)).expanduser()
        table = read(path, rewrite.column or spec.text, allow_empty_texts=True)
        return aligned(clean, table, path)

    tables = {
        split: replace(table, extra={kind: rewritten(kind, split, table) for kind in rewrites})
        for split, table in source.tables.items()
    }
    return replace(source, tables=tables)


def read_hub(spec: DatasetSpec, folder: Path, extra: Sequence[str]) -> RawDataset:
    local = folder / str(spec.hub)
    try:
        loaded = _load(str(local) if local.is_dir() else str(spec.hub), spec)
    except Exception as error:  # Its failures share no base class.
        log.info("Loading %s failed", spec.hub, exc_info=True)
        require_room(error, f"loading {spec.hub}")
        raise InputError(f'Could not load "{spec.hub}": {_explain(error)}') from None
    tables, origins = {}, {}
    for split in SPLITS:
        chosen = getattr(spec, split)
        name = chosen or split
        is_required = chosen or split == "train"
        if name in loaded:
            table = _read_split(loaded[name], spec, name, extra)
            # Leaderboard datasets hide their test labels.
            if set(table.labels) != {UNLABELLED} or is_required:
                tables[split], origins[split] = table, f"{spec.hub} ({name})"
        elif is_required:
            raise InputError(f'"{spec.hub}" has no split "{name}". {suggest(name, loaded)}')
    names = _class_names(loaded[spec.train or "train"], tables["train"])
    kept = {s: _usable_rows(table, origins[s], names is not None) for s, table in tables.items()}
    check_splits(kept, origins)
    return RawDataset(kept, names)


def _load(path: str, spec: DatasetSpec) -> Any:
    import datasets

    datasets.disable_progress_bars()
    request = {"path": path, "name": spec.subset, "revision": spec.revision}
    try:
        return datasets.load_dataset(**request)
    except (ConnectionError, datasets.exceptions.DatasetNotFoundError):
        raise
    except Exception as error:  # A damaged cache fails in many ways.
        require_room(error, f"loading {spec.hub}")
        log.info("Loading %s failed, so its cache is filled again", spec.hub, exc_info=True)
    # Even a forced download reads the old cache's description, so that goes first. A builder with
    # an empty cache says where it lies, and fails before any loss if the source is out of reach.
    with tempfile.TemporaryDirectory() as empty:
        builder = datasets.load_dataset_builder(**request, cache_dir=empty)
        remove(Path(datasets.config.HF_DATASETS_CACHE, Path(builder.cache_dir).relative_to(empty)))
    return datasets.load_dataset(**request, download_mode="force_redownload")


def _explain(error: Exception) -> str:
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

    as_file = "or save the rows as a file and give that as train."
    # `datasets` passes on the hub's errors as they are, as a cause, or only as text.
    errors = (error, error.__cause__)
    if any(isinstance(e, GatedRepoError) for e in errors) or "is a gated dataset" in str(error):
        return (
            "it is gated. Accept its terms on its page of the hub, and set HF_TOKEN to an access "
            "token of that account."
        )
    is_unanswered = LocalEntryNotFoundError.__name__ in repr(error)
    if is_unanswered or isinstance(error, ConnectionError | HfHubHTTPError):
        return (
            "the dataset hub cannot be reached, and no whole copy is cached. Check the network "
            f"and HF_HUB_OFFLINE, {as_file}"
        )
    cause = textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" ...").rstrip(".")
    if isinstance(error, DatasetNotFoundError):
        return f"{cause}. Check hub and revision, and set HF_TOKEN if the dataset is private."
    return f"{cause}. Check hub, subset and revision, {as_file}"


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


def _usable_rows(table: Table, origin: str, has_class_names: bool) -> Table:
    """The user cannot mend somebody else's dataset, so the other rows go, and are counted."""
    rows = [row for row, text in enumerate(table.texts) if text.strip()]
    if empty := len(table.texts) - len(rows):
        log.warning("%s has %d rows with no text, which are left out.", origin, empty)
    # In a column of plain numbers -1 may be a class. A split of nothing else is refused later.
    unlabelled = {row for row in rows if has_class_names and table.labels[row] == UNLABELLED}
    if 0 < len(unlabelled) < len(rows):
        log.warning("%s has %d rows labelled -1, which are left out.", origin, len(unlabelled))
        rows = [row for row in rows if row not in unlabelled]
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
