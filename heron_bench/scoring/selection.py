"""From the detectors and options that a user names to the detectors to run."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

from heron_bench.config.plugins import DETECTOR, DetectorSpec
from heron_bench.detectors.loader import Detector, detector_from_object, load_detector
from heron_bench.errors import InputError
from heron_bench.plugins.objects import ObjectPlugin
from heron_bench.plugins.plugin import resolve

_Load = Callable[[dict[str, Any]], Detector]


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
    candidates = [each for detector in detectors for each in _candidates(detector, stated)]
    # An option that none of them has goes to all, so that the first refuses it by name.
    strays = options.keys() - {key for _, parameters in candidates for key in parameters}
    chosen = []
    for load, parameters in candidates:
        keys = [key for key in options if key in parameters or key in strays]
        axes = [_values(load, key, options[key], parameters.get(key)) for key in keys]
        chosen += [load(dict(zip(keys, each, strict=True))) for each in itertools.product(*axes)]
    return distinct(chosen)


def distinct(detectors: Sequence[Detector]) -> list[Detector]:
    """Files of one name are told apart by their folders, and nothing else can be."""
    kept = list({detector.identity.key: detector for detector in detectors}.values())
    names = Counter(detector.identity.name for detector in kept if not detector.file_source)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(f"Two different detectors are called {repeated[0]}. Rename one.")
    return kept


def _candidates(
    detector: object, stated: Sequence[DetectorSpec]
) -> list[tuple[_Load, Mapping[str, Parameter]]]:
    """How to load it with options, and which options it has."""
    if not isinstance(detector, str):
        parameters = ObjectPlugin(DETECTOR, detector).load().options
        return [(partial(detector_from_object, detector), parameters)]
    named = DetectorSpec(name=detector).checked().located(Path.cwd())
    specs = [spec for spec in stated if spec.name == named.name] or [named]
    return [(partial(_load, spec), resolve(DETECTOR, spec.name).options) for spec in specs]


def _load(spec: DetectorSpec, options: dict[str, Any]) -> Detector:
    return load_detector(spec.with_options(options))


def _values(
    load: _Load, key: str, given: Sequence[Any], parameter: Parameter | None
) -> Sequence[Any]:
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
        load({key: text})
    except InputError as error:
        if f'"{key}"' in str(error):
            return [_parsed(part) for part in text.split(",")]
    return [text]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
