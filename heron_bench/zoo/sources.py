"""Finding a zoo's own benchmark again, wherever the project has been copied or moved to."""

import os
from dataclasses import replace
from pathlib import Path

from heron_bench import registry
from heron_bench.config.detectors import DetectorSpec
from heron_bench.config.loading import BenchmarkFile, load_benchmark
from heron_bench.errors import InputError
from heron_bench.zoo.records import Manifest, Source
from heron_bench.zoo.store import MANIFEST, Zoo


def source_of(benchmark: BenchmarkFile, zoo: Zoo) -> Source | None:
    if benchmark.document.path in registry.builtin_benchmarks().values():
        return None
    path = benchmark.folder.resolve() / benchmark.document.path.name
    return Source(from_zoo=os.path.relpath(path, zoo.root.resolve()), absolute=str(path))


def stated_detectors(zoo: Zoo, manifest: Manifest) -> list[DetectorSpec]:
    """The benchmark's, with their files found from where the benchmark is now."""
    if manifest.source is None:
        return manifest.detectors
    return [spec.located(_path(zoo, manifest.source).parent) for spec in manifest.detectors]


def own_benchmark(zoo: Zoo) -> BenchmarkFile:
    """The one that the zoo was last built from, or the demo if there is none."""
    manifest = zoo.get(MANIFEST)
    if manifest is None or not manifest.models:
        return load_benchmark("demo")
    if manifest.source and _path(zoo, manifest.source).is_file():
        return load_benchmark(_path(zoo, manifest.source))
    if manifest.source or manifest.benchmark not in registry.builtin_benchmarks():
        raise unknown_source(zoo, manifest)
    found = load_benchmark(manifest.benchmark)
    as_built = found.benchmark.model_copy(update={"defender_data": manifest.defender_data})
    return replace(found, benchmark=as_built)


def unknown_source(zoo: Zoo, manifest: Manifest) -> InputError:
    lost = f"{manifest.source.absolute} is gone" if manifest.source else "its file is not known"
    return InputError(
        f"{zoo.root} holds the benchmark {manifest.benchmark}, and {lost}. Name the file, as in "
        f"`heron-bench zoo build {manifest.benchmark}.yaml`."
    )


def _path(zoo: Zoo, source: Source) -> Path:
    beside, original = (zoo.root.resolve() / source.from_zoo).resolve(), Path(source.absolute)
    return original if original.is_file() and not beside.is_file() else beside
