"""How users name a detector, a trigger or a method. Checking a name imports nothing."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import JsonValue, field_serializer, model_validator

from heron_bench import registry
from heron_bench.errors import InputError, suggest
from heron_bench.storage import Value, parse_storable

log = logging.getLogger(__name__)


class Address(NamedTuple):
    place: Path | str
    """A file, or the name of a module."""
    attribute: str

    @classmethod
    def parse(cls, name: str) -> "Address | None":
        """None for a bare name, which is a built-in's or an entry point's."""
        place, _, attribute = name.rpartition(":")
        if not _is_dotted_name(attribute):
            return None
        if place.endswith(".py"):
            return cls(Path(place), attribute)
        return cls(place, attribute) if _is_dotted_name(place) else None


@dataclass(frozen=True)
class PluginKind:
    noun: str
    builtins: Mapping[str, registry.Builtin]
    usual_function: str
    parameters: tuple[str, ...]
    """What a function is called with. Its further parameters are its options."""
    how_to_set: str
    """How the user gives an option, with `{key}` for its name."""

    def installed(self) -> metadata.EntryPoints:
        return entry_points(f"heron_bench.{self.noun}s", tuple(sys.path))

    def check(self, name: str) -> str:
        if name not in self.builtins:
            self.address(name)
        else:
            for hidden in self.installed().select(name=name):
                _warn_once(
                    f'"{name}" means the built-in {self.noun}. For the one that '
                    f"{package_of(hidden)} installed under that name, write {hidden.value}."
                )
        return name

    def address(self, name: str) -> Address:
        """Where the code of a name that is not built in lies."""
        if address := Address.parse(name):
            return address
        if name.endswith(".py"):
            raise InputError(
                f'"{name}" names a file only. Add the function, as in {name}:{self.usual_function}.'
            )
        installed = self.installed()
        points = sorted(installed.select(name=name), key=package_of)
        if not points:
            known = dict.fromkeys([*self.builtins, *sorted(installed.names)])
            raise InputError(
                f'There is no {self.noun} "{name}". {suggest(name, known)} '
                "For your own, write file.py:function or package.module:function."
            )
        if len({point.value for point in points}) > 1:
            choices = " or ".join(f"{point.value} ({package_of(point)})" for point in points)
            raise InputError(f'Several packages install a {self.noun} "{name}". Write {choices}.')
        point = points[0]
        if not point.attr:
            raise InputError(
                f'The entry point "{name}" of {package_of(point)} names a module only. '
                f"Make it {point.module}:{self.usual_function}."
            )
        return Address(point.module, point.attr)


DETECTOR = PluginKind("detector", registry.DETECTORS, "detect", ("suspect",), "Pass -o {key}=VALUE")
_IN_A_BENCHMARK = "Add options: {{{key}: VALUE}}"
TRIGGER = PluginKind(
    "trigger", registry.TRIGGERS, "rewrite", ("text", "generator"), _IN_A_BENCHMARK
)
METHOD = PluginKind("method", registry.METHODS, "train", ("run",), _IN_A_BENCHMARK)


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
        DETECTOR.check(self.name)
        return self

    def located(self, folder: Path) -> Self:
        """The same detector, with its file and those that its options name found from `folder`."""
        # A TrojAI command runs in a folder even when no option names one.
        options = {"folder": "."} | self.options if self.name == "trojai" else self.options
        paths = self.paths | existing_paths(options, folder)
        return self.model_copy(update={"name": located(self.name, folder), "paths": paths})

    def with_options(self, options: dict[str, JsonValue]) -> Self:
        """With options from the command line, whose paths start from the current folder."""
        paths = self.paths | existing_paths(options, Path.cwd())
        return self.model_copy(update={"options": self.options | options, "paths": paths})


class LoadedSpec(DetectorSpec, frozen=True):
    """What a worker is sent, which has to find the very files that the command found."""

    checksums: dict[str, dict[str, str]]


def located(name: str, folder: Path) -> str:
    """The same name, with any file in it found from `folder`."""
    match Address.parse(name):
        case (Path() as file, attribute):
            return f"{(folder / file.expanduser()).resolve()}:{attribute}"
    return name


def texts_in(value: object) -> Iterator[str]:
    """The strings in an option's value that could be paths, in the spelling that `Path` gives."""
    match value:
        case str() if value and "\0" not in value:
            yield str(Path(value))
        case list() | dict():
            for each in value.values() if isinstance(value, dict) else value:
                yield from texts_in(each)


def path_from(folder: Path, text: str) -> str:
    # Unlike those of `Path`, the functions of `os.path` take any text without raising.
    return os.path.realpath(folder / os.path.expanduser(text))  # noqa: PTH111


def existing_paths(options: Mapping[str, object], folder: Path) -> dict[str, str]:
    """The full path of each text in `options` that names a file or a folder, from `folder`."""
    paths = {text: path_from(folder, text) for text in texts_in(options)}
    return {text: path for text, path in paths.items() if os.path.exists(path)}  # noqa: PTH110


def shown_name(name: str) -> str:
    """As shown in tables, which should not carry a machine's paths."""
    match Address.parse(name):
        case (Path() as file, attribute):
            return f"{file.name}:{attribute}"
    return name


@cache
def entry_points(group: str, import_path: tuple[str, ...]) -> metadata.EntryPoints:
    """Looking reads a file of every installed package, so it is done once for an import path."""
    return metadata.entry_points(group=group)


def package_of(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
