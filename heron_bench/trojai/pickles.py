"""Writing the pickles that TrojAI's detectors load, and reading those of its datasets.

A pickle opens only under the Transformers that wrote it, or one near it. So for writing, another
environment's Python can be asked to build the model again and pickle it there.

On reading, no class that a pickle names is imported. Torch's restricted loader builds the tensors,
and is given an inert stand-in for everything else. The installed Transformers then builds the model
from the config and the weights alone.
"""

import json
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

from heron_bench.errors import InputError
from heron_bench.models.anonymity import (
    TOKENIZER_SETTINGS,
    build_tokenizer,
    tokenizer_definition,
    tokenizer_settings,
)
from heron_bench.trojai import repickle
from heron_bench.trojai.layout import write_json

_PROBE = "The film was not bad, and the parcel came late."
_OUR_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "HERON_", "RAY_")
_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

log = logging.getLogger(__name__)


class NoTransformersError(InputError):
    """The other environment cannot load a model of any version."""


def write_pickles(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    model_file: Path,
    tokenizer_file: Path,
    python: str | None = None,
) -> str:
    """Returns the versions of the libraries that wrote them."""
    for file in model_file, tokenizer_file:
        file.parent.mkdir(parents=True, exist_ok=True)
    if python is None:
        return repickle.save(model, tokenizer, str(model_file), str(tokenizer_file))
    with tempfile.TemporaryDirectory(dir=model_file.parent) as scratch:
        _describe(model, tokenizer, Path(scratch))
        done = subprocess.run(
            [python, repickle.__file__, scratch, model_file, tokenizer_file],
            env=foreign_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    if done.returncode:
        kind = NoTransformersError if done.returncode == repickle.NO_LIBRARIES else InputError
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise kind(f"{python} could not build and pickle the model: {cause}")
    return done.stdout.strip().rpartition("\n")[2]


def require_python(python: str) -> str:
    if (found := shutil.which(Path(python).expanduser())) is None:
        raise InputError(f'There is no program "{python}". Name the path of a Python.')
    return found


def foreign_environment() -> dict[str, str]:
    """Without what would lead another program to our packages, to the zoo or into Ray."""
    return {key: value for key, value in os.environ.items() if not key.startswith(_OUR_VARIABLES)}


def _describe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """In formats that every release can read."""
    if (definition := tokenizer_definition(tokenizer)) is None:
        raise InputError("Only a model with a fast tokenizer can be pickled by another Python.")
    ids = tokenizer(_PROBE, truncation=True)["input_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([ids], device=model.device)).logits[0].tolist()
    description = {
        "name": model.name_or_path,
        "config": model.config.to_diff_dict(),
        "tokenizer": {
            **tokenizer_settings(tokenizer),
            "model_max_length": tokenizer.model_max_length,
        },
        "probe": {"text": _PROBE, "ids": ids, "logits": logits},
    }
    write_json(folder / repickle.DESCRIPTION, description)
    (folder / repickle.TOKENIZER).write_text(definition, encoding="utf-8")
    weights = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    np.savez(folder / repickle.WEIGHTS, allow_pickle=False, **weights)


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
    return {**plain, "model_type": model_types[pickled.class_name]}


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
