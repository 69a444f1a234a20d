"""Downloads of models from the Hugging Face Hub, and the true cause of one that fails."""

import logging
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub  # It loads its parts as they are used.

from heron_bench.errors import InputError, require_room

_TOKEN = "set HF_TOKEN to the token of an account that has access"

log = logging.getLogger(__name__)


def fetch_snapshot(name: str, patterns: list[str], essentials: list[list[str]]) -> Path:
    """The cached folder with the files that match `patterns`, none of them cut short.

    Without the hub, the cache serves if it has one such file of each kind in `essentials`.
    """
    repository, _, stated = name.partition("@")
    revision = stated or None
    try:
        folder = _snapshot(repository, revision, patterns, essentials)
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


def _snapshot(
    repository: str, revision: str | None, patterns: list[str], essentials: list[list[str]]
) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except LocalEntryNotFoundError:
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            raise
        folder, listed = Path(config).parent, _listed_sizes(repository, revision, patterns)
        kinds = [[file for file in listed if matches(file, kind)] for kind in essentials]
        if not all(any((folder / file).is_file() for file in files) for files in kinds if files):
            raise
        return folder


def _listed_sizes(repository: str, revision: str | None, patterns: list[str]) -> dict[str, int]:
    """By the hub's list of the files, which is cached with them. Older caches have none."""
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        files = hub.get_cached_repo_tree(repository, revision=revision)
    except CachedRepoTreeNotFoundError:
        return {}
    return {file.path: file.size for file in files if matches(file.path, patterns)}


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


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
