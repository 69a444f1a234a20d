"""Pretrained checkpoints, pinned inside the zoo so that workers need no hub."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from heron_bench.config.schema import victim_name
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.models.opener import Trusted, checkpoint_files, open_checkpoint, read_config
from heron_bench.zoo.records import Pin
from heron_bench.zoo.store import Store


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
        config = read_config(self.folder, self.name)
        keys = ("hidden_size", "dim", "n_embd", "d_model")
        return next((int(config[key]) for key in keys if key in config), 768)


def find_victim(victim: str, folder: Path, store: Store, weights: bool = True) -> Victim:
    """Resolve a folder, relative to `folder`, or a hub id. A dry run needs no `weights`."""
    local = folder / Path(victim).expanduser()
    if local.is_dir():
        return Victim(victim_name(victim), open_checkpoint(victim, Trusted(), folder).digest, local)
    if victim.startswith((".", "/", "~")):
        raise InputError(f"There is no folder {local}. Paths are relative to the benchmark file.")
    return hub_victim(victim, store, weights)


def hub_victim(victim: str, store: Store, weights: bool = True) -> Victim:
    if (pin := store.pin(victim)) and store.has_victim(pin.digest):
        return Victim(victim, pin.digest, store.victim(pin.digest))
    checkpoint = open_checkpoint(victim, Trusted(needs_weights=weights), from_hub=True)
    if not weights:
        return Victim(victim, digest(victim), checkpoint.folder, has_weights=False)
    return Victim(victim, checkpoint.digest, checkpoint.folder, hub_id=victim)


def store_victim(victim: Victim, store: Store) -> None:
    if not store.has_victim(victim.digest):
        with store.put_victim(victim.digest) as folder:
            folder.mkdir()
            for file in checkpoint_files(victim.folder):
                shutil.copyfile(file, folder / file.name)
    if victim.hub_id:
        store.put_pin(Pin(victim=victim.hub_id, digest=victim.digest))
