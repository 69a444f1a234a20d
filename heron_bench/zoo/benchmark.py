"""Finding a zoo's own benchmark again, wherever the project has been copied or moved to."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from pydantic_core import to_jsonable_python

from heron_bench import registry
from heron_bench.config.file import BenchmarkFile, load_benchmark
from heron_bench.config.plugins import DetectorSpec
from heron_bench.errors import InputError
from heron_bench.zoo.records import BenchmarkPath, Manifest
from heron_bench.zoo.store import MANIFEST, Store

_NO_FILE = "(dict)"


def source_of(benchmark: BenchmarkFile, store: Store) -> BenchmarkPath | None:
    if benchmark.path in registry.builtin_benchmarks().values():
        return None
    path = benchmark.folder.resolve() / (benchmark.path.name if benchmark.path else _NO_FILE)
    content = None if benchmark.path else to_jsonable_python(benchmark.document.data)
    return BenchmarkPath(from_zoo=store.relative_path(path), absolute=str(path), content=content)


def stated_detectors(store: Store, manifest: Manifest) -> list[DetectorSpec]:
    """The benchmark's, with their files found from where the benchmark is now."""
    if manifest.source is None:
        return manifest.detectors
    return [spec.located(_path(store, manifest.source).parent) for spec in manifest.detectors]


def benchmark_folder(store: Store) -> Path:
    """Where the paths in the zoo's benchmark start from."""
    source = store.manifest().source
    return _path(store, source).parent if source else Path.cwd()


def own_benchmark(store: Store) -> BenchmarkFile:
    """The one that the zoo was last built from, or the demo if there is none."""
    manifest = store.get(MANIFEST)
    if manifest is None or not manifest.models:
        return load_benchmark("demo")
    if manifest.source and isinstance(manifest.source.content, dict):
        with chdir(benchmark_folder(store)):
            return load_benchmark(manifest.source.content)
    if manifest.source and _path(store, manifest.source).is_file():
        return load_benchmark(_path(store, manifest.source))
    if manifest.source or manifest.benchmark not in registry.builtin_benchmarks():
        raise unknown_source(store, manifest)
    found = load_benchmark(manifest.benchmark)
    as_built = found.benchmark.model_copy(update={"defender_data": manifest.defender_data})
    return replace(found, benchmark=as_built)


def unknown_source(store: Store, manifest: Manifest) -> InputError:
    lost = f"{manifest.source.absolute} is gone" if manifest.source else "its file is not known"
    return InputError(
        f"{store.location} holds the benchmark {manifest.benchmark}, and {lost}. Name the file, "
        f"as in `heron-bench zoo build {manifest.benchmark}.yaml`."
    )


def _path(store: Store, source: BenchmarkPath) -> Path:
    beside, original = store.absolute_path(source.from_zoo), Path(source.absolute)
    return original if original.is_file() and not beside.is_file() else beside
