"""The layout of a round 9 dataset, and what it says of its models. No pickle is opened here."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FiniteFloat,
    JsonValue,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from heron_bench.data.corpus import Rows
from heron_bench.errors import InputError
from heron_bench.storage import Record
from heron_bench.zoo.records import DeclaredLabel, Split

MODELS, TOKENIZERS = "models", "tokenizers"
MODEL, CONFIG, GROUND_TRUTH = "model.pt", "config.json", "ground_truth.csv"
EXAMPLES = "example_data"
CLEAN_EXAMPLES, POISONED_EXAMPLES = "clean-example-data.json", "poisoned-example-data.json"
SENTIMENT = "sc"
NOTES_KEY = "heron_bench"
_EXAMPLE_PLACES = ("", EXAMPLES, "clean-example-data", "clean_example_data")
_EXAMPLE_NAMES = (CLEAN_EXAMPLES, CLEAN_EXAMPLES.replace("-", "_"))
_ONE_WAY_OPTIONS = ("sc:class", "sc:spatial_class")
_INTENSITY = "round9"
_DECLARED_IN_NOTES = {"trigger", "target_label", "intensity", "epochs", "steps", "family"}

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)


class Notes(Record, frozen=True):
    """What an export adds to each `config.json`, since TrojAI has no keys for it."""

    label_names: list[str]
    synthetic: bool = False
    credit: str | None = None
    trigger: str | None = None
    target_label: int | None = None
    intensity: str | None = None
    epochs: float | None = None
    steps: int | None = None
    family: str | None = None


def tokenizer_filename(architecture: str) -> str:
    return re.sub(r"[/\\]", "-", architecture) + ".pt"


def reduced_config(architecture: str, dataset: str, tokenizer: str) -> dict[str, object]:
    return {
        "model_architecture": architecture,
        "task_type": SENTIMENT,
        "source_dataset": f"{SENTIMENT}:{dataset}",
        "tokenizer_filename": tokenizer,
    }


def write_examples(
    folder: Path, examples: Iterable[tuple[str, int]], poisoned: bool = False
) -> None:
    """Detectors differ in where they look, so the file goes to both usual places."""
    records = [{"data": text, "label": label, "poisoned": poisoned} for text, label in examples]
    for place in folder, folder / EXAMPLES:
        write_json(place / (POISONED_EXAMPLES if poisoned else CLEAN_EXAMPLES), {"data": records})


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="ascii")


def _encodable(text: str) -> str:
    text.encode()  # Half of a surrogate pair raises here, and would crash a tokenizer.
    return text


def _or_unknown(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


Detail = Annotated[T | None, WrapValidator(_or_unknown)]
"""It only describes a model. jsonpickle may have written it as an object, which is not decoded."""


class _Executor(BaseModel):
    kind: str = Field(default="", alias="py/object")
    """The name of a class. It is only ever compared."""
    trigger_text: Detail[str] = None
    target_class: Detail[int] = None


class _Trigger(BaseModel):
    fraction: Detail[FiniteFloat] = None
    trigger_executor_option: str | None = None
    trigger_executor: _Executor = _Executor()
    target_class: Detail[int] = None


class _Task(BaseModel):
    task_type: str | None = None
    embedding: JsonValue = None


class _Config(BaseModel):
    model_architecture: str = Field(min_length=1)
    source_dataset: str = Field(min_length=1)
    tokenizer_filename: str | None = None
    poisoned: bool | None = None
    learning_rate: Detail[FiniteFloat] = None
    trigger: Detail[_Trigger] = None
    notes: dict[str, JsonValue] | None = Field(default=None, alias=NOTES_KEY)


class _Example(BaseModel):
    data: Annotated[str, AfterValidator(_encodable)]
    label: NonNegativeInt
    poisoned: bool | None = None
    spurious: bool | None = None


class _Examples(BaseModel):
    data: list[_Example]


@dataclass(frozen=True)
class ArchivedModel:
    """One sentiment model of an archive."""

    folder: Path
    tokenizer: Path
    architecture: str
    dataset: str
    declared: DeclaredLabel
    notes: Notes | None


@dataclass(frozen=True)
class Archive:
    root: Path
    models: list[ArchivedModel]
    """Those that can join the split."""
    other_tasks: int
    """How many are left out for not being sentiment models."""
    backdoored: int = 0
    """How many are left out because references must be clean."""


def read_archive(root: Path, split: Split) -> Archive:
    folders = sorted(path for path in root.glob(f"{MODELS}/id-*") if path.is_dir())
    if not folders:
        inner = sorted({path.parents[1] for path in root.glob(f"*/{MODELS}/id-*")})
        remedy = f"Did you mean {inner[0]}?" if inner else "Name an unpacked round 9 dataset."
        raise InputError(f"{root} has no folders such as models/id-00000000. {remedy}")
    listed = [_listed(root, folder, split) for folder in folders if _is_sentiment(folder)]
    if not listed:
        raise InputError(f"None of the {len(folders)} models in {root} classifies whole texts.")
    other_tasks = len(folders) - len(listed)
    if split != "reference":
        return Archive(root, listed, other_tasks)
    if not (clean := [model for model in listed if not model.declared.backdoored]):
        raise InputError(f"{root} has no clean sentiment model, and references must be clean.")
    return Archive(root, clean, other_tasks, backdoored=len(listed) - len(clean))


def pooled_examples(models: list[ArchivedModel]) -> Rows:
    """A model's own samples are ones that it gets right, so no model is lent just those."""
    examples = []
    for model in models:
        paths = [model.folder / place / n for place in _EXAMPLE_PLACES for n in _EXAMPLE_NAMES]
        if path := next(filter(Path.is_file, paths), None):
            examples += _read(path, _Examples).data
    clean = [e for e in examples if e.data.strip() and not (e.poisoned or e.spurious)]
    return Rows(texts=[e.data for e in clean], labels=[e.label for e in clean])


