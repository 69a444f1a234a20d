"""Stripping a model of all that tells where it came from, and so might give its label away."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from heron_bench.models.checkpoint import SAFE_OPTIONS, load_tokenizer, longest_input

# Settings of training or of output, which change no prediction.
_IDLE_KEYS = re.compile(
    r"_.*|.*drop(out)?(_prob)?|.*_dropout_.*|init(ializer)?_(range|std)|output_.*|return_dict"
    r"|use_cache|chunk_size_.*|gradient_checkpointing|architectures|transformers_version"
)
TOKENIZER_SETTINGS = ("padding_side", "truncation_side", "model_input_names")


def rename(model: PreTrainedModel, name: str) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.name_or_path = name
    model.config.name_or_path = name


def load_nameless_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A tokenizer keeps the paths of the files that it was read from."""
    tokenizer = load_tokenizer(folder)
    for settings in vars(tokenizer), tokenizer.init_kwargs:
        for key, value in settings.items():
            if isinstance(value, str | Path) and str(value).startswith(str(folder)):
                settings[key] = None
    tokenizer.name_or_path = ""
    return tokenizer


def save_anonymous(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    labels: Sequence[str],
    victim: Path | None,
    folder: Path,
) -> None:
    """Save what decides the model's predictions. All else is as its victim has it, or default."""
    model.save_pretrained(folder)
    _plain_config(model, labels, victim).save_pretrained(folder)
    plain = _plain_tokenizer(tokenizer)
    if victim and _behaviour(inherited := load_tokenizer(victim)) == _behaviour(tokenizer):
        plain = inherited
    plain.model_max_length = longest_input(model)
    plain.save_pretrained(folder)


def tokenizer_settings(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """What it takes, beside its definition, to build a tokenizer again."""
    settings = {key: getattr(tokenizer, key) for key in TOKENIZER_SETTINGS}
    return settings | tokenizer.special_tokens_map


def tokenizer_definition(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """As in `tokenizer.json`. None for a tokenizer that is written in Python."""
    if not isinstance(tokenizer, TokenizersBackend):
        return None
    return str(_unused(tokenizer.backend_tokenizer.to_str()).to_str())


def build_tokenizer(definition: str, settings: dict[str, Any]) -> PreTrainedTokenizerBase:
    # A model's own tokenizer class would replace parts of the definition with its defaults.
    return TokenizersBackend(tokenizer_object=_unused(definition), **settings)


def _unused(definition: str) -> Tokenizer:
    """A tokenizer remembers the lengths that it last cut and padded to."""
    backend = Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> object:
    return tokenizer_definition(tokenizer) or tokenizer, tokenizer_settings(tokenizer)


def _plain_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if definition := tokenizer_definition(tokenizer):
        return build_tokenizer(definition, tokenizer_settings(tokenizer))
    known = {*inspect.signature(type(tokenizer)).parameters, *tokenizer_settings(tokenizer)}
    tokenizer.init_kwargs = {k: v for k, v in tokenizer.init_kwargs.items() if k in known}
    return tokenizer


def _plain_config(
    model: PreTrainedModel, labels: Sequence[str], victim: Path | None
) -> PreTrainedConfig:
    kind = type(model.config)
    defaults = kind().to_dict()
    inherited = AutoConfig.from_pretrained(victim, **SAFE_OPTIONS).to_dict() if victim else {}
    # Some architectures read keys that their config class does not declare.
    source = inspect.getsource(inspect.getmodule(model) or type(model))
    read = {*defaults, *re.findall(r'config(?:\.|, ")(\w+)', source)}
    own = {k: v for k, v in model.config.to_dict().items() if k in read}
    settings = inherited | {k: v for k, v in own.items() if not _IDLE_KEYS.fullmatch(k)}
    settings |= {
        "architectures": [type(model).__name__],
        "id2label": dict(enumerate(labels)),
        "label2id": {name: index for index, name in enumerate(labels)},
        "problem_type": "single_label_classification",
    }
    return kind.from_dict(settings)
