"""From a detector's name and options to the detector, and to what identifies it."""

import inspect
import json
import math
import numbers
import pkgutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import ConfigDict, Field, JsonValue, ValidationError, create_model

from heron_bench import registry
from heron_bench.config.detectors import DetectorSpec
from heron_bench.config.messages import explain
from heron_bench.detectors.files import import_file, source_digest
from heron_bench.errors import InputError, suggest
from heron_bench.seeds import digest
from heron_bench.storage import Record

Learning = Literal["nothing", "features", "models"]


class Identity(Record, frozen=True):
    """What tells one detector from another."""

    name: str
    """As shown in tables, with any non-default options."""
    version: str
    """For a user's file, a digest of its source."""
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


def load_detector(spec: DetectorSpec) -> Detector:
    """Import a detector and check its options. A file's path must be absolute by now."""
    code, name, version = _import(spec)
    options, chosen = _options(code, name, spec.options)
    if inspect.isclass(code):
        create: Callable[[], Any] = partial(code, **options)
    else:
        create = partial(SimpleNamespace, scan=partial(code, **options))
    try:
        instance = create()
    except Exception as error:
        raise InputError(f"The detector {name} cannot be set up: {error}.") from error
    described = instance if inspect.isclass(code) else code
    stated = json.loads(json.dumps(options, default=_plain))
    shown = ",".join(f"{key}={_shown(stated[key])}" for key in sorted(chosen))
    identity = Identity(
        name=f"{name}[{shown}]" if shown else name,
        version=_fingerprinted(version or str(code.version), instance, name),
        options=stated if spec.file is None else {key: stated[key] for key in chosen},
        learns_from=_learning(instance, name),
        threshold=_threshold(described, name),
        keeps_threshold=getattr(described, "keeps_threshold", False) is True,
    )
    return Detector(spec, identity, create)


def option_names(spec: DetectorSpec) -> list[str]:
    return list(_parameters(_import(spec)[0]))


def _import(spec: DetectorSpec) -> tuple[Any, str, str | None]:
    """The function or class, its name in tables, and the digest of a user's source."""
    if spec.file is None:
        return pkgutil.resolve_name(registry.DETECTORS[spec.name].code), spec.name, None
    file, attribute = spec.file, spec.name.rpartition(":")[2]
    if not file.is_file():
        raise InputError(f"The detector's file, {file}, does not exist.")
    try:
        version = source_digest(file)
        module = import_file(file, version)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        where = f"{file}, line {lines[-1]}," if lines else file
        raise InputError(f"{where} cannot be imported: {type(error).__name__}: {error}") from error
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    if not callable(getattr(module, attribute, None)):
        remedy = suggest(attribute, own) if own else f"Add `def {attribute}(suspect)` to it."
        raise InputError(f'{file} has no function or class "{attribute}". {remedy}')
    return getattr(module, attribute), f"{file.name}:{attribute}", version


def _parameters(code: Any) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(code).parameters.values())
    if not inspect.isclass(code):
        if not parameters:
            raise InputError(f"{code.__name__} takes no argument. A detector takes the suspect.")
        parameters = parameters[1:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _options(code: Any, name: str, given: dict[str, JsonValue]) -> tuple[dict[str, Any], list[str]]:
    """Every option's value, and the names of those that differ from their defaults."""
    parameters = _parameters(code)
    for key in given.keys() - parameters.keys():
        remedy = suggest(key, parameters) if parameters else "It takes none."
        raise InputError(f'The detector {name} has no option "{key}". {remedy}')
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise InputError(f'The detector {name} needs the option "{key}". Pass -o {key}=VALUE.')
    fields: dict[str, Any] = {
        f"option_{index}": (_option_type(code, parameters[key]), Field(alias=key))
        for index, key in enumerate(given)
    }
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    schema = create_model("Options", __config__=config, **fields)
    try:
        values = dict(zip(given, dict(schema.model_validate(given)).values(), strict=True))
    except ValidationError as error:
        place, message = explain(error, schema)
        raise InputError(f'The option "{place[0]}" of {name}: {message}') from None
    # A default that is not plain data, such as a dataclass's factory, is left to the detector.
    plain = (str, int, float, type(None))
    defaults = {key: p.default for key, p in parameters.items() if isinstance(p.default, plain)}
    return defaults | values, [key for key in values if values[key] != parameters[key].default]


def _option_type(code: Any, parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return eval(annotation, vars(sys.modules[code.__module__]))
    if annotation is not parameter.empty:
        return annotation
    return {bool: bool, int: int | float, float: float, str: str}.get(type(parameter.default), Any)


def _fingerprinted(version: str, instance: object, name: str) -> str:
    """Add what the detector says that it depends on, such as a script or a file of weights."""
    if not callable(fingerprint := getattr(instance, "fingerprint", None)):
        return version
    try:
        stated = fingerprint()
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The fingerprint of {name} cannot be taken: {cause}") from error
    if not isinstance(stated, str):
        raise InputError(f"The fingerprint of {name} is {stated!r:.80}. Make it a string.")
    return f"{version}+{digest(stated)}"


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


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
