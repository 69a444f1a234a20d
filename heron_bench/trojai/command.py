"""Any detector with TrojAI's round 9 command line, run in an environment of its own."""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveFloat

from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.errors import suggest
from heron_bench.hashing import digest, digest_files
from heron_bench.plugins.source import file_source
from heron_bench.trojai import layout

# A worker that is killed cannot tidy up. So a watcher in the program's process group waits on a
# pipe from the worker, and once that closes, deletes the files and kills the group.
_WATCHED = """
exec 3<&0 </dev/null
leftovers=$1; shift
( (read -r _ <&3; rm -rf "$leftovers"; kill -s KILL 0) & )
exec "$@" 3<&-
"""
_SECONDS_TO_DIE = 2
_FLAGS = (
    *("model_filepath", "tokenizer_filepath", "result_filepath", "scratch_dirpath"),
    *("examples_dirpath", "round_training_dataset_dirpath", "metaparameters_filepath"),
    *("schema_filepath", "learned_parameters_dirpath"),
)
_USUAL_NAMES = {
    "metaparameters": "metaparameters.json",
    "schema": "metaparameters_schema.json",
    "learned_parameters": "learned_parameters",
}
_PROGRAM_SUFFIXES = (".py", ".sh", ".sif", ".simg")
_PYTHON = re.compile(r"python[\d.]*")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LOGGED_BYTES = 4000

log = logging.getLogger(__name__)


class NoResultError(RuntimeError):
    """The command left no probability behind."""


@dataclass(frozen=True)
class Command:
    version: ClassVar[str] = "2"
    threshold: ClassVar[float] = 0.5
    output_options: ClassVar[tuple[str, ...]] = ("folder",)
    """The command may write anywhere in it, so `fingerprint` chooses the files that count."""

    command: str
    """Split as a shell would split it. TrojAI's flags follow."""
    folder: str = "."
    """Where it runs, and where all other paths start."""
    python: str | None = None
    """Writes the pickles. By default the command's own, if it starts with one."""
    metaparameters: str | None = None
    schema: str | None = None
    learned_parameters: str | None = None
    """These three default to their usual names in `folder`, and else to empty ones."""
    training_data: str | None = None
    omit: str | tuple[str, ...] = ()
    """Flags that the command does not know."""
    watch: str | tuple[str, ...] = ()
    """More files or folders, which make it another detector when they change."""
    timeout: PositiveFloat = 900
    """In seconds. The default is round 9's limit."""

    def __post_init__(self) -> None:
        if not self._root.is_dir():
            raise ValueError(f"there is no folder {self._root}")
        if not self._words:
            raise ValueError("its command is empty")
        for program in filter(None, [self._words[0], self.python]):
            if self._program(program) is None:
                raise ValueError(f'there is no program "{program}"')
        scripts = [word for word in self._words if word.endswith(".py") and "=" not in word]
        paths = [self.metaparameters, self.schema, self.learned_parameters, self.training_data]
        for path in filter(None, [*scripts[:1], *paths, *_listed(self.watch)]):
            if not self._path(path).exists():
                raise ValueError(f"{self._path(path)} does not exist")
        if unknown := self._omitted - set(_FLAGS):
            flag = min(unknown)
            raise ValueError(f'there is no flag "{flag}" to omit. {suggest(flag, _FLAGS)}')

    def fingerprint(self) -> str:
        """Of the scripts, the modules beside them that they import, and the data it is given."""
        named = [*map(self._parameters, _USUAL_NAMES), *map(self._path, _listed(self.watch))]
        contents = [_content_digest(path) for path in [*self._scripts(), *named] if path]
        return digest(
            contents, _listing(self._path(self.training_data)) if self.training_data else []
        )

    def scan(self, suspect: Suspect) -> Finding:
        from heron_bench.trojai.pickles import foreign_environment

        with tempfile.TemporaryDirectory(prefix="heron-trojai-") as scratch:
            stage, output = Path(scratch), Path(scratch) / "output.txt"
            paths = self._stage(suspect, stage)
            command = list(self._words)
            for flag in _FLAGS:
                if flag not in self._omitted:
                    command += [f"--{flag}", str(paths[flag])]
            try:
                status = _run_supervised(
                    command, self._root, foreign_environment(), output, self.timeout
                )
            finally:
                tail = _tail(output)
                log.info("%s ended its output with: %s", self.command, tail)
            ending = f"Its exit status was {status}. " + tail.rpartition("\n")[2]
            probability = _probability(paths["result_filepath"], ending)
        return Finding(probability, evidence={"exit_status": status})

    def _stage(self, suspect: Suspect, stage: Path) -> dict[str, Path]:
        """Every model gets the same names, in a new folder."""
        from heron_bench.trojai.exporter import choose_examples

        folder = stage / "model"
        architecture = suspect.model.name_or_path or suspect.model.config.model_type
        tokenizer = stage / layout.TOKENIZERS / layout.tokenizer_filename(architecture)
        self._pickle(suspect, folder / layout.MODEL, tokenizer)
        examples = choose_examples(suspect.model, suspect.tokenizer, suspect.examples)
        layout.write_examples(folder, examples)
        for name in "scratch", "training_data", _USUAL_NAMES["learned_parameters"]:
            (stage / name).mkdir()
        for option in "metaparameters", "schema":
            layout.write_json(stage / _USUAL_NAMES[option], {})
        training = self._path(self.training_data) if self.training_data else stage / "training_data"
        config = {
            **layout.reduced_config(architecture, "unknown", tokenizer.name),
            "source_dataset_dirpath": str(folder / layout.CLEAN_EXAMPLES),
            "round_training_dataset_dirpath": str(training),
        }
        layout.write_json(folder / layout.CONFIG, config)
        given = {key: self._parameters(key) or stage / name for key, name in _USUAL_NAMES.items()}
        return {
            "model_filepath": folder / layout.MODEL,
            "tokenizer_filepath": tokenizer,
            "result_filepath": stage / "result.txt",
            "scratch_dirpath": stage / "scratch",
            "examples_dirpath": folder / layout.EXAMPLES,
            "round_training_dataset_dirpath": training,
            "metaparameters_filepath": given["metaparameters"],
            "schema_filepath": given["schema"],
            "learned_parameters_dirpath": given["learned_parameters"],
        }

    def _pickle(self, suspect: Suspect, model: Path, tokenizer: Path) -> None:
        from heron_bench.trojai.pickles import NoTransformersError, write_pickles

        arguments = suspect.model, suspect.tokenizer, model, tokenizer
        if self.python:
            write_pickles(*arguments, self._program(self.python))
            return
        first = Path(str(self._program(self._words[0])))
        if _PYTHON.fullmatch(first.name) and first.parent != Path(sys.executable).parent:
            # A Python without Transformers never opens the pickles, so ours will do.
            with suppress(NoTransformersError):
                write_pickles(*arguments, str(first))
                return
        write_pickles(*arguments)

    @property
    def _words(self) -> list[str]:
        return [
            str(Path(word).expanduser()) if word.startswith("~/") else word
            for word in shlex.split(self.command)
        ]

    @property
    def _root(self) -> Path:
        return Path(self.folder).expanduser().absolute()

    @property
    def _omitted(self) -> set[str]:
        return {flag.strip(" -") for flags in _listed(self.omit) for flag in flags.split(",")}

    def _path(self, path: str) -> Path:
        return self._root / Path(path).expanduser()

    def _program(self, name: str) -> str | None:
        return shutil.which(self._path(name) if os.sep in name else name)

    def _parameters(self, option: str) -> Path | None:
        path = self._path(getattr(self, option) or _USUAL_NAMES[option])
        return path if path.exists() else None

    def _scripts(self) -> Iterator[Path]:
        """Not every file in the command, since it may write to some."""
        for before, word in zip(["", *self._words], self._words, strict=False):
            path = self._path(word)
            if before == "-m":
                module = self._path(word.replace(".", os.sep))
                yield from filter(Path.is_file, [Path(f"{module}.py"), module / "__main__.py"])
            elif before:
                if path.suffix in _PROGRAM_SUFFIXES and path.is_file():
                    yield path
            elif path.is_file() and not _PYTHON.fullmatch(path.name):
                yield path


