"""A plug-in's source files: hashing them, importing them, and sending them to workers.

The files travel with each task, and not through the zoo, which may be shared with others.
"""

import ast
import hashlib
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import machinery, metadata
from pathlib import Path, PurePath
from types import ModuleType
from typing import Self, TypeVar

from heron_bench.errors import InputError
from heron_bench.hashing import digest

HARNESS = __name__.partition(".")[0]
_MODULE_SUFFIXES = [".py", *machinery.EXTENSION_SUFFIXES]

_opened: list[Path] = []
_checksums_at_import: dict[Path, str] = {}

MOST_BYTES = 10_000_000

T = TypeVar("T")

# Each is private to this user, and lasts as long as it is held here.
_unpacked: dict[str, tempfile.TemporaryDirectory[str]] = {}


@dataclass(frozen=True)
class Source:
    root: Path
    """The folder from which its absolute imports start."""
    main: Path
    checksums: dict[Path, str]
    release: str | None = None
    """The version of the installed package that it belongs to."""

    @property
    def digest(self) -> str:
        """The same wherever the folder lies."""
        named = {self.name_of(path): value for path, value in self.checksums.items()}
        return digest(named, self.release)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def with_data(self, patterns: object) -> Self:
        """With the files, folders or glob patterns beside `main` that it says it opens."""
        patterns = [patterns] if isinstance(patterns, str | PurePath) else patterns
        if not isinstance(patterns, list | tuple):
            raise InputError(f"data_files in {self.main} is {patterns!r:.80}. List file names.")
        files = [file for pattern in patterns for file in _data_files(self.main, str(pattern))]
        return replace(self, checksums=self.checksums | {file: checksum(file) for file in files})


def file_source(file: Path) -> Source:
    """A file, and the modules beside it that it imports, however indirectly."""
    return Source(file.parent, file, _follow([file], file.parent))


def module_source(module: str, file: Path) -> Source:
    """A module, the packages above it, and the modules of its own project that they import."""
    root = file.parents[module.count(".") + (file.stem == "__init__")]
    above = [folder / "__init__.py" for folder in file.parents if root in folder.parents]
    # Other projects lie beside an installed one, and are no part of it.
    own, release = _installed_with(file, root)
    return Source(root, file, _follow([file, *filter(Path.is_file, above)], root, own), release)


def _installed_with(file: Path, root: Path) -> tuple[set[str] | None, str | None]:
    """The top-level names and the version of the package that installed `file`, if one did."""
    for package in metadata.distributions(path=[str(root)]):
        # `Distribution.files` takes seconds over an environment that holds torch.
        listed = [line.split(",")[0] for line in (package.read_text("RECORD") or "").splitlines()]
        if file.relative_to(root).as_posix() in listed:
            return {path.split("/")[0].split(".")[0] for path in listed}, package.version
    return None, None


def _follow(files: Iterable[Path], root: Path, own: set[str] | None = None) -> dict[Path, str]:
    checksums: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (path := waiting.pop()) not in checksums:
            checksums[path] = checksum(path)
            if path.suffix == ".py":
                waiting += _imported_files(path, root, own)
    return checksums


def _imported_files(path: Path, root: Path, own: set[str] | None) -> Iterator[Path]:
    depth = len(path.relative_to(root).parts)
    for level, name in _imports(path.read_bytes()):
        top = name.partition(".")[0]
        is_foreign = top == HARNESS or (own is not None and top not in own)
        if level >= depth or (is_foreign and not level):
            continue
        start = path.parents[level - 1] if level else root
        for stem in itertools.accumulate(name.split("."), Path.joinpath, initial=start):
            files = [stem / "__init__.py", *(Path(f"{stem}{end}") for end in _MODULE_SUFFIXES)]
            yield from (file for file in files if stem != root and file.is_file())


@lru_cache(maxsize=4096)
def _imports(code: bytes) -> list[tuple[int, str]]:
    """The number of leading dots and the dotted name of all that may be a module."""
    try:
        nodes = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError):
        return []  # Importing it reports this, if it is ever imported.
    found = []
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found += [(node.level, prefix + alias.name) for alias in node.names]
    return found


