"""A detector as the user names it, in a benchmark or on the command line."""

from pathlib import Path
from typing import Self

from pydantic import JsonValue, field_validator, model_validator

from heron_bench import registry
from heron_bench.errors import InputError, suggest
from heron_bench.storage import Value


class DetectorSpec(Value, frozen=True):
    name: str
    """A built-in name, or `file.py:function`."""
    options: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("name")
    @classmethod
    def _check(cls, name: str) -> str:
        return check_detector_name(name)

    @property
    def file(self) -> Path | None:
        return None if self.name in registry.DETECTORS else Path(self.name.rpartition(":")[0])

    def located(self, folder: Path) -> Self:
        """The same detector, with its file found from `folder`."""
        if self.file is None:
            return self
        path = (folder / self.file.expanduser()).resolve()
        return self.model_copy(update={"name": f"{path}:{self.name.rpartition(':')[2]}"})


def check_detector_name(name: str) -> str:
    file, _, attribute = name.rpartition(":")
    if name in registry.DETECTORS or (file.endswith(".py") and attribute.isidentifier()):
        return name
    if name.endswith(".py"):
        raise InputError(f'"{name}" names a file only. Add the function, as in {name}:detect.')
    raise InputError(
        f'There is no detector "{name}". {suggest(name, registry.DETECTORS)} '
        "For your own, write file.py:function."
    )
