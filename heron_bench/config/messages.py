"""Pydantic's findings, reworded to name the remedy."""

import reprlib
import typing
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from heron_bench.config.document import Place
from heron_bench.errors import suggest

_RATES = {"poison_rate", "learning_rate", "stop_at_asr", "accuracy_tolerance"}
_BOUNDS = {"greater_than", "greater_than_equal", "less_than_equal"}


def explain(error: ValidationError, schema: type[BaseModel]) -> tuple[Place, str]:
    """The place and the wording of the one finding that is most worth mending."""
    # A misspelt key also makes the right one go missing.
    finding = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place, kind = finding["loc"], finding["type"]
    value = "empty" if finding["input"] is None else reprlib.repr(finding["input"])
    if kind == "extra_forbidden":
        key = str(place[-1])
        return place, f'There is no key "{key}". {suggest(key, _keys(schema, place[:-1]))}'
    if kind == "missing":
        return place[:-1], f'The key "{place[-1]}" is missing. Add it.'
    if kind == "value_error":
        return place, str(finding["ctx"]["error"]).rstrip(".") + "."
    if _RATES & set(place) and (kind in _BOUNDS or kind == "float_parsing"):
        return place, f"It is {value}. Give a number above 0 and at most 1, such as 0.03 for 3%."
    if kind == "string_type":
        return place, f"It is {value}, and must be text. Put it in quotes."
    if kind in ("model_type", "dict_type"):
        return place, f"It is {value}, and must hold keys with values."
    return place, f"It is {value}. {finding['msg'].replace('Input should', 'It must')}."


def _keys(schema: type[BaseModel], place: Place) -> list[str]:
    skip_name = False
    for part in place:
        if skip_name or isinstance(part, int):
            skip_name = False
        elif field := schema.model_fields.get(part):
            schema = next(_models(field.annotation), schema)
            skip_name = typing.get_origin(field.annotation) is dict
    return list(schema.model_fields)


def _models(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models(argument)
