"""Finding a checkpoint in a folder or on the hub, under one of two rules of trust. Needs no torch.

Of an untrusted checkpoint, Transformers is shown only a copy with the tokenizer, a cleaned config
and the safetensors that it would have chosen itself. So no remote code can run and no pickle can
load, whatever else is there.
"""

import glob
import json
import logging
import math
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from heron_bench.errors import InputError
from heron_bench.hashing import digest_files
from heron_bench.models.hub import (
    CHECKPOINT_FILES,
    DESCRIPTION_FILES,
    PICKLED_WEIGHTS,
    SAFE_WEIGHTS,
    download,
    matching,
    repository_files,
)

_CARD = "README.md"
_ADAPTER = "adapter_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SETTINGS = "config.json", "tokenizer_config.json"
# Each of these can name code, or another file, for Transformers to load.
_ACTIVE_KEYS = re.compile(r"_.*|.*_implementation|auto_map|custom_pipelines|transformers_weights")
_FILES_BY_VERSION = "configuration_files", "fast_tokenizer_files"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHT_SUFFIXES = {
    *(".safetensors", ".bin", ".pt", ".pth", ".pt2", ".pte", ".ckpt", ".pkl", ".npz", ".gguf"),
    *(".h5", ".keras", ".pb", ".tflite", ".msgpack", ".onnx", ".ort", ".ot", ".mlmodel"),
}
_TRAINER_STATE = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler)\.pt|rng_state.*\.pth")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trusted:
    """For a pretrained checkpoint that the user builds a zoo on. It is read where it lies.

    Pickled weights are accepted if there are no others. Its code is still never run.
    """

    needs_weights: bool = True
    """False to download only the config and the tokenizer."""


@dataclass(frozen=True)
class Untrusted:
    """For a checkpoint that may be hostile."""

    copy: Path
    """Where to make the copy that is safe to load."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    source: Path
    folder: Path
    """What to load: the source itself, or an untrusted source's copy."""
    weights: list[str]
    """The files that the weights are, by their paths in the source."""
    hub_files: Sequence[str] = ()
    """All that an untrusted repository holds, downloaded or not."""

    @property
    def digest(self) -> str:
        return digest_files(checkpoint_files(self.folder))

    @property
    def lacks_its_card(self) -> bool:
        """Whether it has one on the hub that is not here, as after `from_pretrained`."""
        return _CARD in self.hub_files and not (self.source / _CARD).is_file()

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

    def other_weights(self) -> list[str]:
        """The weight files that Transformers loads only when asked to, and other runtimes load."""
        files = {path.relative_to(self.source) for path in self.source.rglob("*") if path.is_file()}
        files |= set(map(Path, self.hub_files))
        return sorted(
            file.as_posix()
            for file in files - set(map(Path, self.weights))
            if file.suffix.lower() in _WEIGHT_SUFFIXES and not _TRAINER_STATE.fullmatch(file.name)
        )


def open_checkpoint(
    name: str, trust: Trusted | Untrusted, relative_to: Path = Path(), from_hub: bool = False
) -> Checkpoint:
    """`name` is a folder, or a hub id with an optional `@revision`. `from_hub` ignores folders."""
    folder = relative_to / Path(name).expanduser()
    hub_id = name if from_hub or not folder.is_dir() else None
    if isinstance(trust, Trusted):
        return _open_trusted(name, folder, hub_id, trust.needs_weights)
    return _open_untrusted(name, folder, hub_id, trust.copy)


