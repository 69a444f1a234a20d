"""Reading a benchmark from a file or a dict, with errors that name the place and the remedy."""

import reprlib
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from yaml.constructor import SafeConstructor
from yaml.representer import SafeRepresenter

from heron_bench import registry
from heron_bench.config.schema import Benchmark
from heron_bench.errors import InputError, suggest

Place = Sequence[str | int]

MOST_BYTES = 256 * 1024
MOST_DEPTH = 20
MOST_VALUES = 200_000

_RATES = {"poison_rate", "learning_rate", "stop_at_asr", "accuracy_tolerance"}
_BOUNDS = {"greater_than", "greater_than_equal", "less_than_equal"}


class Document:
    """A YAML file or a dict, as a tree of nodes. Only a file's nodes know their lines."""

    def __init__(self, source: Path | Mapping[str, Any]) -> None:
        self.path = source if isinstance(source, Path) else None
        self.folder = self.path.absolute().parent if self.path else Path.cwd()
        self._title = str(self.path or "The benchmark")
        try:
            if isinstance(source, Path):
                self._root = self._compose(source)
            else:
                self._root = _Representer(sort_keys=False).represent_data(dict(source))
            self._check_nodes()
            self.data: object = self._root and SafeConstructor().construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(
                f"{self._title}, line {line}: this is not YAML: {error.problem}."
            ) from None
        except yaml.YAMLError:
            raise InputError(f"{self._title} is not UTF-8 text. Save it as UTF-8.") from None
        except InputError:
            raise
        except ValueError as error:
            raise self.error((), f"a value is no valid date ({error}). Quote it.") from None

    def error(self, place: Place, message: str) -> InputError:
        """An error that names as much of `place` as the file really has, and its line."""
        node, named, shown = self._root, None, ""
        for part in place:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if pair[0].value == str(part)]
                if not found:
                    break
                named, node = found[-1]
                shown += f".{part}"
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                named = node = node.value[part]
                shown += f"[{part}]"
        where = f"{self._line_of(named)}, {shown.lstrip('.')}" if named else self._title
        return InputError(f"{where}: {message}")

    def _line_of(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}" if self.path else self._title

    def _compose(self, path: Path) -> Any:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is over the limit of {MOST_BYTES // 1024} kB for a benchmark."
            )
        content, depth = path.read_bytes(), 0
        for event in yaml.parse(content, yaml.SafeLoader):  # Composing recurses.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_depth(depth)
        return yaml.compose(content, yaml.SafeLoader)

    def _check_depth(self, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise InputError(f"{self._title} is nested deeper than the limit of {MOST_DEPTH}.")

    def _check_nodes(self) -> None:
        """Refuse repeated keys, which YAML drops in silence, and aliases that nest or multiply."""
        waiting, seen = [(self._root, 0)], 0
        while waiting:
            node, depth = waiting.pop()
            self._check_depth(depth)
            children = []
            if isinstance(node, yaml.SequenceNode):
                children = node.value
            elif isinstance(node, yaml.MappingNode):
                self._refuse_repeats([key for key, _ in node.value])
                children = [child for pair in node.value for child in pair]
            waiting.extend((child, depth + 1) for child in children)
            if (seen := seen + len(children)) > MOST_VALUES:
                raise InputError(f"{self._title} expands past the limit of {MOST_VALUES:,} values.")

    def _refuse_repeats(self, keys: list[yaml.Node]) -> None:
        seen = set()
        for key in keys:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise InputError(
                        f'{self._line_of(key)}: the key "{key.value}" appears twice. Keep one.'
                    )
                seen.add(key.value)


class _Representer(SafeRepresenter):
    """Also takes what a script has at hand, such as paths, ranges and NumPy's numbers."""

    def represent_other(self, value: Any) -> yaml.Node:
        if isinstance(value, PurePath):
            return self.represent_data(str(value))
        if hasattr(value, "tolist"):
            return self.represent_data(value.tolist())
        if isinstance(value, Mapping | range):
            return self.represent_data(list(value) if isinstance(value, range) else dict(value))
        raise InputError(
            f"The benchmark holds {value!r:.80}. It may hold only text, numbers, lists and dicts."
        )


_Representer.add_multi_representer(object, _Representer.represent_other)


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


@dataclass(frozen=True)
class BenchmarkFile:
    """A benchmark with its source, so that later checks can point at a line too."""

    benchmark: Benchmark
    document: Document

    @property
    def path(self) -> Path | None:
        """None for a benchmark that was given as a dict."""
        return self.document.path

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return self.document.folder

    def error(self, place: Place, message: str) -> InputError:
        return self.document.error(place, message)

    @contextmanager
    def blaming(self, place: Place, prefix: str = "") -> Iterator[None]:
        """Give any bad input that a block finds its line in this file."""
        try:
            yield
        except InputError as error:
            raise self.error(place, f"{prefix}{error}") from None


def load_benchmark(source: str | Path | Mapping[str, Any]) -> BenchmarkFile:
    """From a built-in benchmark's name, a YAML file's path, or a dict with the same keys."""
    document = Document(source if isinstance(source, Mapping) else _find(str(source)))
    default_name = document.path.stem if document.path else "benchmark"
    if not isinstance(document.data, dict):
        raise document.error((), "A benchmark holds keys such as datasets, victims and triggers.")
    try:
        benchmark = Benchmark.model_validate({"name": default_name} | document.data)
    except ValidationError as error:
        raise document.error(*explain(error, Benchmark)) from None
    triggers = [trigger.name for trigger in benchmark.triggers]
    for name, intensity in benchmark.intensities.items():
        for trigger in intensity.overrides:
            if trigger not in triggers:
                raise document.error(
                    ("intensities", name, "overrides", trigger),
                    f'This benchmark has no trigger "{trigger}". {suggest(trigger, triggers)}',
                )
    return BenchmarkFile(benchmark, document)


def _find(name: str) -> Path:
    builtins = registry.builtin_benchmarks()
    if name in builtins:
        return builtins[name]
    if Path(name).is_file():
        return Path(name)
    raise InputError(
        f'"{name}" is neither a file nor a built-in benchmark. {suggest(name, builtins)}'
    )
