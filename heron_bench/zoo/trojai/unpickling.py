"""Turning a pickled model and tokenizer into an ordinary Hugging Face folder.

No class that a pickle names is imported. Torch's restricted loader builds the tensors, and is given
an inert stand-in for everything else. So the version of Transformers that wrote a file is no
matter, and the installed one builds the model from the config and the weights alone.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

from heron_bench.errors import InputError
from heron_bench.zoo.anonymising import TOKENIZER_SETTINGS, build_tokenizer

_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

log = logging.getLogger(__name__)


class _StandIn:
    """Keeps the state of a pickled object, and does nothing with it."""

    class_name = ""
    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def unpickle_checkpoint(model: Path, tokenizer: Path, folder: Path) -> None:
    with _expecting(model, "a whole Transformers classifier"):
        pickled = _load(model)
        settings, weights = _config(pickled.state["config"]), dict(_weights(pickled))
    with _expecting(tokenizer, "a fast Transformers tokenizer"):
        state = _load(tokenizer).state
        rebuilt = build_tokenizer(state["_tokenizer"].state.decode(), _tokenizer_settings(state))
    rebuilt.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))


@contextmanager
def _expecting(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A pickle may hold anything.
        log.info("Reading %s failed", path, exc_info=True)
        raise InputError(
            f"{path} is damaged, or is not {kind} as torch.save writes it ({type(error).__name__})."
        ) from None


def _load(path: Path) -> Any:
    stand_ins: list[Any] = [
        (type("StandIn", (_StandIn,), {"class_name": name.rpartition(".")[2]}), name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _config(pickled: _StandIn) -> dict[str, Any]:
    model_types = {name: kind for kind, name in reversed(CONFIG_MAPPING_NAMES.items())}
    plain = {key: value for key, value in pickled.state.items() if _is_plain(value)}
    return plain | {"model_type": model_types[pickled.class_name]}


def _is_plain(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def _weights(module: _StandIn, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """What `state_dict` would give. Tied weights are copied apart, as safetensors wants."""
    state = module.state
    for name, tensor in (state["_parameters"] | state["_buffers"]).items():
        if tensor is not None and name not in state.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor.detach().clone(memory_format=torch.contiguous_format)
    for name, child in state["_modules"].items():
        if child is not None:
            yield from _weights(child, f"{prefix}{name}.")


def _tokenizer_settings(state: dict[str, Any]) -> dict[str, Any]:
    settings = {key: state[key] for key in TOKENIZER_SETTINGS if key in state}
    for key in _SPECIAL_TOKENS:
        # Early releases give each its own attribute.
        token = state.get("_special_tokens_map", {}).get(key) or state.get(f"_{key}")
        if token is not None:
            settings[key] = token.state["content"] if isinstance(token, _StandIn) else token
    return settings
