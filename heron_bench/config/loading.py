"""Finding, reading and checking a benchmark file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from heron_bench import registry
from heron_bench.config.document import Document, Place
from heron_bench.config.messages import explain
from heron_bench.config.schema import Benchmark
from heron_bench.errors import InputError, suggest


@dataclass(frozen=True)
class BenchmarkFile:
    """A benchmark with its source, so that later checks can point at a line too."""

    benchmark: Benchmark
    document: Document

    @property
    def folder(self) -> Path:
        return self.document.path.absolute().parent

    def error(self, place: Place, message: str) -> InputError:
        return self.document.error(place, message)

    @contextmanager
    def blaming(self, place: Place, prefix: str = "") -> Iterator[None]:
        """Give any bad input that a block finds its line in this file."""
        try:
            yield
        except InputError as error:
            raise self.error(place, f"{prefix}{error}") from None


def load_benchmark(name_or_path: str | Path) -> BenchmarkFile:
    document = Document(_find(str(name_or_path)))
    if not isinstance(document.data, dict):
        raise document.error((), "A benchmark holds keys such as datasets, victims and triggers.")
    try:
        benchmark = Benchmark.model_validate({"name": document.path.stem} | document.data)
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
