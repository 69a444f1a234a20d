"""The code of a trigger or a method: loading it, and sending it to the workers that train."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from heron_bench.config.plugins import METHOD, TRIGGER, existing_paths, located, shown_name
from heron_bench.errors import HarnessError, InputError, is_out_of_memory
from heron_bench.hashing import digest
from heron_bench.plugins.options import Checksums, configure
from heron_bench.plugins.plugin import Plugin, describe, resolve
from heron_bench.plugins.source import PluginBundle, load_on_worker, pack
from heron_bench.storage import Value


class CodeSpec(Value, frozen=True):
    """As a benchmark states it. This is all that a zoo keeps, never the code itself."""

    kind: Literal["trigger", "method"]
    name: str
    options: dict[str, JsonValue] = {}


@dataclass(frozen=True)
class Code:
    spec: CodeSpec
    """With the full path of its file."""
    plugin: Plugin
    version: str
    """A digest of its source and options."""
    create: Callable[[], Any]
    paths: dict[str, str]
    checksums: Checksums

    @property
    def name(self) -> str:
        return self.plugin.name

    @property
    def title(self) -> str:
        return self.plugin.title

    @property
    def key(self) -> str:
        """How recipes name it. It is the same wherever the file lies."""
        return f"{self.name}@{self.version}"

    def sendable(self) -> "SentCode":
        source = self.plugin.source
        bundle = pack(source) if source and self.plugin.is_file else None
        return SentCode(self.key, self.spec, self.paths, self.checksums, bundle)

    @contextmanager
    def blamed(self, what: str, *passing: type[Exception]) -> Iterator[None]:
        """Report an exception in the block as this code's mistake, with its line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, (InputError, HarnessError, *passing)) or is_out_of_memory(error):
                raise
            own = set(map(str, self.plugin.source.checksums)) if self.plugin.source else set()
            frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
            where = (
                f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
            )
            raise InputError(f"{self.title} {what}{where}: {describe(error)}") from error


@dataclass(frozen=True)
class SentCode:
    key: str
    spec: CodeSpec
    paths: dict[str, str]
    checksums: Checksums
    bundle: PluginBundle | None

    def load(self, cache: Path) -> Code:
        name = shown_name(self.spec.name)

        def load(copy: Path | None) -> Code:
            spec = self.spec.model_copy(update={"name": located(name, copy)}) if copy else self.spec
            return _load(spec, self.paths, cache, self.checksums)

        return load_on_worker(name, self.bundle, load, lambda code: code.key == self.key)


def load_code(spec: CodeSpec, folder: Path, cache: Path) -> Code:
    """Its file, and those that its options name, are found from `folder`."""
    found = spec.model_copy(update={"name": located(spec.name, folder)})
    return _load(found, existing_paths(spec.options, folder), cache)


def _load(
    spec: CodeSpec, paths: dict[str, str], cache: Path, checksums: Checksums | None = None
) -> Code:
    kind = TRIGGER if spec.kind == "trigger" else METHOD
    plugin = resolve(kind, spec.name)
    ready = configure(plugin, spec.options, kind.usual_function, paths, cache, checksums)
    if kind is METHOD and not callable(getattr(ready.instance, "train", None)):
        raise InputError(f"{plugin.title} needs a method train(run).")
    # A built-in's defaults are not covered by a digest of its source.
    version = digest(ready.version, ready.options if plugin.is_builtin else ready.chosen)
    return Code(spec, plugin, version, ready.create, paths, ready.checksums)
