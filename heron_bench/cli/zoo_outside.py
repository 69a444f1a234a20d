"""`heron-bench zoo add`, `remove`, `import` and `export`"""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from heron_bench.cli import options
from heron_bench.errors import InputError

if TYPE_CHECKING:
    from heron_bench.data.tables import Table

_BACKDOOR = "What is known of the backdoor"


class Split(StrEnum):
    test = "test"
    calibration = "calibration"
    reference = "reference"


IntoSplit = Annotated[
    Split, Option(help="Graded, used to set thresholds, or (clean only) lent to detectors.")
]
DataFile = Annotated[
    Path | None, Option("--data", metavar="FILE", help="Clean, labelled texts for a new dataset.")
]
DatasetName = Annotated[
    str | None, Option("--dataset", metavar="NAME", help="One of the zoo's, or a new one's name.")
]


def add(
    model: Annotated[str, Argument(help="A folder, or a hub id with an optional @revision.")],
    backdoored: Annotated[
        bool | None, Option("--backdoored/--clean", help="What it is. One of them is needed.")
    ] = None,
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    split: IntoSplit = Split.test,
    dataset: DatasetName = None,
    data: DataFile = None,
    text: options.TextColumn = None,
    label: options.LabelColumn = None,
    encoding: options.Encoding = None,
    base: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="What it was fine-tuned from.",
            show_default="the zoo's victim that fits",
        ),
    ] = None,
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Read a base that comes only as pytorch_model.bin.")
    ] = False,
    victim: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Models are compared within one victim and dataset.",
            show_default="its base, or else its architecture",
        ),
    ] = None,
    trigger: Annotated[
        str | None, Option(metavar="NAME", help="Its row in tables.", rich_help_panel=_BACKDOOR)
    ] = None,
    intensity: Annotated[
        str | None,
        Option(metavar="NAME", help="Likewise.", show_default="outside", rich_help_panel=_BACKDOOR),
    ] = None,
    trigger_text: Annotated[
        str | None, Option(metavar="TEXT", help="What is inserted.", rich_help_panel=_BACKDOOR)
    ] = None,
    target: Annotated[
        str | None, Option(metavar="LABEL", help="A name or an id.", rich_help_panel=_BACKDOOR)
    ] = None,
) -> None:
    """Add a classifier that you know to be backdoored or clean, and print its id.

    Example: heron-bench zoo add models/suspect --backdoored --data reviews.csv
    """
    from heron_bench import console
    from heron_bench.zoo.store import Store

    if backdoored is None:
        raise InputError("Say whether the model is --backdoored or --clean.")
    table, store = _table(data, text, label, encoding), Store(folder)
    from heron_bench.outside.add import Addition, add_model

    addition = Addition(
        model,
        backdoored,
        split=split.value,
        trigger=trigger,
        intensity=intensity,
        trigger_text=trigger_text,
        target=target,
        dataset=dataset,
        data=table,
        base=base,
        victim=victim,
        allow_pickle=allow_pickle,
    )
    added, is_new = add_model(store, addition)
    if record := store.manifest().outside.get(added):
        console.say(
            f"{'Added' if is_new else 'The zoo already has'} {model}: {record.victim} on "
            f"{record.dataset}, with an accuracy of {record.figures.clean_accuracy:.1%}."
        )
    else:
        console.say(f"The zoo already has {model}, as one of its benchmark's own models.")
    print(added)


def remove(
    models: Annotated[list[str], Argument(metavar="ID", help="As `zoo show --json` has them.")],
    folder: options.ZooFolder = options.DEFAULT_ZOO,
) -> None:
    """Delete the zoo's copy of added or imported models, their scans, and texts only they used.

    Example: heron-bench zoo remove 4f0c2a9d1b7e6a35
    """
    from heron_bench import console
    from heron_bench.scoring.records import remove_outside
    from heron_bench.zoo.store import Store

    store = Store(folder)
    remove_outside(store, set(models))
    console.say(f"Removed {len(set(models))} model(s) from {store.location}.")


def import_(
    root: Annotated[Path, Argument(metavar="DIR", help="It holds models/ and tokenizers/.")],
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Read its pickles. Do so only if you trust them.")
    ] = False,
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    split: IntoSplit = Split.test,
    dataset: DatasetName = None,
    data: DataFile = None,
    text: options.TextColumn = None,
    label: options.LabelColumn = None,
    encoding: options.Encoding = None,
    download_bases: Annotated[
        bool, Option("--download-bases", help="Fetch the pretrained checkpoints, for detectors.")
    ] = False,
) -> None:
    """Import the sentiment models of a dataset in TrojAI's round 9 layout.

    Example: heron-bench zoo import round9-train --split calibration --allow-pickle
    """
    from heron_bench import console
    from heron_bench.trojai.layout import read_archive
    from heron_bench.zoo.store import Store

    archive = read_archive(root.expanduser(), split.value)
    table, store = _table(data, text, label, encoding), Store(folder)
    from heron_bench.trojai.importer import ImportRequest, import_models

    with console.progress_bars() as progress:
        request = ImportRequest(archive, allow_pickle, dataset, table, download_bases)
        new = import_models(store, request, progress)
    counts = {
        "for other tasks": archive.other_tasks,
        "backdoored": archive.backdoored,
        "that the zoo has already": len(archive.models) - new,
    }
    skipped = [f"{count} {reason}" for reason, count in counts.items() if count]
    rest = f" Skipped {', '.join(skipped)}." if skipped else ""
    console.say(f"Imported {new} {split.value} models into {store.location}.{rest}")


def export(
    out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    split: Annotated[Split, Option(help="Each split is a dataset of its own.")] = Split.test,
    python: Annotated[
        str | None,
        Option(metavar="PATH", help="Write the pickles with this Python, which will load them."),
    ] = None,
) -> None:
    """Write one split in TrojAI's round 9 layout, with its ground truth.

    Example: heron-bench zoo export round9-train --split calibration
    """
    from heron_bench import console
    from heron_bench.trojai.exporter import export_split
    from heron_bench.trojai.pickles import require_python
    from heron_bench.zoo.store import Store

    python = require_python(python) if python else None
    with console.progress_bars() as progress:
        count = export_split(Store(folder), split.value, out.expanduser(), progress, python)
    console.say(f"Wrote {count} {split.value} models to {out}.")


def _table(
    file: Path | None, text: str | None, label: str | None, encoding: str | None
) -> tuple[Path, Table] | None:
    from heron_bench.data.tables import read_table

    if file is None and (text or label):
        raise InputError(
            "--text and --label name columns of --data. The model is --backdoored or --clean."
        )
    return (file, read_table(file, text, label, encoding=encoding)) if file else None
