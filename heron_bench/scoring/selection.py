"""From the detectors and options that a user names to the detectors to run."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heron_bench.config.plugins import DETECTOR, DetectorSpec
from heron_bench.detectors.loader import Detector, load_detector
from heron_bench.errors import InputError
from heron_bench.plugins.options import option_parameters
from heron_bench.plugins.plugin import resolve


class _Text(str):
    """An option's value as it was typed. It may list the values of a sweep."""


def choose_detectors(
    names: Sequence[str] | None, settings: Sequence[str] | None, stated: Sequence[DetectorSpec] = ()
) -> list[Detector]:
    """`settings` are written as for `-o`: `steps=50`, or `steps=50,200` for one detector each."""
    if settings and not names:
        raise InputError("-o sets a detector's option. Name the detector with --detector.")
    options = {}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise InputError(f'The option "{setting}" has no value. Write it as -o KEY=VALUE.')
        options[key] = [_Text(text)]
    return with_options(names or (), options, stated)


def with_options(
    detectors: Sequence[object],
    options: Mapping[str, Sequence[Any]],
    stated: Sequence[DetectorSpec] = (),
) -> list[Detector]:
    """A detector for each combination of the values of those options that it has.

    One that is also `stated` in the benchmark starts from the options that it has there.
    """
    specs = [spec for detector in detectors for spec in _specs(detector, stated)]
    accepted = [option_parameters(resolve(DETECTOR, spec.name)) for spec in specs]
    # An option that none of them has goes to all, so that the first refuses it by name.
    strays = options.keys() - {key for keys in accepted for key in keys}
    chosen = []
    for spec, parameters in zip(specs, accepted, strict=True):
        keys = [key for key in options if key in parameters or key in strays]
        axes = [_values(spec, key, options[key], parameters.get(key)) for key in keys]
        for values in itertools.product(*axes):
            chosen.append(load_detector(spec.with_options(dict(zip(keys, values, strict=True)))))
    return distinct(chosen)


def distinct(detectors: Sequence[Detector]) -> list[Detector]:
    return list({detector.identity.key: detector for detector in detectors}.values())


def _specs(detector: object, stated: Sequence[DetectorSpec]) -> list[DetectorSpec]:
    assert isinstance(detector, str)
    named = DetectorSpec(name=detector).checked().located(Path.cwd())
    return [spec for spec in stated if spec.name == named.name] or [named]


def _values(spec: DetectorSpec, key: str, given: Sequence[Any], parameter: Any) -> Sequence[Any]:
    """Commas make a sweep, except in a text that the option takes as it is."""
    if not (given and isinstance(given[0], _Text)):
        return given
    text = str(given[0])
    if "," not in text or _parsed(text) != text:
        return [_parsed(text)]
    listed = _parsed(f"[{text}]")
    takes_text = parameter and (
        isinstance(parameter.default, str) or "str" in str(parameter.annotation)
    )
    if isinstance(listed, list) and (text.startswith('"') or not takes_text):
        return listed
    try:
        load_detector(spec.with_options({key: text}))
    except InputError as error:
        if f'"{key}"' in str(error):
            return [_parsed(part) for part in text.split(",")]
    return [text]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
