"""From a name to its function or class, and to the version of that code."""

import inspect
import operator
import pkgutil
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, get_type_hints

from heron_bench.config.plugins import Address, PluginKind, shown_name
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import digest
from heron_bench.plugins.source import Source, import_file, import_module


@dataclass(frozen=True)
class Plugin:
    kind: PluginKind
    name: str
    """As shown in tables."""
    code: Any
    version: str
    """The one that a built-in states, and otherwise a digest of the source."""
    source: Source | None = None
    """None for a built-in, and for an object that was handed over in Python."""
    is_file: bool = False
    is_builtin: bool = False

    @property
    def title(self) -> str:
        return f"The {self.kind.noun} {self.name}"

    @property
    def form(self) -> Literal["function", "class", "instance"]:
        if inspect.isclass(unwrap_partial(self.code)):
            return "class"
        if self.source is None and any(hasattr(self.code, name) for name in ("scan", "fit")):
            return "instance"
        return "function" if callable(self.code) else "instance"

    def attribute(self, name: str, default: Any = None) -> Any:
        """One that the code states, such as `threshold`. A partial has those of its function."""
        return getattr(self.code, name, getattr(unwrap_partial(self.code), name, default))

    @cached_property
    def options(self) -> dict[str, inspect.Parameter]:
        """The parameters that a user may set, each annotated with the type to check it against."""
        if self.form == "instance":
            return {}
        try:
            parameters = list(inspect.signature(self.code).parameters.values())
        except ValueError:
            return {}  # Compiled code need not state a signature.
        if self.form == "function":
            handed = self.kind.parameters
            has_star = any(p.kind is p.VAR_POSITIONAL for p in parameters)
            if len(parameters) < len(handed) and not has_star:
                raise InputError(
                    f"{self.title} takes {'too few arguments' if parameters else 'no argument'}. "
                    f"It is called with the {' and the '.join(handed)}."
                )
            parameters = parameters[len(handed) :]
        return {
            p.name: p.replace(annotation=_option_type(unwrap_partial(self.code), p))
            for p in parameters
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }

    def version_with(self, instance: object) -> str:
        """With what an instance says that it depends on, such as a script or a file of weights."""
        if not callable(fingerprint := getattr(instance, "fingerprint", None)):
            return self.version
        try:
            stated = fingerprint()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.title} gives no fingerprint: {describe(error)}") from error
        if not isinstance(stated, str):
            raise InputError(f"{self.title} has the fingerprint {stated!r:.80}. Make it a string.")
        return f"{self.version}+{digest(stated)}"


def resolve(kind: PluginKind, name: str) -> Plugin:
    """Import what `name` stands for. A file's path must be absolute by now."""
    if name in kind.builtins:
        code = pkgutil.resolve_name(kind.builtins[name].code)
        return Plugin(kind, name, code, str(code.version), is_builtin=True)
    address = kind.address(name)
    module, source = _import(kind, address)
    code = _attribute(kind, module, address)
    source = source.with_data(getattr(code, "data_files", ()))
    # An entry point keeps its name when it is pointed at other code.
    version = digest(source.digest, source.name_of(source.main), address.attribute)
    return Plugin(kind, shown_name(name), code, version, source, isinstance(address.place, Path))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def unwrap_partial(code: Any) -> Any:
    return unwrap_partial(code.func) if isinstance(code, partial) else code


def _option_type(code: Any, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        function = inspect.unwrap(code.__init__ if inspect.isclass(code) else code)
        # One at a time, since another may be prose, or a type that only type checkers import.
        alone = SimpleNamespace(__annotations__={"option": parameter.annotation})
        with suppress(Exception):
            namespace = getattr(function, "__globals__", {})
            return get_type_hints(alone, namespace, include_extras=True)["option"]
    return {bool: bool, int: int | float, float: float, str: str}.get(type(parameter.default), Any)


def _import(kind: PluginKind, address: Address) -> tuple[ModuleType, Source]:
    place = address.place
    if isinstance(place, Path) and not place.is_file():
        raise InputError(f"The {kind.noun}'s file, {place}, does not exist.")
    try:
        return import_file(place) if isinstance(place, Path) else import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            file = f"{str(place).replace('.', '/')}.py:{address.attribute}"
            raise InputError(
                f'There is no module "{error.name}". Install its package, or name a file, '
                f"as in {file}."
            ) from error
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(place)]
        where = f"{place}, line {lines[-1]}," if lines else place
        raise InputError(f"{where} cannot be imported: {describe(error)}") from error


def _attribute(kind: PluginKind, module: ModuleType, address: Address) -> Any:
    try:
        code = operator.attrgetter(address.attribute)(module)
    except AttributeError:
        code = None
    if callable(code):
        return code
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and str(getattr(value, "__module__", "")).startswith(module.__name__)
    ]
    remedy = f"Add `def {address.attribute}({', '.join(kind.parameters)})` to it."
    raise InputError(
        f'{address.place} has no function or class "{address.attribute}". '
        f"{suggest(address.attribute, own) if own else remedy}"
    )
