"""A plug-in's options, and the files that they name, which are part of its identity.

Nothing in an option says whether it is an input or an output. So a plug-in's calls are watched, and
a file that it writes keeps the checksum that it had before, or none if the plug-in made it.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import EnumType
from functools import cache, lru_cache, partial
from pathlib import Path, PurePath
from types import NoneType, SimpleNamespace
from typing import Any, Literal, get_args, get_origin

from pydantic import ConfigDict, Field, JsonValue, ValidationError, create_model

from heron_bench.config.file import explain
from heron_bench.config.plugins import path_from, texts_in
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import digest
from heron_bench.plugins.plugin import Plugin
from heron_bench.plugins.source import checksum
from heron_bench.storage import parse_storable, write_text

Checksums = dict[str, dict[str, str]]
"""By a path as the user wrote it, and then by each file's path from there."""

_watched: list["OptionFiles"] = []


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
    checksums: Checksums
    """Of the files that the options name."""


def configure(
    plugin: Plugin,
    given: dict[str, JsonValue],
    method: str,
    paths: Mapping[str, str],
    cache: Path,
    checksums: Checksums | None = None,
    fresh: Callable[[], Any] | None = None,
) -> Configured:
    """Set a plug-in up once, to find what is wrong with it. A function is called as `method`.

    `paths` says where the files in `given` lie. With `checksums`, they must still have those.
    `fresh` copies a plug-in that has state of its own.
    """
    values, chosen = _values(plugin, given)
    stated = parse_storable(json.dumps(values, default=_plain))
    named = _possible_paths(plugin, given, values)
    arguments = values | {
        key: _reachable(values[key], {text: paths[text] for text in texts if text in paths})
        for key, texts in named.items()
    }
    create: Callable[[], Any] = partial(_instantiate, plugin, fresh, method, arguments)
    outputs = plugin.attribute("output_options", ())
    outputs = [outputs] if isinstance(outputs, str) else outputs
    places = {
        text: Path(paths.get(text) or path_from(Path.cwd(), text))
        for key in named.keys() - outputs
        for text in named[key]
    }
    files = OptionFiles(places, digest(plugin.version, given), cache / "plugin-outputs")
    if checksums is None:
        checksums = files.checksums()
    else:
        files.require_unchanged(checksums)
    if places:
        create = partial(WatchedInstance, create, files, checksums)
    try:
        instance = create()
    except (Exception, SystemExit) as error:
        raise InputError(f"{plugin.title} cannot be set up: {str(error).rstrip('.')}.") from error
    version = plugin.version_with(instance)
    if checksums:
        version += f"+{digest(checksums)}"
    chosen_values = {key: stated[key] for key in chosen}
    return Configured(create, instance, version, stated, chosen_values, checksums)


def _instantiate(
    plugin: Plugin, fresh: Callable[[], Any] | None, method: str, arguments: dict[str, Any]
) -> Any:
    code = fresh() if fresh else plugin.code
    if plugin.form == "function":
        return SimpleNamespace(**{method: partial(code, **arguments)})
    return code(**arguments) if plugin.form == "class" else code


def _possible_paths(
    plugin: Plugin, given: dict[str, JsonValue], values: dict[str, Any]
) -> dict[str, list[str]]:
    """By option, the texts that may name a file. A choice may not, and nor may a separator."""
    if plugin.is_builtin:  # Of the built-ins' options, only those that they list are paths.
        listed = getattr(plugin.code, "output_options", ())
        return {key: list(texts_in(values[key])) for key in listed}
    return {
        key: [
            text
            for text in texts_in(value)
            if isinstance(values[key], PurePath) or any(map(str.isalnum, text))
        ]
        for key, value in given.items()
        if not _is_choice(plugin.options[key].annotation)
    }


def _is_choice(annotation: Any) -> bool:
    if get_origin(annotation) is Literal or isinstance(annotation, EnumType):
        return True
    parts = [part for part in get_args(annotation) if part not in (NoneType, ...)]
    return bool(parts) and all(map(_is_choice, parts))


def _reachable(value: Any, paths: Mapping[str, str]) -> Any:
    """With full paths in place of those that would lead elsewhere from the current folder."""
    match value:
        case str() | PurePath() if value and (text := str(Path(value))) in paths:
            leads_there = path_from(Path.cwd(), text) == paths[text]
            return value if leads_there else type(value)(paths[text])
        case dict() if paths:
            return {key: _reachable(each, paths) for key, each in value.items()}
        case list() | tuple() | set() | frozenset() if paths:
            return type(value)(_reachable(each, paths) for each in value)
    return value


