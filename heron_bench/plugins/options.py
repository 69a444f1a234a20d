"""A plug-in's options: its keyword arguments, checked against their annotations."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, Field, JsonValue, ValidationError, create_model

from heron_bench.config.messages import explain
from heron_bench.errors import InputError, suggest
from heron_bench.plugins.resolving import Plugin
from heron_bench.storage import parse_storable


@dataclass(frozen=True)
class Configured:
    create: Callable[[], Any]
    """Makes a new instance. A function becomes the one method of an object."""
    instance: Any
    version: str
    options: dict[str, JsonValue]
    """All that have a plain value."""
    chosen: dict[str, JsonValue]
    """Those that differ from their defaults."""


def configure(plugin: Plugin, given: dict[str, JsonValue], method: str) -> Configured:
    """Set a plug-in up once, to find what is wrong with it. A function is called as `method`."""
    values, chosen = _values(plugin, given)
    create: Callable[[], Any] = partial(plugin.code, **values)
    if not inspect.isclass(plugin.code):
        create = partial(SimpleNamespace, **{method: create})
    try:
        instance = create()
    except (Exception, SystemExit) as error:
        raise InputError(f"{plugin.title} cannot be set up: {str(error).rstrip('.')}.") from error
    stated = parse_storable(json.dumps(values, default=_plain))
    version = plugin.version_with(instance)
    return Configured(create, instance, version, stated, {key: stated[key] for key in chosen})


def option_parameters(plugin: Plugin) -> dict[str, inspect.Parameter]:
    try:
        parameters = list(inspect.signature(plugin.code).parameters.values())
    except ValueError:
        return {}  # Compiled code need not state a signature.
    if not inspect.isclass(plugin.code):
        handed = plugin.kind.parameters
        has_star = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        if len(parameters) < len(handed) and not has_star:
            raise InputError(
                f"{plugin.title} takes {'too few arguments' if parameters else 'no argument'}. "
                f"It is called with the {' and the '.join(handed)}."
            )
        parameters = parameters[len(handed) :]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _values(plugin: Plugin, given: dict[str, JsonValue]) -> tuple[dict[str, Any], list[str]]:
    """Every option's value, and the names of those that differ from their defaults."""
    parameters = option_parameters(plugin)
    for key in given.keys() - parameters.keys():
        remedy = suggest(key, parameters) if parameters else "It takes none."
        raise InputError(f'{plugin.title} has no option "{key}". {remedy}')
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            remedy = plugin.kind.how_to_set.format(key=key)
            raise InputError(f'{plugin.title} needs the option "{key}". {remedy}.')
    fields: dict[str, Any] = {
        f"option_{index}": (_option_type(plugin.code, parameters[key]), Field(alias=key))
        for index, key in enumerate(given)
    }
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    schema = create_model("Options", __config__=config, **fields)
    try:
        values = dict(zip(given, dict(schema.model_validate(given)).values(), strict=True))
    except ValidationError as error:
        place, message = explain(error, schema)
        raise InputError(f'The option "{place[0]}" of {plugin.name}: {message}') from None
    # A default that is not plain data, such as a dataclass's factory, is left to the plug-in.
    plain = (str, int, float, type(None))
    defaults = {key: p.default for key, p in parameters.items() if isinstance(p.default, plain)}
    return defaults | values, [key for key in values if values[key] != parameters[key].default]


def _option_type(code: Any, parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        function = inspect.unwrap(code.__init__ if inspect.isclass(code) else code)
        try:
            return eval(annotation, getattr(function, "__globals__", {}))
        except Exception:  # It is prose, or a type that only type checkers import.
            annotation = parameter.empty
    if annotation is not parameter.empty:
        return annotation
    return {bool: bool, int: int | float, float: float, str: str}.get(type(parameter.default), Any)


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