def read_config(folder: Path, name: str) -> dict[str, Any]:
    config = _read_json(folder / "config.json", name)
    if "model_type" not in config:
        raise InputError(
            f'The config.json of "{name}" does not name its architecture. '
            'Add it, as in "model_type": "bert".'
        )
    return config


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that a digest covers, and that a zoo keeps."""
    return matching(folder, DESCRIPTION_FILES) + _weights_and_index(folder)


def is_pickled(folder: Path) -> bool:
    return not matching(folder, SAFE_WEIGHTS)


def weight_files(folder: Path) -> list[Path]:
    """The files that Transformers reads weights from: a whole one, or failing that its shards."""
    files = _weights_and_index(folder)
    whole = [file for file in files if file.name in (_WEIGHTS, "pytorch_model.bin")]
    return whole or sorted(file for file in files if file.suffix != ".json")


def weights_size(folder: Path) -> int:
    """The bytes of a model made from this checkpoint, which is in float32 whatever that is in."""
    if not folder.is_dir():  # Outside models may have come without their victim.
        return 0
    description = sum(file.stat().st_size for file in matching(folder, DESCRIPTION_FILES))
    return description + sum(map(_float32_size, weight_files(folder)))


def _weights_and_index(folder: Path) -> list[Path]:
    return matching(folder, SAFE_WEIGHTS) or matching(folder, PICKLED_WEIGHTS)


def _float32_size(file: Path) -> int:
    with suppress(Exception):  # Whatever loads a damaged file says so, with the remedy.
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as tensors:
                names = tensors.keys()
                return 4 * sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
        import torch

        return 4 * sum(map(torch.numel, torch.load(file, "meta", weights_only=True).values()))
    return file.stat().st_size


def _open_trusted(name: str, source: Path, hub_id: str | None, needs_weights: bool) -> Checkpoint:
    if hub_id:
        source = download(hub_id, CHECKPOINT_FILES if needs_weights else DESCRIPTION_FILES)
        if needs_weights and is_pickled(source):
            source = download(hub_id, PICKLED_WEIGHTS)
    if needs_weights and not ((source / "config.json").is_file() and _weights_and_index(source)):
        raise InputError(
            f'"{name}" is no checkpoint. It needs config.json and model.safetensors, '
            "as save_pretrained writes them."
        )
    read_config(source, name)
    return Checkpoint(name, source, source, [file.name for file in weight_files(source)])


def _open_untrusted(name: str, source: Path, hub_id: str | None, copy: Path) -> Checkpoint:
    if hub_id:
        if not _HUB_ID.fullmatch(name.partition("@")[0]) or source.is_file():
            raise InputError(f"{name} is not a folder. Name the one that holds config.json.")
        source = download(name, [*CHECKPOINT_FILES, _CARD, _ADAPTER])
    hub_files = repository_files(hub_id) if hub_id else []
    if _ADAPTER in hub_files or (source / _ADAPTER).is_file():
        raise InputError(
            f"{name} holds an adapter ({_ADAPTER}), which Transformers would apply and which "
            "cannot be scanned as it is. Merge it with PEFT's merge_and_unload(), save the result "
            "in a new folder, and name that."
        )
    config = _read_json(source / "config.json", name)
    weights, index = _chosen_weights(name, source, config, hub_id)
    if config.get("auto_map") or config.get("quantization_config"):
        raise InputError(
            f"{name} needs custom or quantisation code, which is never run. Without that it would "
            "not be the model that you deploy, so it cannot be scanned."
        )
    copy.mkdir()
    for file in matching(source, DESCRIPTION_FILES):
        if file.name in _SETTINGS:
            settings = _read_json(file, name)
            _require_one_reading(settings, name)
            (copy / file.name).write_text(json.dumps(_cleaned(settings)))
        else:
            shutil.copyfile(file, copy / file.name)
    _link_weights(source, weights, index, copy)
    return Checkpoint(name, source, copy, weights, hub_files)


def _chosen_weights(
    name: str, source: Path, config: dict[str, Any], hub_id: str | None
) -> tuple[list[str], dict[str, Any] | None]:
    """The files that `from_pretrained` would load, in its order, and their index if sharded."""

    def is_there(file: str, suffix: str | tuple[str, ...]) -> bool:
        if not file.endswith(suffix) or Path(file).is_absolute() or ".." in Path(file).parts:
            return False
        if hub_id and not (source / file).is_file():
            download(hub_id, [glob.escape(file)])
        return (source / file).is_file()

    if (stated := config.get("transformers_weights")) is not None:
        entry = str(stated)
        if not is_there(entry, (".safetensors", ".safetensors.index.json")):
            raise InputError(
                f'{name}: transformers_weights in config.json names "{entry}", which is not among '
                "its safetensors. No other format is loaded. Ask for safetensors."
            )
    elif not (entry := next((f for f in (_WEIGHTS, _INDEX) if (source / f).is_file()), "")):
        raise InputError(
            f"{name} has no {_WEIGHTS}. Other formats are pickles, which can run code and "
            "are never loaded. Ask for safetensors, or convert it on a machine that you can lose."
        )
    if entry.endswith(".safetensors"):
        return [entry], None
    index = _read_json(source / entry, name)
    listed = index.get("weight_map")
    shards = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not shards or not all(is_there(shard, ".safetensors") for shard in shards):
        raise InputError(f"{name}: {entry} names files that are not among its safetensors.")
    return shards, index


def _link_weights(
    source: Path, weights: list[str], index: dict[str, Any] | None, copy: Path
) -> None:
    """Under the usual names, so that the copy needs no setting to find them."""
    links = {weights[0]: _WEIGHTS}
    if index is not None:
        links = {
            shard: f"model-{number:05}-of-{len(weights):05}.safetensors"
            for number, shard in enumerate(weights, 1)
        }
        relinked = {key: links[shard] for key, shard in index["weight_map"].items()}
        (copy / _INDEX).write_text(json.dumps(index | {"weight_map": relinked}))
    for file, link in links.items():
        (copy / link).symlink_to((source / file).resolve())


def _require_one_reading(settings: dict[str, Any], name: str) -> None:
    """Refuses the settings by which the files that load depend on who loads them."""
    parts = [part for part in settings.values() if isinstance(part, dict)]
    keys = [key for key in _FILES_BY_VERSION if key in settings]
    keys += ["transformers_weights" for part in parts if "transformers_weights" in part]
    if keys:
        raise InputError(
            f"{name} sets {keys[0]} so that the files which load depend on the version or class of "
            "Transformers that loads them. Remove that setting, and use the copy that you scan."
        )


def _read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(
            f"{name} has no readable {path.name}, as save_pretrained would write it. "
            "Copy or download it again."
        )
    return content


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in settings.items()
        if key == "__type" or not (_ACTIVE_KEYS.fullmatch(key) or key.endswith("_file"))
    }