def _data_files(main: Path, pattern: str) -> list[Path]:
    path = PurePath(pattern)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise InputError(
            f'data_files in {main} lists "{pattern}". Name something inside that file\'s folder, '
            "relative to it. For a file elsewhere, take its path as an option."
        )
    found = [each for match in main.parent.glob(pattern) for each in (match, *match.rglob("*"))]
    files = [file for file in found if file.is_file() and file.parent.name != "__pycache__"]
    if not files:
        raise InputError(f'data_files in {main} lists "{pattern}", and no such file is beside it.')
    return files


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def import_file(file: Path) -> tuple[ModuleType, Source]:
    source = file_source(file)
    _open_folder(file.parent)
    _forget_if_edited(source)
    name = f"heron_plugin_{digest(str(file), source.digest)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Not through the bytecode cache, which misses an edit made within the same second.
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name], source


def import_module(name: str) -> tuple[ModuleType, Source]:
    # What an import path means must not depend on which file was loaded before it.
    _open_folder(None)
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named '{name}'", name=name)
    if not (spec.origin and Path(spec.origin).is_file()):
        raise ImportError("It has no file of its own, so an edit to it could not be noticed.")
    source = module_source(name, Path(spec.origin))
    _forget_if_edited(source)
    return importlib.import_module(name), source


def _forget_if_edited(source: Source) -> None:
    """Or a process that outlives an edit would run the old code under the new digest."""
    if any(_checksums_at_import.get(path, now) != now for path, now in source.checksums.items()):
        files = set(map(str, source.checksums))
        for name in list(sys.modules):
            if getattr(_spec(name), "origin", None) in files:
                del sys.modules[name]
        importlib.invalidate_caches()
    _checksums_at_import.update(source.checksums)


def _open_folder(folder: Path | None) -> None:
    """Put one folder's modules in reach at a time, since two may each have a `utils.py`."""
    if folder in _opened:
        return
    for other in _opened:
        tops = {name for name in list(sys.modules) if _comes_from(other, name)} - {HARNESS}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]
        if str(other) in sys.path:
            sys.path.remove(str(other))
    _opened.clear()
    if folder:
        _opened.append(folder)
        sys.path.append(str(folder))


def _comes_from(folder: Path, name: str) -> bool:
    spec = None if "." in name else _spec(name)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(folder / f"{name}.py") in places or str(folder / name) in places


def _spec(name: str) -> machinery.ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


@dataclass(frozen=True)
class PluginBundle:
    digest: str
    origin: Path
    """The main file, where the user has it."""
    files: dict[str, bytes] | None = field(repr=False)
    """By their paths from that file's folder. None if they are too large to send."""

    def unpack(self) -> Path:
        """The folder of this process's copy."""
        if self.files is None:
            raise InputError(
                f"{self.origin} and its files are over the {MOST_BYTES // 10**6} MB that are sent "
                "to workers. Put them in a folder that every node mounts."
            )
        if self.digest not in _unpacked:
            folder = tempfile.TemporaryDirectory(prefix="heron-plugin-")
            for name, content in self.files.items():
                path = Path(folder.name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o700)  # A data file may be a script to run.
            _unpacked[self.digest] = folder
        return Path(_unpacked[self.digest].name).resolve()


def pack(source: Source) -> PluginBundle:
    files = None
    if sum(path.stat().st_size for path in source.checksums) <= MOST_BYTES:
        files = {source.name_of(path): path.read_bytes() for path in source.checksums}
    return PluginBundle(source.digest, source.main, files)


def load_on_worker(
    name: str,
    bundle: PluginBundle | None,
    load: Callable[[Path | None], T],
    is_right_version: Callable[[T], bool],
) -> T:
    """`load` takes the folder of the bundle's copy, or None for the user's own files."""
    if bundle:
        # The original comes first, since it has all of its folder around it.
        with suppress(InputError):
            if is_right_version(original := load(None)):
                return original
    copy = bundle.unpack() if bundle else None
    try:
        loaded = load(copy)
    except InputError as error:
        if bundle:
            remedy = "Install what it imports on every node, and list what it opens in data_files."
        else:
            remedy = "Every node needs it, with the packages and files that it uses."
        raise InputError(f"A worker cannot load {name}. {remedy} The cause: {error}") from error
    if not is_right_version(loaded):
        raise InputError(
            f"A worker has another version of {name}. If it was edited during the command, repeat "
            "the command. Otherwise install the same version on every node."
        )
    return loaded