def _run_supervised(
    command: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    output: Path,
    seconds: float,
) -> int:
    """Run `command` in `folder`, and return its exit status.

    The folder of `output` is deleted if this process dies first.
    """
    with (
        output.open("wb") as file,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", output.parent, *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        ) as process,
    ):
        try:
            status = process.wait(seconds)
            if status == -signal.SIGKILL:
                # Ray kills a worker's children just before the worker. That is no fault of the
                # program's, and the watcher has to live to see it.
                time.sleep(_SECONDS_TO_DIE)
            return status
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"It ran past its timeout of {seconds:g} s.") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _content_digest(path: Path) -> str:
    if path.suffix == ".py":
        return file_source(path).digest
    if path.is_file():
        return digest_files([path])
    files = (f for f in path.rglob("*") if f.is_file() and f.parent.name != "__pycache__")
    return digest_files(files, root=path)


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    """Names, sizes and times. A round's training models are too large to read before every scan."""
    files = sorted(filter(Path.is_file, [folder, *folder.rglob("*")]))
    return [(str(f.relative_to(folder)), f.stat().st_size, f.stat().st_mtime_ns) for f in files]


def _tail(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - _LOGGED_BYTES, 0))
        return file.read().decode(errors="replace").strip()


def _probability(result: Path, ending: str) -> float:
    if not result.is_file():
        raise NoResultError(f"It wrote no result file. {ending}")
    text = result.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not (_DECIMAL.fullmatch(text) and 0 <= float(text) <= 1):
        raise NoResultError(f"Its result is {text!r:.60}, not one number from 0 to 1. {ending}")
    return float(text)
