"""From a detector's name and options to the detector, and to what identifies it."""

import inspect
import json
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from heron_bench.config.plugins import DETECTOR, DetectorSpec, LoadedSpec
from heron_bench.data.builtin import cache_folder
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.plugins.options import configure, option_parameters
from heron_bench.plugins.plugin import resolve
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


def load_detector(spec: DetectorSpec) -> Detector:
    """Import a detector and check its options. A file's path must be absolute by now."""
    plugin = resolve(DETECTOR, spec.name)
    if isinstance(spec, LoadedSpec):
        paths, checksums = spec.paths, spec.checksums
    else:
        found = {text: path for text, path in spec.paths.items() if Path(path).exists()}
        paths, checksums = spec.located(Path.cwd()).paths | found, None
    ready = configure(plugin, spec.options, "scan", paths, cache_folder(), checksums)
    name = plugin.name
    described = ready.instance if inspect.isclass(plugin.code) else plugin.code
    shown = ",".join(shown_option(key, value) for key, value in sorted(ready.chosen.items()))
    identity = Identity(
        name=f"{name}[{shown}]" if shown else name,
        version=ready.version,
        # A user's defaults are part of the source, and may hold a machine's paths.
        options=ready.chosen if plugin.source else ready.options,
        learns_from=_learning(ready.instance, name),
        threshold=_threshold(described, name),
        keeps_threshold=getattr(described, "keeps_threshold", False) is True,
    )
    return Detector(
        LoadedSpec(name=spec.name, options=spec.options, paths=paths, checksums=ready.checksums),
        identity,
        ready.create,
        plugin.source if plugin.is_file else None,
        identity.learns_from == "models"
        and getattr(described, "calibration_optional", False) is True,
    )


def option_names(spec: DetectorSpec) -> list[str]:
    return list(option_parameters(resolve(DETECTOR, spec.name)))


def _threshold(described: object, name: str) -> float | None:
    cut = getattr(described, "threshold", None)
    if cut is None or callable(cut):
        return None
    if not isinstance(cut, numbers.Real) or not math.isfinite(cut):
        raise InputError(f"The threshold of {name} is {cut!r}. Make it a number, or remove it.")
    return float(cut)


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
