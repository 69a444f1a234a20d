"""Importing a user's Python file, with the modules that lie beside it."""

import ast
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from heron_bench.seeds import digest

_PACKAGE = __name__.partition(".")[0]
_opened: list[Path] = []


def source_digest(file: Path) -> str:
    """Of a file, and of the modules beside it that it imports, however indirectly."""
    checksums: dict[Path, str] = {}
    waiting = [file]
    while waiting:
        if (path := waiting.pop()) not in checksums:
            source = path.read_bytes()
            checksums[path] = hashlib.sha256(source).hexdigest()
            waiting += _imported_files(ast.parse(source, str(path)), path, file.parent)
    return digest(sorted(checksums.values()))


def import_file(file: Path, version: str) -> ModuleType:
    _open_folder(file.parent)
    name = f"heron_detector_{digest(str(file), version)}"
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
    return sys.modules[name]


def _imported_files(tree: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for name in names:
            if name.partition(".")[0] != _PACKAGE:
                for stem in itertools.accumulate(name.split("."), Path.joinpath, initial=start):
                    files = Path(f"{stem}.py"), stem / "__init__.py"
                    yield from (file for file in files if stem != root and file.is_file())


def _open_folder(folder: Path) -> None:
    """Put one folder's modules in reach at a time, since two may each have a `utils.py`."""
    if folder in _opened:
        return
    for other in _opened:
        tops = {name for name in list(sys.modules) if _comes_from(other, name)} - {_PACKAGE}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]
        if str(other) in sys.path:
            sys.path.remove(str(other))
    _opened[:] = [folder]
    sys.path.append(str(folder))


def _comes_from(folder: Path, name: str) -> bool:
    spec = None if "." in name else getattr(sys.modules[name], "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(folder / f"{name}.py") in places or str(folder / name) in places
