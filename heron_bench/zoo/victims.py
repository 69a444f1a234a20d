"""Pretrained checkpoints, pinned inside the zoo so that workers need no hub."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from heron_bench.config.schema import victim_name
from heron_bench.errors import InputError
from heron_bench.hashing import digest, digest_files
from heron_bench.models.hub import fetch_snapshot, matches
from heron_bench.storage import Record, atomic
from heron_bench.zoo.store import Store

_VOCABULARY_FILES = [
    *("tokenizer.json", "vocab.*", "merges.txt", "bpe.codes"),
    *("spiece.model", "spm.model", "sentencepiece*.model", "tokenizer.model"),
]
TOKENIZER_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *_VOCABULARY_FILES,
]
_DESCRIPTION_FILES = ["config.json", *TOKENIZER_FILES]
_SAFE_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
# Transformers reads these with torch's restricted loader, which builds tensors only.
_OLDER_WEIGHTS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
CHECKPOINT_FILES = _DESCRIPTION_FILES + _SAFE_WEIGHTS
# Transformers caches only what it reads, which is at least one file of each of these kinds.
_ESSENTIAL_FILES = [
    ["config.json"],
    ["tokenizer_config.json"],
    _VOCABULARY_FILES,
    _SAFE_WEIGHTS + _OLDER_WEIGHTS,
]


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
    has_weights: bool = True
    """A dry run downloads none."""

    @property
    def width(self) -> int:
        config = _read_config(self.folder, self.name)
        keys = ("hidden_size", "dim", "n_embd", "d_model")
        return next((int(config[key]) for key in keys if key in config), 768)


def find_victim(victim: str, folder: Path, store: Store, weights: bool = True) -> Victim:
    """Resolve a folder, relative to `folder`, or a hub id. A dry run needs no `weights`."""
    local = folder / Path(victim).expanduser()
    if local.is_dir():
        return Victim(victim_name(victim), _digest(local, victim), local)
    if victim.startswith((".", "/", "~")):
        raise InputError(f"There is no folder {local}. Paths are relative to the benchmark file.")
    return hub_victim(victim, store, weights)


def hub_victim(victim: str, store: Store, weights: bool = True) -> Victim:
    pin = Pin.read_if_present(_pin_path(store, victim))
    if pin and store.victim_path(pin.digest).is_dir():
        return Victim(victim, pin.digest, store.victim_path(pin.digest))
    if not weights:
        snapshot = download(victim, _DESCRIPTION_FILES)
        _read_config(snapshot, victim)
        return Victim(victim, digest(victim), snapshot, has_weights=False)
    snapshot = download(victim, CHECKPOINT_FILES)
    if is_pickled(snapshot):
        snapshot = download(victim, _OLDER_WEIGHTS)
    return Victim(victim, _digest(snapshot, victim), snapshot, hub_id=victim)


def store_victim(victim: Victim, store: Store) -> None:
    target = store.victim_path(victim.digest)
    if not target.is_dir():
        with atomic(target) as scratch:
            scratch.mkdir()
            for file in _checkpoint_files(victim.folder):
                shutil.copyfile(file, scratch / file.name)
    if victim.hub_id:
        Pin(victim=victim.hub_id, digest=victim.digest).write(_pin_path(store, victim.hub_id))


def is_pickled(folder: Path) -> bool:
    return not matching(folder, _SAFE_WEIGHTS)


def weight_files(folder: Path) -> list[Path]:
    """The files that Transformers reads weights from: a whole one, or failing that its shards."""
    files = matching(folder, _SAFE_WEIGHTS) or matching(folder, _OLDER_WEIGHTS)
    whole = [file for file in files if file.name in ("model.safetensors", "pytorch_model.bin")]
    return whole or sorted(file for file in files if file.suffix != ".json")


def weights_size(folder: Path) -> int:
    """The bytes of a model made from this checkpoint, which is in float32 whatever that is in."""
    if not folder.is_dir():  # Outside models may have come without their victim.
        return 0
    description = sum(file.stat().st_size for file in matching(folder, _DESCRIPTION_FILES))
    return description + sum(map(_float32_size, weight_files(folder)))


def _float32_size(file: Path) -> int:
    with suppress(Exception):  # Whatever loads a damaged file says so, with the remedy.
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as tensors:
                names = tensors.keys()
                return 4 * sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
        import torch

        return 4 * sum(map(torch.numel, torch.load(file, "meta", weights_only=True).values()))
    return file.stat().st_size


def _pin_path(store: Store, victim: str) -> Path:
    return store.victim_path(f"pin-{digest(victim)}.json")


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [file for file in folder.iterdir() if matches(file.name, patterns)]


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
    _read_config(folder, victim)
    return digest_files(_checkpoint_files(folder))


def _read_config(folder: Path, victim: str) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f'"{victim}" has no readable config.json. Copy or download it again.')
    if "model_type" not in config:
        raise InputError(
            f'The config.json of "{victim}" does not name its architecture. '
            'Add it, as in "model_type": "bert".'
        )
    return config


def download(victim: str, patterns: list[str]) -> Path:
    """The folder in the hub's cache with the files of `victim`, an `id` or an `id@revision`."""
    return fetch_snapshot(victim, patterns, _ESSENTIAL_FILES)
