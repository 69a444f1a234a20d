"""The files that make up a plug-in, so that an edit to any of them is noticed."""

import ast
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import machinery, metadata
from pathlib import Path, PurePath
from typing import Self

from heron_bench.errors import InputError
from heron_bench.seeds import digest

HARNESS = __name__.partition(".")[0]
_MODULE_SUFFIXES = [".py", *machinery.EXTENSION_SUFFIXES]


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
