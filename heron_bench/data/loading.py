"""From an entry of a benchmark's `datasets` to its corpus."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from heron_bench.config.datasets import SPLITS, DatasetSpec, RewriteSpec
from heron_bench.data.builtin import builtin_rewrites, read_builtin
from heron_bench.data.corpus import Corpus
from heron_bench.data.hub import read_hub
from heron_bench.data.source import Source, aligned, check_splits
from heron_bench.data.splitting import split_corpus
from heron_bench.data.tables import Table, read_table
from heron_bench.errors import InputError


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


def _read_own(spec: DatasetSpec, rewrites: dict[str, RewriteSpec], folder: Path) -> Source:
    columns = [str(rewrite.column) for rewrite in rewrites.values() if not rewrite.train]
    read = partial(read_table, label=spec.label, encoding=spec.encoding)
    if spec.hub:
        source = read_hub(spec, folder, columns)
    else:
        paths = {s: folder / Path(file).expanduser() for s in SPLITS if (file := getattr(spec, s))}
        source = Source({s: read(path, spec.text, extra=columns) for s, path in paths.items()})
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
