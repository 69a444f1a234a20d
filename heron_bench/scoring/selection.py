"""From --detector and -o to detectors."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import JsonValue

from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors.loader import Detector, load_detector, option_names
from heron_bench.errors import InputError


def choose_detectors(
    names: Sequence[str] | None, settings: Sequence[str] | None, stated: Sequence[DetectorSpec] = ()
) -> list[Detector]:
    """A detector that is also `stated` in the benchmark keeps the options that it has there."""
    if settings and not names:
        raise InputError("-o sets a detector's option. Name the detector with --detector.")
    specs = []
    for name in names or ():
        named = DetectorSpec(name=name).checked().located(Path.cwd())
        specs += [spec for spec in stated if spec.name == named.name] or [named]
    specs = _with_options(specs, dict(map(_parse_setting, settings or ())))
    return distinct([load_detector(spec) for spec in specs])


def distinct(detectors: Sequence[Detector]) -> list[Detector]:
    return list({detector.identity.key: detector for detector in detectors}.values())


def _parse_setting(setting: str) -> tuple[str, JsonValue]:
    key, equals, text = setting.partition("=")
    if not (key and equals):
        raise InputError(f'The option "{setting}" has no value. Write it as -o KEY=VALUE.')
    try:
        return key, json.loads(text)
    except ValueError:
        return key, text


def _with_options(specs: list[DetectorSpec], given: dict[str, JsonValue]) -> list[DetectorSpec]:
    accepted = [option_names(spec) for spec in specs]
    # An option that none of them has goes to all, so that the first refuses it by name.
    strays = given.keys() - {key for keys in accepted for key in keys}
    return [
        spec.with_options({key: given[key] for key in given if key in {*keys, *strays}})
        for spec, keys in zip(specs, accepted, strict=True)
    ]
