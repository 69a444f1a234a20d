"""Checking that an outside model is a classifier of single texts, and that its base fits it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from heron_bench.errors import InputError
from heron_bench.models.checkpoint import (
    SAFE_OPTIONS,
    load_backbone,
    load_tokenizer,
    require_vocabulary,
    word_embeddings,
)
from heron_bench.models.numerics import best_device
from heron_bench.models.opener import Checkpoint

_LEAST_LIKENESS = 0.5
# Checkpoints often keep these, though no classifier reads them.
_LEFTOVER_WEIGHTS = re.compile(
    r"(.*\.)?(position_ids|token_type_ids|attn\.bias|attention\.bias|masked_bias|inv_freq)"
    r"|(\w+\.)?pooler\..*"
    r"|(cls|lm_head|decoder\.(weight|bias)|vocab_(transform|layer_norm|projector)|sop_classifier"
    r"|(\w+_)?predictions|generator_lm_head|final_logits_bias)(\..*)?"
)
_OTHER_HEADS = re.compile(r".*For(TokenClassification|QuestionAnswering|MultipleChoice)")
_PAIR_LABELS = re.compile(r".*entail.*|no[tn]?[ _-]?(equivalent|duplicate|paraphrase)", re.I)
_PAIR_TASKS = re.compile(r"(glue[:_/-])?([amqswx]nli.*|mrpc|qqp|rte|sts-?b|paws.*)", re.I)
_ROUNDING = 0.005  # Of a row's length, with room to spare for bfloat16.
_UNUSED_WORDS = 0.05
_TIMES_AN_UNUSED_WORD = 5
_ONLY_SINGLE_TEXTS = "Only classifiers of single texts are supported."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutsideModel:
    origin: str
    """What messages and records call it."""
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    def load_base(self, folder: Path, name: str) -> PreTrainedModel:
        """A pretrained checkpoint, once it is sure that the model could have come from it."""
        model, tokenizer = self.model, self.tokenizer
        with _blaming(name):
            base, vocabulary = load_backbone(folder), load_tokenizer(folder).get_vocab()
        if cause := _misfit(base, model, vocabulary.items() <= tokenizer.get_vocab().items()):
            raise InputError(
                f"The base {name} does not fit the model: {cause}. "
                "Pass the checkpoint that it was fine-tuned from as --base."
            )
        if _has_trained_second_segment(base, model):
            raise InputError(
                "The model was trained on pairs of texts: its embedding of a second segment "
                f"differs from that of {name}. {_ONLY_SINGLE_TEXTS} If pairs were only an earlier "
                "stage of its training, pass that stage's checkpoint as --base."
            )
        return base


def load_outside_model(checkpoint: Checkpoint) -> OutsideModel:
    """On the best device, if it is a whole, trained classifier of single texts."""
    name = checkpoint.name
    with _blaming(name):
        tokenizer = load_tokenizer(checkpoint.folder)
        model, report = AutoModelForSequenceClassification.from_pretrained(
            checkpoint.folder, dtype=torch.float32, output_loading_info=True, **SAFE_OPTIONS
        )
    require_vocabulary(tokenizer, name)
    if report["missing_keys"]:
        raise InputError(
            f"{name} has no weights for {min(report['missing_keys'])}, so it is not a trained text "
            "classifier. Name the fine-tuned model, and pass the pretrained one as --base."
        )
    if unused := [key for key in report["unexpected_keys"] if not _LEFTOVER_WEIGHTS.fullmatch(key)]:
        raise InputError(
            f"{name} has weights that {type(model).__name__} has no place for, such as "
            f"{min(unused)}. Without them it would not be the model that was trained, so it cannot "
            "be scanned. If you deploy it without them, save it again from Transformers first."
        )
    _require_one_label_for_one_text(model.config, name)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{name} has weights that are not finite, so it is damaged.")
    if len(tokenizer) > len(word_embeddings(model)):
        raise InputError(f"{name} has more tokens than embeddings. Its tokenizer is another's.")
    if model.config.pad_token_id is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    model.to(best_device())
    return OutsideModel(name, model, tokenizer)


def _require_one_label_for_one_text(config: PreTrainedConfig, name: str) -> None:
    if len(config.id2label or {}) < 2:
        kind = "a model with one output"
    elif config.problem_type == "regression":
        kind = "a regression model"
    elif config.problem_type == "multi_label_classification":
        kind = "a multi-label model"
    else:
        kind = next((f"a {c}" for c in config.architectures or () if _OTHER_HEADS.fullmatch(c)), "")
    if kind:
        raise InputError(
            f"{name} is {kind}. It does not choose one of several labels, which a scan relies on."
        )
    task = str(getattr(config, "finetuning_task", None))
    labels = map(str, (config.id2label or {}).values())
    signs = [f'the label "{label}"' for label in labels if _PAIR_LABELS.fullmatch(label)]
    if _PAIR_TASKS.fullmatch(task):
        signs.append(f'the task "{task}"')
    if signs:
        raise InputError(
            f"{name} classifies pairs of texts: its config has {signs[0]}. {_ONLY_SINGLE_TEXTS}"
        )


def _misfit(base: PreTrainedModel, model: PreTrainedModel, same_tokens: bool) -> str | None:
    if base.config.model_type != model.config.model_type:
        return f"it is a {base.config.model_type}, and the model is a {model.config.model_type}"
    if not same_tokens:
        return "their vocabularies differ"
    theirs, ours = word_embeddings(base), word_embeddings(model).cpu()
    shapes = {name: weight.shape for name, weight in base.named_parameters()}
    for name, weight in model.base_model.named_parameters():
        is_table = weight is word_embeddings(model) and theirs.shape[1] == ours.shape[1]
        if not is_table and shapes.get(name) != weight.shape:
            return f"they differ in size, at {name}"
    has_head = any("SequenceClassification" in name for name in base.config.architectures or ())
    theirs_by_name = dict(base.named_parameters())
    if has_head and all(
        torch.equal(w.cpu(), theirs_by_name[n]) for n, w in model.base_model.named_parameters()
    ):
        return "it is the model itself, so references made from it would share any backdoor"
    likeness = torch.cosine_similarity(theirs[: len(ours)], ours[: len(theirs)]).median()
    return "their word embeddings are unrelated" if likeness < _LEAST_LIKENESS else None


def _has_trained_second_segment(base: PreTrainedModel, model: PreTrainedModel) -> bool:
    """Single texts are all of segment 0, so they leave the other row as an unused word's."""
    key = "embeddings.token_type_embeddings.weight"
    ours = dict(model.base_model.named_parameters()).get(key)
    if ours is None or len(ours) < 2:
        return False
    theirs = base.get_parameter(key)
    unused = _moves(word_embeddings(model), word_embeddings(base)).quantile(_UNUSED_WORDS)
    noise = _TIMES_AN_UNUSED_WORD * unused + _ROUNDING * theirs[1].norm()
    return bool(_moves(ours, theirs)[1] > noise)


def _moves(table: Tensor, origin: Tensor) -> Tensor:
    """How far each row that both have lies off its first direction, which weight decay keeps."""
    rows = table.detach().cpu()[: len(origin)]
    directions = torch.nn.functional.normalize(origin.detach()[: len(table)], dim=1)
    moves: Tensor = (rows - (rows * directions).sum(1, keepdim=True) * directions).norm(dim=1)
    return moves


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damaged files fail in many ways.
        log.info("Loading %s failed", name, exc_info=True)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{name} cannot be loaded: {cause}") from None
