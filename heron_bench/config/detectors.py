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
    """As the user wrote them, so that a project keeps its scores when it is moved."""
    paths: dict[str, str] = {}
    """Where the files and folders that they name were found."""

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
        """The same detector, with its file and those that its options name found from `folder`."""
        # A TrojAI command runs in a folder even when no option names one.
        options = {"folder": "."} | self.options if self.name == "trojai" else self.options
        paths = self.paths | plugins.existing_paths(options, folder)
        return self.model_copy(update={"name": plugins.located(self.name, folder), "paths": paths})

    def with_options(self, options: dict[str, JsonValue]) -> Self:
        """With options from the command line, whose paths start from the current folder."""
        paths = self.paths | plugins.existing_paths(options, Path.cwd())
        return self.model_copy(update={"options": self.options | options, "paths": paths})


class LoadedSpec(DetectorSpec, frozen=True):
    """What a worker is sent, which has to find the very files that the command found."""

    checksums: dict[str, dict[str, str]]
