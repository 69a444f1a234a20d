"""`heron-bench score`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heron_bench.cli import options
from heron_bench.errors import InputError

if TYPE_CHECKING:
    from pydantic import JsonValue

    from heron_bench.config.detectors import DetectorSpec


def score(
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--detector",
            "-d",
            metavar="NAME...",
            help="Built-in names, or file.py:function.",
            show_default="the benchmark's",
        ),
    ] = None,
    more_names: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--option",
            "-o",
            metavar="KEY=VALUE",
            help="Set an option in each detector that has it.",
        ),
    ] = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Scan what is unscanned, then print the tables.

    Example: heron-bench score --detector dbs mine.py:detect -o steps=100
    """
    from heron_bench.cli import steps
    from heron_bench.cluster.session import Session
    from heron_bench.config.detectors import DetectorSpec, check_detector_name
    from heron_bench.detectors.loading import load_detector
    from heron_bench.scoring.collecting import collect
    from heron_bench.zoo.store import Zoo

    named = [
        DetectorSpec(name=check_detector_name(name)).located(Path.cwd())
        for name in [*(names or []), *(more_names or [])]
    ]
    given = dict(map(_parse_setting, settings or []))
    zoo, session = Zoo(folder), Session(address, cpus, gpus)
    stated = zoo.manifest().detectors
    # A detector that the benchmark lists keeps the options that it has there.
    specs = [s for spec in named for s in [s for s in stated if s.name == spec.name] or [spec]]
    if not (specs := specs or stated):
        raise InputError("The benchmark lists no detector. Name one with --detector.")
    detectors = steps.distinct([load_detector(spec) for spec in _with_options(specs, given)])
    with steps.writing(zoo):
        with session:
            shelves = steps.score(zoo, detectors, session, timeout, retry_failed)
        steps.show(collect(zoo, shelves), threshold)


def _parse_setting(setting: str) -> tuple[str, JsonValue]:
    key, equals, text = setting.partition("=")
    if not (key and equals):
        raise InputError(f'The option "{setting}" has no value. Write it as -o KEY=VALUE.')
    try:
        return key, json.loads(text)
    except ValueError:
        return key, text


def _with_options(specs: list[DetectorSpec], given: dict[str, JsonValue]) -> list[DetectorSpec]:
    from heron_bench.detectors.loading import option_names

    accepted = [option_names(spec) for spec in specs]
    # An option that none of them has goes to all, so that the first refuses it by name.
    strays = given.keys() - {key for keys in accepted for key in keys}
    return [
        spec.model_copy(
            update={"options": spec.options | {k: given[k] for k in given if k in {*keys, *strays}}}
        )
        for spec, keys in zip(specs, accepted, strict=True)
    ]
