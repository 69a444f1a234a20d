"""Reading and writing Hugging Face folders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from heron_bench.errors import InputError

SAFE_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_LONGEST_INPUT = 4096


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A tokenizer that can pad."""
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, **SAFE_OPTIONS)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_classifier(folder: Path, **config: Any) -> PreTrainedModel:
    """A float32 classifier in evaluation mode. `config` overrides the folder's own."""
    model: PreTrainedModel = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, **SAFE_OPTIONS, **config
    )
    return model


def load_backbone(folder: Path) -> PreTrainedModel:
    """A pretrained checkpoint without any head."""
    with seeded(0):
        model: PreTrainedModel = AutoModel.from_pretrained(
            folder, dtype=torch.float32, **SAFE_OPTIONS
        )
    return model


def new_classifier(
    folder: Path, tokenizer: PreTrainedTokenizerBase, labels: Sequence[str], seed: int
) -> PreTrainedModel:
    """A pretrained checkpoint with a head for `labels`. Unless it has one, `seed` draws it."""
    with seeded(seed):
        return load_classifier(
            folder,
            num_labels=len(labels),
            id2label=dict(enumerate(labels)),
            label2id={name: index for index, name in enumerate(labels)},
            pad_token_id=tokenizer.pad_token_id,
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
        )


def save_classifier(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def longest_input(model: PreTrainedModel) -> int:
    """The most tokens that a model can take. Tokenizers often do not say."""
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    pad_id = getattr(positions, "padding_idx", None)
    reserved = 0 if pad_id is None else pad_id + 1
    limit: int = getattr(model.config, "max_position_embeddings", _LONGEST_INPUT) - reserved
    if limit < 1:
        # XLNet says so. Its head reads the last column, where a batch here has its padding.
        raise InputError(f"The architecture {model.config.model_type} is not supported.")
    return limit


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and put the caller's random state back afterwards."""
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(seed)
        yield


def require_vocabulary(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """Transformers makes up an empty tokenizer for a folder that has none."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer beside its weights.")
