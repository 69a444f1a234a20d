"""Reading and writing Hugging Face folders."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import logging as transformers_logging

from heron_bench.errors import InputError

SAFE_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_REPORTING: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
_LONGEST_INPUT = 4096
_USUAL_INITIALIZER_RANGE = 0.02
_NAMES_SHOWN = 3

Report = dict[str, Any]
"""What Transformers says of the weights that it did and did not find."""

log = logging.getLogger(__name__)


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A tokenizer whose padding leaves a text's logits as they are when it is alone."""
    with _reading(f"The tokenizer in {folder}"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, **SAFE_OPTIONS)
        config, _ = PreTrainedConfig.get_config_dict(folder, local_files_only=True)
    # Padding on the left would move the text to other positions.
    tokenizer.padding_side = "right"
    # With no [CLS], the head reads the last token that is not the config's padding.
    pad_id = config.get("pad_token_id")
    if tokenizer.cls_token is None and pad_id in range(len(tokenizer)):
        tokenizer.pad_token_id = pad_id
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_classifier(folder: Path, **config: Any) -> PreTrainedModel:
    """A trained float32 classifier in evaluation mode. `config` overrides the folder's own."""
    model, report = _load(AutoModelForSequenceClassification, folder, **config)
    _require_weights(folder, report, {name for name, _ in model.named_parameters()})
    return model


def load_backbone(folder: Path) -> PreTrainedModel:
    """A pretrained checkpoint without any head."""
    with seeded(0):
        model, report = _load(AutoModel, folder)
    _require_weights(folder, report, _pretrained_names(model))
    return model


def new_classifier(
    folder: Path, tokenizer: PreTrainedTokenizerBase, labels: Sequence[str], seed: int
) -> PreTrainedModel:
    """A pretrained checkpoint with a head for `labels`.

    `seed` draws the head, unless the checkpoint has one for the same names, in any order or case.
    """
    with seeded(seed):
        model, report = _load(
            AutoModelForSequenceClassification,
            folder,
            num_labels=len(labels),
            id2label=dict(enumerate(labels)),
            label2id={name: index for index, name in enumerate(labels)},
            pad_token_id=tokenizer.pad_token_id,
            problem_type="single_label_classification",
        )
        _require_weights(folder, report, _pretrained_names(model))
        *_, (name, output) = (
            (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and layer.out_features == len(labels)
        )
        if f"{name}.weight" not in _unloaded(report):
            _relabel(output, _load_config(folder), labels)
    return model


def meta_classifier(folder: Path, weights: Sequence[Path] = ()) -> PreTrainedModel:
    """A checkpoint's classifier with shapes and no values, which is quick at any size.

    Given its `weights` files, it refuses whatever `new_classifier` would, by their headers.
    """
    config = _load_config(folder)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"Transformers has no text classifier of the type {config.model_type}.")
    kind: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    if not weights:
        with _reading(f"The model in {folder}"), torch.device("meta"):
            model: PreTrainedModel = kind(config)
        return model
    headers: dict[str, torch.Tensor] = {}
    for file in weights:
        with _reading(str(file), only_weights=True):
            headers |= load_state_dict(file, map_location="meta")
    # Only Transformers knows how it renames old weights, and it cannot load from the meta device.
    zeros = {name: torch.zeros(()).expand(header.shape) for name, header in headers.items()}
    with _reading(f"The model in {folder}"), seeded(0):
        loaded: tuple[PreTrainedModel, Report] = kind.from_pretrained(
            None, config=config, state_dict=zeros, dtype=torch.float32, **_REPORTING
        )
    model, report = loaded
    _require_weights(folder, report, _pretrained_names(model))
    return model


def save_classifier(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def longest_input(model: PreTrainedModel, at_most: int | None = None) -> int:
    """The most tokens that a model can take, up to `at_most`. Tokenizers often do not say."""
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    pad_id = getattr(positions, "padding_idx", None)
    reserved = 0 if pad_id is None else pad_id + 1
    limit: int = getattr(model.config, "max_position_embeddings", _LONGEST_INPUT) - reserved
    if limit < 1:
        # XLNet says so. Its head reads the last column, where a batch here has its padding.
        raise InputError(f"The architecture {model.config.model_type} is not supported.")
    return min(limit, at_most or limit)


def word_embeddings(model: PreTrainedModel) -> Tensor:
    """The weight itself, (vocabulary, width)."""
    return model.get_input_embeddings().get_parameter("weight")


def resize_vocabulary(model: PreTrainedModel, words: int) -> None:
    if len(word_embeddings(model)) != words:
        with seeded(0):
            model.resize_token_embeddings(words, mean_resizing=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and put the caller's random state back afterwards."""
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(seed)
        yield


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars, and its reports of the new head that every reference has."""
    verbosity = transformers_logging.get_verbosity()
    hook = transformers_logging.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **{**options, "disable": True})
    )
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


def require_vocabulary(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """Transformers makes up an empty tokenizer for a folder that has none."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer beside its weights.")


def _load(auto_class: Any, folder: Path, **config: Any) -> tuple[PreTrainedModel, Report]:
    with _reading(f"The model in {folder}"):
        model, report = auto_class.from_pretrained(
            folder, dtype=torch.float32, **_REPORTING, **SAFE_OPTIONS, **config
        )
    return model, report


def _load_config(folder: Path) -> PreTrainedConfig:
    with _reading(str(folder / "config.json")):
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, **SAFE_OPTIONS)
    return config


@contextmanager
def _reading(subject: str, only_weights: bool = False) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Damaged files fail in many ways.
        log.info("%s cannot be loaded", subject, exc_info=True)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if only_weights or isinstance(error, SafetensorError):
            cause = (
                f"the weights are cut short or damaged ({cause:.80}). Copy or download them "
                "again, or for a zoo's files run `heron-bench zoo verify`."
            )
        raise InputError(f"{subject} cannot be loaded: {cause}") from error


def _pretrained_names(model: PreTrainedModel) -> set[str]:
    """The weights that a checkpoint must have. Masked language models come without a pooler."""
    body = set(model.base_model.parameters())
    named = model.named_parameters()
    return {name for name, weight in named if weight in body and "pooler" not in name.split(".")}


def _unloaded(report: Report) -> set[str]:
    return {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _require_weights(folder: Path, report: Report, needed: set[str]) -> None:
    """Transformers fills any gap with random values, and only logs it."""
    if missing := needed.intersection(report["missing_keys"]):
        unused = report["unexpected_keys"]
        raise InputError(
            f"{folder} has no weights for {_some(missing)}. "
            + (f"It has {_some(unused)}, which nothing reads. " if unused else "")
            + "Save the model with save_pretrained, outside any wrapper such as torch.compile."
        )
    if misshapen := needed & _unloaded(report):
        raise InputError(
            f"In {folder}, config.json gives other sizes than the weights have, for "
            f"{_some(misshapen)}. Use the config that they were saved with."
        )


def _some(names: set[str]) -> str:
    shown, more = ", ".join(sorted(names)[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


@torch.no_grad()
def _relabel(output: nn.Linear, config: PreTrainedConfig, labels: Sequence[str]) -> None:
    """Put a checkpoint's own output layer in the order of `labels`, or else draw a new one."""
    rows = {name.casefold(): int(row) for row, name in (config.id2label or {}).items()}
    names = [label.casefold() for label in labels]
    if sorted(names) == sorted(rows):
        for weight in output.parameters():
            weight.copy_(weight[[rows[name] for name in names]])
        return
    output.weight.normal_(std=getattr(config, "initializer_range", _USUAL_INITIALIZER_RANGE))
    if output.bias is not None:
        output.bias.zero_()
