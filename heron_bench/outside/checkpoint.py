"""Opening a checkpoint that may be hostile, and checking that a base checkpoint fits it.

Transformers is shown only a copy with the tokenizer, a cleaned config and the safetensors that it
would have chosen itself. So no remote code can run and no pickle can load, whatever else is there.
"""

import glob
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from heron_bench.errors import InputError
from heron_bench.hashing import digest_files
from heron_bench.models.checkpoint import (
    SAFE_OPTIONS,
    load_backbone,
    load_tokenizer,
    require_vocabulary,
    widened,
    word_embeddings,
)
from heron_bench.zoo.victims import CHECKPOINT_FILES, TOKENIZER_FILES, download, matching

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
class Checkpoint:
    name: str
    source: Path
    folder: Path
    """The copy that is safe to load."""
    weights: list[str]
    """The files that the copy's weights are, by their paths in the source."""
    hub_files: list[str]
    """All that its repository holds, downloaded or not. A folder has none."""

    @property
    def digest(self) -> str:
        return digest_files(self.folder.iterdir())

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


def open_checkpoint(name: str, copy: Path, from_hub: bool = False) -> Checkpoint:
    """`name` is a folder, or a hub id with an optional `@revision`."""
    source = Path(name).expanduser()
    hub_id = name if from_hub or not source.is_dir() else None
    if hub_id:
        if not _HUB_ID.fullmatch(name.partition("@")[0]) or source.is_file():
            raise InputError(f"{name} is not a folder. Name the one that holds config.json.")
        source = download(name, [*CHECKPOINT_FILES, _CARD, _ADAPTER])
    hub_files = _hub_files(hub_id) if hub_id else []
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
    for file in matching(source, ["config.json", *TOKENIZER_FILES]):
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


def _hub_files(hub_id: str) -> list[str]:
    """The repository's files, by the list that a download caches."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    repository, _, revision = hub_id.partition("@")
    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=revision or None)]
    except CachedRepoTreeNotFoundError:
        log.warning("The hub cannot be reached, so only the cached files of %s are known.", hub_id)
        return []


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
    return model, tokenizer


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
    signs += [f'the task "{task}"'] if _PAIR_TASKS.fullmatch(task) else []
    if signs:
        raise InputError(
            f"{name} classifies pairs of texts: its config has {signs[0]}. {_ONLY_SINGLE_TEXTS}"
        )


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
    if _has_trained_second_segment(base, model):
        raise InputError(
            f"The model was trained on pairs of texts: its embedding of a second segment differs "
            f"from that of {name}. {_ONLY_SINGLE_TEXTS} If pairs were only an earlier stage of its "
            "training, pass that stage's checkpoint as --base."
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
