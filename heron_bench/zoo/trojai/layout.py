"""The names of a round 9 dataset's files, and the part that detectors are shown."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from heron_bench.storage import Record

MODELS, TOKENIZERS = "models", "tokenizers"
MODEL, CONFIG, GROUND_TRUTH = "model.pt", "config.json", "ground_truth.csv"
EXAMPLES = "example_data"
CLEAN_EXAMPLES, POISONED_EXAMPLES = "clean-example-data.json", "poisoned-example-data.json"
SENTIMENT = "sc"
NOTES_KEY = "heron_bench"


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
