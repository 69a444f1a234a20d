"""The kinds of value that a benchmark's keys take."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

T = TypeVar("T")


def _refuse_truth_values(value: object) -> object:
    # YAML reads `yes` and `on` as true, which would otherwise count as 1.
    if isinstance(value, bool):
        raise ValueError("It must be a number")
    return value


Number = Annotated[float, BeforeValidator(_refuse_truth_values), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_refuse_truth_values)]
Count = Annotated[Whole, Field(ge=1)]
Rate = Annotated[Number, Field(gt=0, le=1)]
Epochs = Annotated[Number, Field(gt=0, le=100_000)]


def _usable_name(name: str) -> str:
    if name == "all":
        raise ValueError('Tables use "all" for pooled rows. Choose another name')
    if not name.strip(". ") or not name.isprintable() or set(name) & set("/\\"):
        raise ValueError(f"{name!r} cannot be a name. Use printable text with no slash")
    return name


Name = Annotated[str, Field(max_length=100), AfterValidator(_usable_name)]


def listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _require_distinct(names: Iterable[object]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f'It lists "{name}" {count} times. Each may appear once')


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("It needs at least one entry")
    _require_distinct(getattr(value, "name", value) for value in values)
    return values


Several = Annotated[tuple[T, ...], BeforeValidator(listed), AfterValidator(_distinct)]
