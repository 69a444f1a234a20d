"""Importing a plug-in's file or module as it now stands."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from heron_bench.plugins.sources import HARNESS, Source, file_source, module_source
from heron_bench.seeds import digest

_opened: list[Path] = []
_checksums_at_import: dict[Path, str] = {}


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


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)
