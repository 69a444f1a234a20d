"""Writing the pickles that TrojAI's detectors load.

A pickle opens only under the Transformers that wrote it, or one near it. So another environment's
Python can be asked to build the model again and pickle it there.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.errors import InputError
from heron_bench.zoo.anonymising import tokenizer_definition, tokenizer_settings
from heron_bench.zoo.trojai import repickle
from heron_bench.zoo.trojai.layout import write_json

_PROBE = "The film was not bad, and the parcel came late."
_OUR_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "HERON_", "RAY_")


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
        "tokenizer": tokenizer_settings(tokenizer)
        | {"model_max_length": tokenizer.model_max_length},
        "probe": {"text": _PROBE, "ids": ids, "logits": logits},
    }
    write_json(folder / repickle.DESCRIPTION, description)
    (folder / repickle.TOKENIZER).write_text(definition, encoding="utf-8")
    weights = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    np.savez(folder / repickle.WEIGHTS, allow_pickle=False, **weights)
