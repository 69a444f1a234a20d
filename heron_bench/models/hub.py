"""A checkpoint's files, their download from the Hugging Face Hub, and why one fails."""

import logging
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # It loads its parts as they are used.

from heron_bench.errors import InputError, require_room

_VOCABULARY_FILES = [
    *("tokenizer.json", "vocab.*", "merges.txt", "bpe.codes"),
    *("spiece.model", "spm.model", "sentencepiece*.model", "tokenizer.model"),
]
TOKENIZER_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *_VOCABULARY_FILES,
]
DESCRIPTION_FILES = ["config.json", *TOKENIZER_FILES]
SAFE_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
# Transformers reads these with torch's restricted loader, which builds tensors only.
PICKLED_WEIGHTS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
CHECKPOINT_FILES = DESCRIPTION_FILES + SAFE_WEIGHTS
# Transformers caches only what it reads, which is at least one file of each of these kinds.
_ESSENTIAL_FILES = [
    ["config.json"],
    ["tokenizer_config.json"],
    _VOCABULARY_FILES,
    SAFE_WEIGHTS + PICKLED_WEIGHTS,
]
_TOKEN = "set HF_TOKEN to the token of an account that has access"

log = logging.getLogger(__name__)


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [file for file in folder.iterdir() if matches(file.name, patterns)]


def download(name: str, patterns: list[str]) -> Path:
    """The cached folder of an `id` or `id@revision`, with the matching files, none cut short.

    Without the hub, the cache serves if it has one such file of each essential kind.
    """
    repository, _, stated = name.partition("@")
    revision = stated or None
    try:
        folder = _snapshot(repository, revision, patterns)
    except Exception as error:  # Its failures share no base class.
        raise InputError(
            f'"{name}" is no folder, and could not be downloaded from the Hugging Face Hub: '
            f"{_cause(name, error)}"
        ) from None
    for file, size in _listed_sizes(repository, revision, patterns).items():
        path = folder / file
        if path.is_file() and path.stat().st_size != size:
            try:
                hub.hf_hub_download(repository, file, revision=folder.name, force_download=True)
            except Exception as error:
                raise InputError(
                    f'The cached copy of "{name}" is damaged: {path} has '
                    f"{path.stat().st_size:,} of its {size:,} bytes. It could not be downloaded "
                    f"again: {_cause(name, error)}"
                ) from None
    return folder


def repository_files(name: str) -> list[str]:
    """All that a repository holds, downloaded or not, by the list that a download caches."""
    repository, _, revision = name.partition("@")
    if not (files := _listed_files(repository, revision or None)):
        log.warning("The hub cannot be reached, so only the cached files of %s are known.", name)
    return [file.path for file in files]


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except LocalEntryNotFoundError:
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            raise
        folder, listed = Path(config).parent, _listed_sizes(repository, revision, patterns)
        kinds = [[file for file in listed if matches(file, kind)] for kind in _ESSENTIAL_FILES]
        if not all(any((folder / file).is_file() for file in files) for files in kinds if files):
            raise
        return folder


def _listed_files(repository: str, revision: str | None) -> list[Any]:
    """The hub's list of the files, which is cached with them. Older caches have none."""
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return list(hub.get_cached_repo_tree(repository, revision=revision))
    except CachedRepoTreeNotFoundError:
        return []


def _listed_sizes(repository: str, revision: str | None, patterns: list[str]) -> dict[str, int]:
    files = _listed_files(repository, revision)
    return {file.path: file.size for file in files if matches(file.path, patterns)}


def _cause(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    log.info("Downloading %s failed", name, exc_info=error)
    require_room(error, f"downloading {name}")
    # The library falls back on its cache, and reports that miss in place of the hub's answer.
    is_miss = isinstance(error, errors.LocalEntryNotFoundError | ValueError)
    cause = (error.__cause__ if is_miss else None) or error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    detail = (str(cause).strip() or type(cause).__name__).splitlines()[0]
    match cause:
        case errors.HFValidationError():
            return "it is not of the form owner/name. Check the id or the path."
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache lacks files. Unset it for one run."
        case errors.GatedRepoError():
            return f"it is gated. Accept its terms on its page, and {_TOKEN}."
        case errors.RevisionNotFoundError():
            return "it has no such revision. Check what follows the @."
        case errors.RepositoryNotFoundError():
            return f"there is no such model, or it is private. Check the id, or {_TOKEN}."
        case _ if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"access was refused (HTTP {status}). If the id is right, {_TOKEN}."
        case _ if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "its rate limit was reached. Try again later, or set HF_TOKEN for a higher one."
        case _ if status:
            return f"it answered with HTTP {status}. Try again later."
        case _ if is_miss:
            return f"it cannot be reached ({detail}). Check the connection, or give a folder."
    return detail
