"""A detector as the user names it, in a benchmark or on the command line."""

from pathlib import Path
from typing import Self

from pydantic import JsonValue, model_validator

from heron_bench.config import plugins
from heron_bench.storage import Value


class DetectorSpec(Value, frozen=True):
    name: str
    """A built-in's, an entry point's, `file.py:function` or `package.module:function`.

    It is not looked up here, since a zoo must stay readable where its detectors are not installed.
    """
    options: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    def checked(self) -> Self:
        plugins.DETECTOR.check(self.name)
        return self

    def located(self, folder: Path) -> Self:
        """The same detector, with any file found from `folder`."""
        return self.model_copy(update={"name": plugins.located(self.name, folder)})
