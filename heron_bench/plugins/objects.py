"""A plug-in that is handed over as a Python object: its version, its copies and its pickle.

There may be no source file, so the version is a digest of bytecode and values. It follows the
user's own code as far as that goes, and knows a library's functions and classes by name only.
"""

import copy
import dis
import importlib.util
import inspect
import io
import linecache
import marshal
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
from xxhash import xxh3_128_hexdigest

from heron_bench.config.plugins import PluginKind
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.plugins.plugin import Plugin, describe, unwrap_partial
from heron_bench.plugins.source import HARNESS, Source, checksum

# These are libraries even when they are installed from a checkout.
_LIBRARIES = {HARNESS, "torch", "transformers"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SCALARS = {type(None), type(...), bool, int, float, complex, str, bytes}
_CALL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CACHED_FUNCTION = type(lru_cache(len))
_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
# What Python and pydantic note on a class: line numbers, addresses and caches.
_CLASS_NOTES = (
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotat", "__signature__", "_abc_"),
    *("__pydantic_core", "__pydantic_parent", "__pydantic_s", "__pydantic_validator"),
)


class ObjectPlugin:
    """Holds the object itself in this process, and its pickle in any other."""

    def __init__(self, kind: PluginKind, code: object) -> None:
        target = unwrap_partial(code)
        self.name = str(getattr(code, "__name__", getattr(target, "__name__", "")))
        self.name = self.name or type(target).__name__
        walk = _Walk(str(getattr(target, "__module__", "")).partition(".")[0])
        try:
            version = digest(walk.digest(code), _data_digest(target))
        except RecursionError:
            raise InputError(
                f"The {kind.noun} {self.name} refers to a value that is nested too deeply to be "
                "given a version. Build that value inside it."
            ) from None
        self._contents: _Contents | None = _Contents(
            Plugin(kind, self.name, code, version),
            {file: linecache.getlines(file) for file in walk.files},
            walk.imported,
        )
        self._uncopyable: list[object] | None = walk.uncopyable
        self._pickle = b""

    def load(self) -> Plugin:
        if self._contents is None:
            try:
                self._contents = cloudpickle.loads(self._pickle)
            except Exception as error:
                raise InputError(f"{self.name} cannot be unpickled: {describe(error)}") from error
            self._contents.install()
        return self._contents.plugin

    def fresh(self) -> Any:
        """A function or a class as it is, and a copy of anything that has state."""
        code = self.load().code
        if isinstance(unwrap_partial(code), type | FunctionType):
            return code
        if self._uncopyable is None:
            walk = _Walk("")
            walk.digest(code)
            self._uncopyable = walk.uncopyable
        return _copy(code, self._uncopyable)

    def __getstate__(self) -> dict[str, object]:
        if not self._pickle:
            try:
                self._pickle = _pickle_by_value(self._contents)
            except Exception as error:
                raise InputError(
                    f"{self.name} cannot be sent to a worker, because something that it refers to "
                    f"cannot be pickled ({describe(error)}). Create that inside it, or pass "
                    "local=True."
                ) from error
        return {"name": self.name, "_pickle": self._pickle, "_contents": None, "_uncopyable": None}


@dataclass(frozen=True)
class _Contents:
    plugin: Plugin
    lines: dict[str, list[str]]
    """The source by file or notebook cell, for a worker's tracebacks."""
    imported: dict[str, ModuleType]
    """The user's modules that a function imports only when it is called."""

    def install(self) -> None:
        for file, lines in self.lines.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        sys.modules.update(self.imported)


def _pickle_by_value(value: object) -> bytes:
    """A worker may lack the user's modules, or have other versions of them."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name not in registered and _is_users(module) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        file = io.BytesIO()
        _Pickler(file).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        # Otherwise a function under `functools.cache` goes by a name that no worker knows.
        if isinstance(value, _CACHED_FUNCTION) and _is_users_module(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _copy(instance: object, uncopyable: list[Any]) -> object:
    """A deep copy, which shares only what cannot be copied, such as a lock or an open file."""
    copies = {id(each): each for each in uncopyable}
    by_hand = [each for each in uncopyable if _has_users_state(each)]
    copies |= {id(each): object.__new__(type(each)) for each in by_hand}
    for each in by_hand:
        vars(copies[id(each)]).update(copy.deepcopy(vars(each), copies))
    return copy.deepcopy(instance, copies)


def _data_digest(code: object) -> str:
    """Of its `data_files`, which lie beside its module or else in the current folder."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    main = Path(getattr(module, "__file__", None) or "__main__").absolute()
    return Source(main.parent, main, {}).with_data(getattr(code, "data_files", ())).digest


class _Walk:
    """Digests a value and all that it refers to, leaving out addresses, files and line numbers."""

    def __init__(self, package: str) -> None:
        self._package = None if package in _LIBRARIES | sys.stdlib_module_names else package
        """The plug-in's own package is followed even if it is installed."""
        self._seen: dict[int, tuple[object, str]] = {}
        self.files: set[str] = set()
        self.imported: dict[str, ModuleType] = {}
        self.uncopyable: list[object] = []

    def digest(self, value: object) -> str:
        if type(value) in _SCALARS:
            return xxh3_128_hexdigest(value) if isinstance(value, bytes) else ascii(value)
        if id(value) not in self._seen:
            # The value is kept so that its id is not reused. A name stands for it in a cycle.
            name = value.__qualname__ if isinstance(value, type | FunctionType) else ""
            self._seen[id(value)] = value, f"cycle {name}"
            parts = [type(value).__name__, *map(self.digest, self._parts(value))]
            self._seen[id(value)] = value, xxh3_128_hexdigest("\0".join(parts).encode())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[object]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [ascii(value).encode()] if set(map(type, value)) <= _SCALARS else list(value)
        if kind in (dict, MappingProxyType):
            return [list(value), list(value.values())]
        if isinstance(value, set | frozenset):
            return [sorted(map(self.digest, value))]
        if torch and isinstance(value, torch.Tensor):
            if not value.is_leaf:
                self.uncopyable.append(value)
            if value.is_meta:
                return [str(value.dtype), tuple(value.shape)]
            flat = value.detach().to_dense().cpu().contiguous().flatten()
            content = xxh3_128_hexdigest(flat.view(torch.uint8).numpy())
            return [str(value.dtype), tuple(value.shape), content]
        match value:
            case CodeType():
                return _code_parts(value)
            case FunctionType():
                return self._function_parts(value)
            case type():
                return self._class_parts(value)
            case ModuleType():
                self.uncopyable.append(value)
                file = Path(vars(value).get("__file__") or "")
                is_read = self._follows(value) and file.is_file()
                return [value.__name__, checksum(file) if is_read else None]
            case property():
                return [value.fget, value.fset, value.fdel]
            case staticmethod() | classmethod():
                return [value.__func__]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        return self._instance_parts(value)

    def _function_parts(self, function: FunctionType) -> list[object]:
        code, namespace = function.__code__, function.__globals__
        closure = [_cell_value(cell) for cell in function.__closure__ or ()]
        module = sys.modules.get(namespace.get("__name__", ""))
        if module and vars(module) is namespace and not self._follows(module):
            # A library's decorator may hold a function of the user's.
            is_public = _is_importable(function) and not self._follows(inspect.getmodule(function))
            return [module.__name__, function.__qualname__, None if is_public else closure]
        self.files.add(code.co_filename)
        blocks = list(_nested_code(code))
        instructions = [each for block in blocks for each in dis.get_instructions(block)]
        loaded = {each.argval for each in instructions if each.opname in _LOADS}
        used = {name: namespace[name] for name in sorted(loaded) if name in namespace}
        mentioned = {each.argval for each in instructions if isinstance(each.argval, str)}
        reached = [*closure, *used.values(), *self._import(instructions, namespace)]
        return [
            *(code, function.__defaults__, function.__kwdefaults__, function.__annotations__),
            vars(function),
            list(used),
            *(self._as_used(each, mentioned) for each in reached),
        ]

    def _as_used(self, value: object, names: set[str], above: tuple[object, ...] = ()) -> object:
        """Of a module of the user's, only the attributes that a function mentions count."""
        if not isinstance(value, ModuleType) or not self._follows(value) or value in above:
            return value
        used = sorted(names & vars(value).keys() - {"__file__", "__path__"})
        return {name: self._as_used(vars(value)[name], names, (*above, value)) for name in used}

    def _import(
        self, instructions: list[dis.Instruction], namespace: dict[str, Any]
    ) -> Iterator[ModuleType]:
        """The user's modules that a function's own import statements name."""
        instructions = [each for each in instructions if each.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname != "IMPORT_NAME":
                continue
            level, names = (each.argval for each in instructions[index - 2 : index])
            with suppress(Exception):  # The function meets the same error, and shows its line.
                name = "." * level + instruction.argval
                name = importlib.util.resolve_name(name, namespace.get("__package__"))
                top = name.partition(".")[0]
                spec = importlib.util.find_spec(top)
                if spec and _is_users_place(top, spec.origin, spec.submodule_search_locations):
                    yield __import__(name, fromlist=names)
                    loaded = list(sys.modules.items())
                    self.imported |= {key: m for key, m in loaded if key.partition(".")[0] == top}

    def _class_parts(self, cls: type) -> list[object]:
        is_own = self._follows(sys.modules.get(cls.__module__)) or not _is_importable(cls)
        if not (is_own and cls.__flags__ & _WRITTEN_IN_PYTHON):
            stated = vars(cls).get("version") if cls.__module__.startswith(HARNESS) else None
            return [cls.__module__, cls.__qualname__, stated]
        members = {k: v for k, v in sorted(vars(cls).items()) if not k.startswith(_CLASS_NOTES)}
        return [cls.__name__, cls.__bases__, members]

    def _instance_parts(self, value: Any) -> list[object]:
        """What pickle would store."""
        try:
            reduced = value.__reduce_ex__(4)
        except RecursionError:
            raise
        except Exception:
            if not hasattr(type(value), "__deepcopy__"):
                self.uncopyable.append(value)
            return [type(value), vars(value) if _has_users_state(value) else None]
        if isinstance(reduced, str):  # A global, such as a function under `functools.cache`.
            return [reduced, getattr(value, "__wrapped__", None)]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _follows(self, module: ModuleType | None) -> bool:
        if module is None:
            return False
        return module.__name__.partition(".")[0] in (self._package, "__main__") or _is_users(module)


def _code_parts(code: CodeType) -> list[object]:
    return [
        *(code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, code.co_varnames),
        *(code.co_argcount, code.co_kwonlyargcount, code.co_flags & _CALL_FLAGS),
    ]


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


def _is_importable(code: type | FunctionType) -> bool:
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code


def _has_users_state(value: object) -> bool:
    cls = type(value)
    is_plain = cls.__new__ is object.__new__ and hasattr(value, "__dict__")
    return is_plain and (_is_users_module(cls.__module__) or not _is_importable(cls))


def _is_users_module(name: str) -> bool:
    return name == "__main__" or name not in sys.modules or _is_users(sys.modules[name])


def _is_users(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    names = vars(module)  # `getattr` would wake a lazy module.
    return _is_users_place(module.__name__, names.get("__file__"), names.get("__path__"))


def _is_users_place(name: str, file: str | None, folders: Any) -> bool:
    """Whether a module is neither installed nor part of Python. A package may have no file."""
    if name.partition(".")[0] in _LIBRARIES or (file and not file.endswith(".py")):
        return False
    place = file or next(iter(folders or ()), None)
    if not place or place.startswith(_STANDARD_LIBRARY):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(place).parts)
