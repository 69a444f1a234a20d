"""Opening a checkpoint that may be hostile.

Transformers is shown only a copy with the tokenizer, the safetensors and a cleaned config, so no
remote code can run and no pickle can load, whatever else the folder holds.
"""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heron_bench.errors import InputError
from heron_bench.seeds import digest_files
from heron_bench.zoo.victims import CHECKPOINT_FILES, download, matching

_CARD = "README.md"
_INDEX = "model.safetensors.index.json"
# Each of these can name code, or another file, for Transformers to load.
_ACTIVE_KEYS = re.compile(r"_.*|.*_implementation|auto_map|custom_pipelines|transformers_weights")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    source: Path
    folder: Path
    """The copy that is safe to load."""

    @property
    def digest(self) -> str:
        return digest_files(self.folder.iterdir())

    def stated_base(self) -> str | None:
        """The hub id that its metadata names as its origin. Paths in there are not followed."""
        from huggingface_hub import repocard

        try:
            card = repocard.metadata_load(self.source / _CARD) or {}
        except Exception:  # A card is optional, and may hold anything.
            log.info("The model card is unreadable", exc_info=True)
            card = {}
        stated = card.get("base_model")
        # Trainer's examples name a model after its base.
        named_after, is_named_so, _ = self.name.partition("-finetuned-")
        candidates = [
            *(stated if isinstance(stated, list) else [stated]),
            _read_json(self.source / "config.json", self.name).get("_name_or_path"),
            named_after if is_named_so and not Path(self.name).exists() else None,
        ]
        ids = (name for name in candidates if isinstance(name, str) and _HUB_ID.fullmatch(name))
        return next((name for name in ids if name != self.name.partition("@")[0]), None)


def open_checkpoint(name: str, copy: Path, from_hub: bool = False) -> Checkpoint:
    """`name` is a folder, or a hub id with an optional `@revision`."""
    source = Path(name).expanduser()
    if from_hub or not source.is_dir():
        if not _HUB_ID.fullmatch(name.partition("@")[0]) or source.is_file():
            raise InputError(f"{name} is not a folder. Name the one that holds config.json.")
        source = download(name, [*CHECKPOINT_FILES, _CARD])
    config = _read_json(source / "config.json", name)
    files = matching(source, CHECKPOINT_FILES)
    weights = {file.name for file in files if file.suffix == ".safetensors"}
    if (source / _INDEX).is_file():
        shards = _read_json(source / _INDEX, name).get("weight_map")
        if not isinstance(shards, dict) or not set(map(str, shards.values())) <= weights:
            raise InputError(f"{name}: {_INDEX} names files that are not among its safetensors.")
    if not weights:
        raise InputError(
            f"{name} has no model.safetensors. Other formats are pickles, which can run code and "
            "are never loaded. Ask for safetensors, or convert it on a machine that you can lose."
        )
    if config.get("auto_map") or config.get("quantization_config"):
        raise InputError(
            f"{name} needs custom or quantisation code, which is never run. Without that it would "
            "not be the model that you deploy, so it cannot be scanned."
        )
    copy.mkdir()
    for file in files:
        if file.name in weights:
            (copy / file.name).symlink_to(file.resolve())
        elif file.name in ("config.json", "tokenizer_config.json"):
            (copy / file.name).write_text(json.dumps(_cleaned(_read_json(file, name))))
        else:
            shutil.copyfile(file, copy / file.name)
    return Checkpoint(name, source, copy)


def _read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{name} has no readable {path.name}, as save_pretrained would write it.")
    return content


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in settings.items()
        if key == "__type" or not (_ACTIVE_KEYS.fullmatch(key) or key.endswith("_file"))
    }