def _values(plugin: Plugin, given: dict[str, JsonValue]) -> tuple[dict[str, Any], list[str]]:
    """Every option's value, and the names of those that differ from their defaults."""
    parameters = plugin.options
    if unknown := [key for key in given if key not in parameters]:
        remedy = suggest(unknown[0], parameters) if parameters else "It takes none."
        raise InputError(f'{plugin.title} has no option "{unknown[0]}". {remedy}')
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            remedy = plugin.kind.how_to_set.format(key=key)
            raise InputError(f'{plugin.title} needs the option "{key}". {remedy}.')
    fields: dict[str, Any] = {
        f"option_{index}": (parameters[key].annotation, Field(alias=key))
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


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


@dataclass(frozen=True)
class OptionFiles:
    places: Mapping[str, Path]
    """By the paths as written. An output need not exist yet."""
    owner: str
    """A digest of the plug-in and its options. One's output may be another's input."""
    notes: Path
    """Holds a folder for each file that a plug-in has written, with a note for each owner."""

    def checksums(self) -> Checksums:
        found: Checksums = {}
        for text, file in self._files():
            note = self._notes_on(file) / self.owner
            with suppress(PermissionError, FileNotFoundError):  # A scratch folder is shared.
                if known := note.read_text() if note.is_file() else checksum(file):
                    found.setdefault(text, {})[self._name(text, file)] = known
        return found

    def require_unchanged(self, checksums: Checksums) -> None:
        """On a worker, where the plug-in may have been writing since `checksums` were taken."""
        for text, names in checksums.items():
            for name, expected in names.items():
                file = self.places[text] / name
                if self._notes_on(file).is_dir():
                    continue
                if not file.is_file():
                    raise InputError(f"{file}, which an option names, is not there.")
                if _checksum_at(file, file.stat().st_ctime_ns) != expected:
                    raise InputError(
                        f"{file}, which an option names, has changed since the command began. If "
                        "it was edited, repeat the command. If the detector writes it, list the "
                        "option in its output_options."
                    )

    @contextmanager
    def watching(self, checksums: Checksums) -> Iterator[None]:
        """Note the files that the plug-in writes meanwhile, and not those that a user edits."""
        _install_hook()
        before = self._change_times()
        _watched.append(self)
        try:
            yield
        finally:
            _watched.pop()
            for (text, file), _ in self._change_times().items() - before.items():
                note = self._notes_on(file) / self.owner
                if ((text, file) not in before or note.parent.is_dir()) and not note.exists():
                    with suppress(OSError):  # Without the note, the next command scans again.
                        write_text(note, checksums.get(text, {}).get(self._name(text, file), ""))

    def mark_written(self, file: Path) -> None:
        if any(file.is_relative_to(place) for place in self.places.values()):
            with suppress(OSError):
                self._notes_on(file).mkdir(parents=True, exist_ok=True)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for text, place in self.places.items():
            for file in (place, *_files_outside_zoos(place)):
                if os.path.isfile(file) and file.parent.name != "__pycache__":  # noqa: PTH113
                    yield text, file

    def _change_times(self) -> dict[tuple[str, Path], tuple[int, int]]:
        times = {}
        for text, file in self._files():
            with suppress(FileNotFoundError):
                status = file.stat()
                times[text, file] = status.st_ctime_ns, status.st_size
        return times

    def _name(self, text: str, file: Path) -> str:
        return file.relative_to(self.places[text]).as_posix()

    def _notes_on(self, file: Path) -> Path:
        return self.notes / digest(str(file))


def _files_outside_zoos(root: Path) -> Iterator[Path]:
    """An option may name a project's folder, and the zoo in it changes with every scan."""
    for folder, subfolders, names in os.walk(root):
        if "heron-zoo.json" in names:
            subfolders.clear()
        else:
            yield from (Path(folder, name) for name in names)


class WatchedInstance:
    """A plug-in's instance, whose methods run under `OptionFiles.watching`."""

    def __init__(self, create: Any, files: OptionFiles, checksums: Checksums) -> None:
        self._watch = files.watching(checksums)
        self._instance = self._watch(create)()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._instance, name)
        return self._watch(attribute) if callable(attribute) else attribute


@lru_cache(maxsize=65536)
def _checksum_at(file: Path, change_time: int) -> str:
    """A worker checks before every scan, and weights are large."""
    return checksum(file)


@cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so there is one for the process."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watched:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if not isinstance(path, int):
            _watched[-1].mark_written(Path(os.path.realpath(os.fsdecode(path))))

    sys.addaudithook(hook)
