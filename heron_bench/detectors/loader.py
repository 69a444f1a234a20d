"""From a detector's name and options to the detector, and to what identifies it."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue
from pydantic_core import to_jsonable_python

from heron_bench.config.plugins import DETECTOR, DetectorSpec, LoadedSpec, existing_paths
from heron_bench.data.builtin import cache_folder
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.plugins.objects import ObjectPlugin
from heron_bench.plugins.options import Checksums, configure
from heron_bench.plugins.plugin import Plugin, resolve
from heron_bench.plugins.source import Source
from heron_bench.storage import Record

Learning = Literal["nothing", "features", "models"]


class Identity(Record, frozen=True):
    """What tells one detector from another."""

    name: str
    """As shown in tables, with any non-default options."""
    version: str
    """For a user's own, a digest of its source. Those of other files follow plus signs."""
    options: dict[str, JsonValue]
    learns_from: Learning
    threshold: float | None
    keeps_threshold: bool

    @property
    def key(self) -> str:
        return digest(self.name, self.version, self.options)


@dataclass(frozen=True)
class Detector:
    spec: DetectorSpec
    identity: Identity
    create: Callable[[], Any]
    """Makes a new instance, so that no scan inherits state from another."""
    file_source: Source | None = None
    """Of a user's file. Workers have built-ins and installed packages by themselves."""
    calibration_optional: bool = False
    """Whether it learns from calibration models if there are any, and also works with none."""


class ObjectSpec(LoadedSpec, frozen=True, arbitrary_types_allowed=True):
    """Of a detector that was handed over in Python, which travels inside it."""

    code: ObjectPlugin = Field(exclude=True)


def load_detector(spec: DetectorSpec) -> Detector:
    """Import a detector and check its options. A file's path must be absolute by now."""
    if isinstance(spec, LoadedSpec):
        return _load(spec, spec.checksums)
    found = {text: path for text, path in spec.paths.items() if Path(path).exists()}
    paths = spec.located(Path.cwd()).paths | found
    return _load(LoadedSpec(name=spec.name, options=spec.options, paths=paths, checksums={}))


def detector_from_object(obj: object, options: Mapping[str, Any] | None = None) -> Detector:
    """A function, a class or an instance as a detector. It needs no source file."""
    code = ObjectPlugin(DETECTOR, obj)
    try:
        given = to_jsonable_python(dict(options or {}))
    except ValueError as error:
        raise InputError(
            f"The options of {code.name} must be plain values ({error}). "
            "Bind any others with functools.partial."
        ) from None
    paths = existing_paths(given, Path.cwd())
    return _load(ObjectSpec(name=code.name, options=given, paths=paths, checksums={}, code=code))


def option_names(spec: DetectorSpec) -> list[str]:
    return list(_plugin(spec).options)


def _plugin(spec: DetectorSpec) -> Plugin:
    return spec.code.load() if isinstance(spec, ObjectSpec) else resolve(DETECTOR, spec.name)


def _load(spec: LoadedSpec, checksums: Checksums | None = None) -> Detector:
    plugin = _plugin(spec)
    fresh = spec.code.fresh if isinstance(spec, ObjectSpec) else None
    ready = configure(plugin, spec.options, "scan", spec.paths, cache_folder(), checksums, fresh)
    stated = plugin.attribute if plugin.form == "function" else partial(getattr, ready.instance)
    chosen = _bound_options(plugin) | ready.chosen
    shown = ",".join(shown_option(key, value) for key, value in sorted(chosen.items()))
    identity = Identity(
        name=f"{plugin.name}[{shown}]" if shown else plugin.name,
        version=ready.version,
        # A user's defaults are part of the source, and may hold a machine's paths.
        options=ready.options if plugin.is_builtin else ready.chosen,
        learns_from=_learning(ready.instance, plugin.name),
        threshold=_threshold(stated("threshold", None), plugin.name),
        keeps_threshold=stated("keeps_threshold", False) is True,
    )
    return Detector(
        spec.model_copy(update={"checksums": ready.checksums}),
        identity,
        ready.create,
        plugin.source if plugin.is_file else None,
        identity.learns_from == "models" and stated("calibration_optional", False) is True,
    )


def _bound_options(plugin: Plugin) -> dict[str, JsonValue]:
    """The plain keywords of a partial, so that two partials of one function have two names."""
    if plugin.source or not isinstance(plugin.code, partial):
        return {}
    keywords = plugin.code.keywords.items()
    return {key: value for key, value in keywords if isinstance(value, str | int | float)}


def _threshold(threshold: object, name: str) -> float | None:
    if threshold is None or callable(threshold):
        return None
    if not isinstance(threshold, numbers.Real) or not math.isfinite(threshold):
        raise InputError(
            f"The threshold of {name} is {threshold!r}. Make it a number, or remove it."
        )
    return float(threshold)


def _learning(instance: object, name: str) -> Learning:
    def has(*methods: str) -> bool:
        return all(callable(getattr(instance, method, None)) for method in methods)

    if has("features", "fit"):
        return "features"
    if has("scan"):
        return "models" if has("learn") else "nothing"
    raise InputError(f"{name} needs a method scan(suspect), or features(suspect) and fit(...).")


def shown_option(key: str, value: JsonValue) -> str:
    """As in a detector's name."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
