"""Whether the files in a zoo are still the ones that were stored."""

from functools import lru_cache
from pathlib import Path

from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.seeds import digest_files
from heron_bench.zoo.records import NO_CHECKPOINT
from heron_bench.zoo.store import Zoo


def folder_checksum(folder: Path) -> str:
    return digest_files(_files(folder))


def require_intact_model(folder: Path) -> None:
    """A fine-tuned stage of a model has no checksum, and passes."""
    _require(folder, "model", Zoo(folder.parents[1]).checksum(folder.name))


def require_intact_victim(folder: Path) -> None:
    if folder.name != NO_CHECKPOINT:
        _require(folder, "victim", folder.name)


def read_intact_corpus(path: Path) -> Corpus:
    corpus = Corpus.read_if_present(path)
    if corpus is None or corpus.key != path.stem:
        raise _damaged("dataset", path)
    return corpus


def _require(folder: Path, kind: str, checksum: str | None) -> None:
    states = ((file, file.stat()) for file in _files(folder))
    stamps = tuple((file, state.st_size, state.st_ctime_ns) for file, state in states)
    if checksum and _remembered_checksum(stamps) != checksum:
        raise _damaged(kind, folder)


def _damaged(kind: str, path: Path) -> InputError:
    return InputError(
        f"The {kind} in {path} is damaged: it is not what was stored. "
        "Run `heron-bench zoo verify`, which sets it aside and says how to replace it."
    )


@lru_cache(maxsize=1024)
def _remembered_checksum(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    """Every scan checks the same references, so files are read again only once they change."""
    return digest_files(file for file, _, _ in stamps)


def _files(folder: Path) -> list[Path]:
    # File managers leave hidden files behind.
    return sorted(file for file in folder.glob("[!.]*") if file.is_file())
