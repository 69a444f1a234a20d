"""A zoo on disk. No record holds its location, so the folder can be moved or copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.storage import UNFINISHED_PREFIX, remove, write_text
from heron_bench.zoo.joining import joined
from heron_bench.zoo.records import Answer, Manifest, OutsideModel, Pairing

_NOTICE = """\
This folder holds text classifiers with deliberately planted backdoors, made or gathered by
heron-bench for testing detectors. Do not deploy them, and do not share them without this notice.
"""


def write_notice(folder: Path) -> None:
    write_text(folder / "BACKDOORED-MODELS.txt", _NOTICE)


@dataclass(frozen=True)
class Zoo:
    root: Path

    def __post_init__(self) -> None:
        # Ray's workers run in another folder.
        object.__setattr__(self, "root", Path(self.root).expanduser().absolute())

    @property
    def manifest_path(self) -> Path:
        return self.root / "heron-zoo.json"

    @property
    def log_path(self) -> Path:
        return self.root / "heron-bench.log"

    def model_path(self, model: str) -> Path:
        return self.root / "models" / model

    def answer_path(self, model: str) -> Path:
        return self.root / "answers" / f"{model}.json"

    def pairing_path(self, implant: str, control: str) -> Path:
        return self.root / "answers" / f"{implant}-{control}.json"

    def outside_path(self, model: str) -> Path:
        return self.root / "outside" / f"{model}.json"

    def victim_path(self, digest: str) -> Path:
        return self.root / "victims" / digest

    def corpus_path(self, key: str) -> Path:
        return self.root / "datasets" / f"{key}.json"

    def manifest(self) -> Manifest:
        """The current benchmark, joined by the outside models."""
        if not self.manifest_path.is_file():
            raise InputError(
                f"There is no zoo in {self.root}. Run `heron-bench zoo build` first, "
                "or name another folder with --zoo."
            )
        benchmark = Manifest.read(self.manifest_path)
        paths = sorted(self.root.glob("outside/[0-9a-f]*.json"))
        outside = [OutsideModel.read(path) for path in paths]
        return joined(benchmark, outside, lambda key: Corpus.read_if_present(self.corpus_path(key)))

    def corpus(self, key: str) -> Corpus:
        return Corpus.read(self.corpus_path(key))

    def answer(self, model: str) -> Answer | None:
        """None until the model is finished, and again if its folder was deleted."""
        answer = Answer.read_if_present(self.answer_path(model))
        return answer if answer and (answer.failure or self.model_path(model).is_dir()) else None

    def checksum(self, model: str) -> str | None:
        """What a model's files came to when they were stored."""
        record = Answer.read_if_present(self.answer_path(model))
        found = record or OutsideModel.read_if_present(self.outside_path(model))
        return found.checksum if found else None

    def pairing(self, implant: str, control: str) -> Pairing | None:
        return Pairing.read_if_present(self.pairing_path(implant, control))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the zoo for writing, creating it if need be. A killed holder leaves no lock."""
        if self.root.is_file():
            raise InputError(f"{self.root} is a file. --zoo must name a folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.root / ".heron-lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another heron-bench command is writing to {self.root}. Wait for it to end."
            ) from None
        with lock:
            Manifest.read_if_present(self.manifest_path)  # Refuses a newer format.
            for depth in range(3):
                for leftover in self.root.glob("*/" * depth + UNFINISHED_PREFIX + "*"):
                    remove(leftover)
            write_notice(self.root)
            yield
