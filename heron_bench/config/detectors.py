"""A detector as the user names it, in a benchmark or on the command line."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, field_serializer, model_validator

from heron_bench.config import plugins
from heron_bench.storage import Value, parse_storable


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

    @field_serializer("options", when_used="json")
    def _keep_infinity(self, options: dict[str, JsonValue]) -> Any:
        return parse_storable(json.dumps(options))

    def checked(self) -> Self:
        plugins.DETECTOR.check(self.name)
        return self

    def located(self, folder: Path) -> Self:
        """The same detector, with any file found from `folder`."""
        return self.model_copy(update={"name": plugins.located(self.name, folder)})