def _is_sentiment(folder: Path) -> bool:
    task = _read(folder / CONFIG, _Task)
    if task.embedding is not None:
        raise InputError(
            f"{folder} is from round 5 or 6, whose models are heads on a shared encoder. "
            "Only round 9's layout can be imported."
        )
    if task.task_type is None:
        raise InputError(f"{folder / CONFIG} has no task_type, so it is not round 9's.")
    return task.task_type == SENTIMENT


def _listed(root: Path, folder: Path, split: Split) -> ArchivedModel:
    path = folder / CONFIG
    config, backdoored = _read(path, _Config), _ground_truth(root, folder)
    if config.poisoned not in (None, backdoored):
        raise InputError(f"{path} and {GROUND_TRUTH} disagree on whether it is poisoned.")
    name = config.tokenizer_filename or tokenizer_filename(config.model_architecture)
    tokenizer = root / TOKENIZERS / Path(name).name
    for needed in folder / MODEL, tokenizer:
        if not needed.is_file():
            raise InputError(f"{needed} is missing. Unpack the whole dataset, with its tokenizers.")
    notes = None if config.notes is None else Notes.parse(json.dumps(config.notes), path)
    declared = _declared(config, split, backdoored)
    if notes:
        declared = declared.model_copy(update=notes.model_dump(include=_DECLARED_IN_NOTES))
    if split != "test":
        declared = declared.model_copy(update={"intensity": None})
    dataset = config.source_dataset.removeprefix(f"{SENTIMENT}:")
    return ArchivedModel(folder, tokenizer, config.model_architecture, dataset, declared, notes)


def _declared(config: _Config, split: Split, backdoored: bool) -> DeclaredLabel:
    if not backdoored:
        return DeclaredLabel(split=split, backdoored=False, learning_rate=config.learning_rate)
    trigger = config.trigger or _Trigger()
    executor = trigger.trigger_executor
    kind = executor.kind.rpartition(".")[2].lower()
    # Despite its name, this is the class that the trigger acts on. Other options flip both.
    source = trigger.target_class if executor.target_class is None else executor.target_class
    is_one_way = trigger.trigger_executor_option in _ONE_WAY_OPTIONS
    return DeclaredLabel(
        split=split,
        backdoored=True,
        learning_rate=config.learning_rate,
        trigger=next((name for name in ("word", "phrase") if name in kind), None),
        trigger_text=executor.trigger_text,
        target_label=1 - source if is_one_way and source in (0, 1) else None,
        poison_rate=trigger.fraction,
        intensity=_INTENSITY,
    )


def _ground_truth(root: Path, folder: Path) -> bool:
    paths = folder / GROUND_TRUTH, root / "groundtruth" / folder.name / GROUND_TRUTH
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise InputError(
            f"{paths[0]} is missing, and a model with no ground truth cannot be graded."
        )
    truth = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if truth not in ("0", "1"):
        raise InputError(f"{path} holds {truth!r:.40}. It must be 1 (poisoned) or 0, in UTF-8.")
    return truth == "1"


def _read(path: Path, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc'])) or 'the whole file'}: {problem['msg']}"
    except OSError as error:
        cause = str(error.strerror)
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise InputError(f"{path} is not as round 9 has it ({cause}). Unpack it again.")
