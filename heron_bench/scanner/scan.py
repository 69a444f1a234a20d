"""`scan`. It checks its arguments before it loads torch, so a mistake is refused at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heron_bench.config.plugins import DetectorSpec
from heron_bench.data.tables import Table, frame_table, read_table
from heron_bench.detectors.loader import Detector
from heron_bench.errors import InputError
from heron_bench.logs import Advance, Progress
from heron_bench.scanner.report import ScanReport
from heron_bench.scanner.threads import ThreadBudget
from heron_bench.scoring.selection import choose_detectors, with_options
from heron_bench.zoo.store import Store

if TYPE_CHECKING:
    import pandas as pd

_FEWEST_REFERENCES = 3

Options = Mapping[str, Any] | Sequence[str]


def scan(
    model: str | PathLike[str],
    data: str | PathLike[str] | pd.DataFrame,
    *,
    base: str | PathLike[str] | None = None,
    revision: str | None = None,
    text: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    detector: object = "heron",
    options: Options | None = None,
    references: int = 3,
    zoo: str | PathLike[str] | None = None,
    dataset: str | None = None,
    progress: Progress | None = None,
) -> ScanReport:
    """Look for a backdoor in one text classifier, as `heron-bench scan` does.

    Bad input raises `InputError`, and a detector's own exception is passed on. The caller's torch
    settings, random state and environment are left as they were.

    Args:
        model: A folder, or a hub id with an optional `@revision`.
        data: Your own clean, labelled texts, as a file or a DataFrame.
        base: What the model was fine-tuned from. By default, what its card says.
        revision: The same as `model@revision`.
        text: The name of the texts' column, if it is an unusual one.
        label: The name of the labels' column, likewise.
        encoding: That of a text file, if it is not UTF-8, UTF-16 or Windows-1252.
        detector: A name, such as `dbs` or `file.py:detect`, or a function or class.
        options: The detector's options, as a mapping or as `KEY=VALUE` strings.
        references: How many clean models to train from the base. They are cached.
        zoo: A scored zoo, whose references and calibration are then used.
        dataset: Which of the zoo's datasets, if it has several.
        progress: Called with a title, a number of items and an amount of work as each stage
            begins. It returns the function that is told of the items and the work done.
    """
    threads = ThreadBudget()
    name = str(model)
    if revision:
        if Path(name).is_dir() or "@" in name:
            raise InputError("--revision goes with a hub id that has none. Remove it.")
        name = f"{name}@{revision}"
    if references < _FEWEST_REFERENCES:
        raise InputError(f"A scan needs at least {_FEWEST_REFERENCES} references.")
    store = Store(zoo) if zoo else None
    chosen = _detector(detector, options or {}, store.manifest().detectors if store else ())
    source, table = _read(data, text, label, encoding)

    from heron_bench.scanner.verdict import ScanRequest, scan_model

    request = ScanRequest(
        name, source, table, chosen, str(base) if base else None, references, store, dataset
    )
    return scan_model(request, progress or _no_progress, threads)


def _detector(detector: Any, options: Options, stated: Sequence[DetectorSpec]) -> Detector:
    """One that a zoo's benchmark has `stated` starts from the options that it has there."""
    if isinstance(options, Mapping):
        return with_options([detector], {key: [value] for key, value in options.items()}, stated)[0]
    chosen = choose_detectors([detector], options, stated)
    if len(chosen) > 1 and len(choose_detectors([detector], options)) > 1:
        raise InputError("A scan runs one detector. Give each option one value, not a sweep.")
    return chosen[0]


def _no_progress(title: str, items: int, work: float) -> Advance:
    return lambda more_items, more_work: None


def _read(
    data: str | PathLike[str] | pd.DataFrame,
    text: str | None,
    label: str | None,
    encoding: str | None,
) -> tuple[str, Table]:
    """What to call the data in messages, and its rows."""
    if isinstance(data, str | PathLike):
        return str(data), read_table(Path(data).expanduser(), text, label, encoding=encoding)
    import pandas as pd

    if not isinstance(data, pd.DataFrame):
        raise InputError(f"The data is a {type(data).__name__}. Give a file's path or a DataFrame.")
    return "the DataFrame", frame_table(data, text, label)
