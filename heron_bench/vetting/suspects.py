"""Loading the model under suspicion, and checking that a base checkpoint is really its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from heron_bench.errors import InputError
from heron_bench.models.embeddings import widened, word_embeddings
from heron_bench.models.loading import (
    SAFE_OPTIONS,
    load_backbone,
    load_tokenizer,
    require_vocabulary,
)
from heron_bench.vetting.checkpoints import Checkpoint

_LEAST_LIKENESS = 0.5

log = logging.getLogger(__name__)


def load_suspect(checkpoint: Checkpoint) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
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
    if model.config.num_labels < 2 or model.config.problem_type == "multi_label_classification":
        raise InputError(f"{name} does not choose one of several labels, which a scan relies on.")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{name} has weights that are not finite, so it is damaged.")
    if len(tokenizer) > len(word_embeddings(model)):
        raise InputError(f"{name} has more tokens than embeddings. Its tokenizer is another's.")
    if model.config.pad_token_id is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


def load_base(
    folder: Path, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """The pretrained checkpoint, with room for any tokens that the suspect added."""
    with _blaming(name):
        base, vocabulary = load_backbone(folder), load_tokenizer(folder).get_vocab()
    if cause := _misfit(base, model, vocabulary.items() <= tokenizer.get_vocab().items()):
        raise InputError(
            f"The base {name} does not fit the model: {cause}. "
            "Pass the checkpoint that it was fine-tuned from as --base."
        )
    return widened(base, model)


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


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damaged files fail in many ways.
        log.info("Loading %s failed", name, exc_info=True)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{name} cannot be loaded: {cause}") from None
