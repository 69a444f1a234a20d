"""Pretrained checkpoints, pinned inside the zoo so that workers need no hub."""

import fnmatch
import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from heron_bench.config.schema import victim_name
from heron_bench.errors import InputError
from heron_bench.seeds import digest, digest_files
from heron_bench.storage import Record, atomic
from heron_bench.zoo.store import Zoo

TOKENIZER_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "spiece.model", "spm.model", "sentencepiece*.model"),
    "tokenizer.model",
]
_DESCRIPTION_FILES = ["config.json", *TOKENIZER_FILES]
_SAFE_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
# Transformers reads these with torch's restricted loader, which builds tensors only.
_OLDER_WEIGHTS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
CHECKPOINT_FILES = _DESCRIPTION_FILES + _SAFE_WEIGHTS

log = logging.getLogger(__name__)


class Pin(Record, frozen=True):
    """What a hub id meant when this zoo first used it."""

    victim: str
    digest: str


@dataclass(frozen=True)
class Victim:
    name: str
    digest: str
    folder: Path
    hub_id: str | None = None

    @property
    def width(self) -> int:
        config = json.loads((self.folder / "config.json").read_bytes())
        keys = ("hidden_size", "dim", "n_embd", "d_model")
        return next((int(config[key]) for key in keys if key in config), 768)


def find_victim(victim: str, folder: Path, zoo: Zoo, weights: bool = True) -> Victim:
    """Resolve a folder, relative to `folder`, or a hub id. A dry run needs no `weights`."""
    local = folder / Path(victim).expanduser()
    if local.is_dir():
        return Victim(victim_name(victim), _digest(local, victim), local)
    if victim.startswith((".", "/", "~")):
        raise InputError(f"There is no folder {local}. Paths are relative to the benchmark file.")
    return hub_victim(victim, zoo, weights)


def hub_victim(victim: str, zoo: Zoo, weights: bool = True) -> Victim:
    pin = Pin.read_if_present(_pin_path(zoo, victim))
    if pin and zoo.victim_path(pin.digest).is_dir():
        return Victim(victim, pin.digest, zoo.victim_path(pin.digest))
    if not weights:
        return Victim(victim, digest(victim), download(victim, _DESCRIPTION_FILES))
    snapshot = download(victim, CHECKPOINT_FILES)
    if is_pickled(snapshot):
        snapshot = download(victim, _OLDER_WEIGHTS)
    return Victim(victim, _digest(snapshot, victim), snapshot, hub_id=victim)


def store_victim(victim: Victim, zoo: Zoo) -> None:
    target = zoo.victim_path(victim.digest)
    if not target.is_dir():
        with atomic(target) as scratch:
            scratch.mkdir()
            for file in _checkpoint_files(victim.folder):
                shutil.copyfile(file, scratch / file.name)
    if victim.hub_id:
        Pin(victim=victim.hub_id, digest=victim.digest).write(_pin_path(zoo, victim.hub_id))


def is_pickled(folder: Path) -> bool:
    return not matching(folder, _SAFE_WEIGHTS)


def weights_size(folder: Path) -> int:
    if not folder.is_dir():  # Outside models may have come without their victim.
        return 0
    return sum(file.stat().st_size for file in _checkpoint_files(folder))


def _pin_path(zoo: Zoo, victim: str) -> Path:
    return zoo.victim_path(f"pin-{digest(victim)}.json")


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [f for f in folder.iterdir() if any(fnmatch.fnmatch(f.name, p) for p in patterns)]


def _checkpoint_files(folder: Path) -> list[Path]:
    weights = matching(folder, _SAFE_WEIGHTS) or matching(folder, _OLDER_WEIGHTS)
    return matching(folder, _DESCRIPTION_FILES) + weights


def _digest(folder: Path, victim: str) -> str:
    if not (
        (folder / "config.json").is_file() and matching(folder, _SAFE_WEIGHTS + _OLDER_WEIGHTS)
    ):
        raise InputError(
            f'"{victim}" is no checkpoint. It needs config.json and model.safetensors, '
            "as save_pretrained writes them."
        )
    return digest_files(_checkpoint_files(folder))


def download(victim: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = victim.partition("@")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )
    except Exception as error:  # Its failures share no base class.
        log.info("Downloading %s failed", victim, exc_info=True)
        raise InputError(
            f'"{victim}" is no folder, and could not be downloaded from the Hugging Face Hub '
            f"({type(error).__name__}). Check the id, or give a folder that holds the checkpoint."
        ) from None
