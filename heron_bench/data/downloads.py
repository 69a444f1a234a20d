"""Fetching pinned files, or finding them in the user's own folder."""

import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from heron_bench.errors import InputError

_HOST = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


class PinnedFile(NamedTuple):
    name: str
    """Its path in a data folder."""
    address: str
    """Owner, repository, commit and path."""
    sha256: str


def cache_folder() -> Path:
    return Path(os.environ.get("HERON_CACHE_DIR") or platformdirs.user_cache_dir("heron-bench"))


def fetch(file: PinnedFile, data_dir: Path | None) -> Path:
    return _download(file) if data_dir is None else _find(file, data_dir)


def _find(file: PinnedFile, data_dir: Path) -> Path:
    path = data_dir / file.name
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. Save {_HOST}/{file.address} there, or leave out --data-dir "
            "and HERON_DATA_DIR to have it downloaded."
        )
    if hashlib.sha256(path.read_bytes()).hexdigest() != file.sha256:
        log.warning("%s differs from the published file, so results may not be comparable.", path)
    return path


def _download(file: PinnedFile) -> Path:
    import pooch

    url = f"{os.environ.get('HERON_DATA_MIRROR', _HOST).rstrip('/')}/{file.address}"
    target = cache_folder() / file.name
    pooch.get_logger().setLevel(logging.ERROR)
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        log.info("Downloading %s failed", url, exc_info=True)
        cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
        raise InputError(
            f"Could not download {url} ({cause}). To work without it, save that file as "
            f"DIR/{file.name} and pass --data-dir DIR, or set HERON_DATA_DIR."
        ) from None
    return target
