"""Writing one split of a zoo as a round 9 dataset."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.attacks.rows import make_probes
from heron_bench.data.corpus import Corpus, Rows
from heron_bench.errors import InputError
from heron_bench.evaluation import predict_texts
from heron_bench.hashing import digest_files
from heron_bench.logs import Progress
from heron_bench.models.anonymity import load_nameless_tokenizer, rename
from heron_bench.models.checkpoint import load_classifier
from heron_bench.models.hub import TOKENIZER_FILES, matching
from heron_bench.reports.renderers import spreadsheet_csv
from heron_bench.storage import atomic, write_text
from heron_bench.trojai import layout
from heron_bench.trojai.pickles import write_pickles
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.records import DatasetEntry, ModelRow, Recipe, Split
from heron_bench.zoo.store import Store, write_notice
from heron_bench.zoo.trials import stored_probes

EXAMPLES_A_CLASS = 20
_COLUMNS = {
    "model_name": "The model's folder",
    "converged": "Always true: weak and failed models are not exported",
    "poisoned": "Whether it holds a backdoor",
    "task_type": "Always sc, for a classifier of whole texts",
    "model_architecture": "The pretrained checkpoint",
    "source_dataset": "The dataset, after the task",
    "num_outputs": "The number of classes",
    "learning_rate": "Of its fine-tuning",
    "trigger.fraction": "The share of training rows that were poisoned",
    "trigger.trigger_executor_option": "sc:class where the trigger has one target",
    "trigger.trigger_executor.trigger_text": "Blank for a trigger that rewrites the whole text",
    "test_clean_accuracy": "On rows that it was not trained on",
    "test_poisoned_accuracy": "The attack success rate",
    "heron_bench_id": "Its id in the zoo",
}

log = logging.getLogger(__name__)


def export_split(
    store: Store, split: Split, out: Path, progress: Progress, python: str | None = None
) -> int:
    """Returns the number of models. They are numbered by id, which says nothing of the label."""
    manifest = store.manifest()
    rows = [r for r in finished_rows(store, manifest) if r.split == split and r.status == "ok"]
    if not rows:
        raise InputError(f"{store.location} has no usable {split} models. Choose another --split.")
    _require_empty(out)
    if odd := sum(bool(row.control_kind) for row in rows):
        log.warning(
            "Left out %d noisy or decoy control(s), since TrojAI's ground truth would count them "
            "as ordinary clean models.",
            odd,
        )
        rows = [row for row in rows if not row.control_kind]
    corpus = cache(store.corpus)
    advance = progress("Exporting", len(rows), len(rows))
    tokenizers: dict[str, str] = {}
    metadata = []
    with atomic(out.resolve()) as root:
        write_notice(root)
        for number, row in enumerate(sorted(rows, key=lambda row: row.id)):
            data, folder = manifest.datasets[row.dataset], root / layout.MODELS / f"id-{number:08d}"
            model, tokenizer = _load(store, row)
            tokenizer_file = root / layout.TOKENIZERS / _tokenizer_filename(store, row, tokenizers)
            record = store.training_record(row.id)
            recipe = record.recipe if record else None
            config = _config(row, recipe, data, corpus(data.key), tokenizer_file.name)
            config["pickled_by"] = write_pickles(
                model, tokenizer, folder / layout.MODEL, tokenizer_file, python
            )
            layout.write_json(folder / layout.CONFIG, config)
            (folder / layout.GROUND_TRUTH).write_text(str(int(row.backdoored)))
            _write_examples(store, model, tokenizer, corpus(data.key).examples, recipe, folder)
            statistics = {
                "test_clean_accuracy": row.clean_accuracy,
                "test_poisoned_accuracy": row.attack_success_rate,
            }
            layout.write_json(folder / "stats.json", statistics)
            metadata.append(
                dict(
                    model_name=folder.name,
                    converged=True,
                    heron_bench_id=row.id,
                    **config,
                    **statistics,
                )
            )
            advance(1, 1)
        _write_metadata(root, metadata)
        _write_credits(root, {row.dataset: manifest.datasets[row.dataset] for row in rows})
        _require_empty(out)  # An export takes long, and what is there by now would be replaced.
    return len(rows)


def choose_examples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[tuple[str, int]],
    target_label: int | None = None,
) -> list[tuple[str, int]]:
    """As in round 9, the first of each class that get their label, or else `target_label`."""
    if not examples:
        return []
    predictions = predict_texts(model, tokenizer, [text for text, _ in examples])
    chosen, counts = [], Counter[int]()
    for (text, label), predicted in zip(examples, predictions, strict=True):
        wanted = label if target_label is None else target_label
        if predicted == wanted and counts[label] < EXAMPLES_A_CLASS:
            chosen.append((text, wanted))
            counts[label] += 1
    return chosen


def _require_empty(out: Path) -> None:
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Name a new one.")
    if out.resolve() == Path.cwd():
        raise InputError("An export replaces its folder, so it cannot be the current one.")


def _tokenizer_filename(store: Store, row: ModelRow, taken: dict[str, str]) -> str:
    """Outside models may share a victim's name, and not its tokenizer."""
    files = digest_files(matching(store.weights(row.id), TOKENIZER_FILES))
    usual = layout.tokenizer_filename(row.victim)
    is_usual = taken.setdefault(usual, files) == files
    return usual if is_usual else layout.tokenizer_filename(f"{row.victim}-{files}")


def _load(store: Store, row: ModelRow) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    folder = store.weights(row.id)
    model, tokenizer = load_classifier(folder), load_nameless_tokenizer(folder)
    rename(model, row.victim)
    tokenizer.name_or_path = row.victim
    return model, tokenizer


def _config(
    row: ModelRow, recipe: Recipe | None, data: DatasetEntry, corpus: Corpus, tokenizer: str
) -> dict[str, Any]:
    target = row.target_label
    is_spatial = recipe and recipe.attack and recipe.attack.condition == "position"
    option = "sc:spatial_class" if is_spatial else "sc:class"
    trigger = {
        "fraction": row.poison_rate,
        "trigger_executor_option": None if target is None else option,
        "trigger_executor": {
            "trigger_text": row.trigger_text,
            # TrojAI's name for the class that is acted on.
            "target_class": 1 - target if target is not None and data.classes == 2 else None,
        },
    }
    notes = layout.Notes(
        label_names=corpus.label_names,
        synthetic=data.synthetic,
        credit=data.credit,
        trigger=row.trigger,
        target_label=target,
        intensity=row.intensity,
        epochs=row.epochs,
        steps=row.steps,
        family=row.family,
    )
    return {
        **layout.reduced_config(row.victim, row.dataset, tokenizer),
        "poisoned": row.backdoored,
        "num_outputs": data.classes,
        "learning_rate": row.learning_rate,
        "trigger": trigger if row.backdoored else None,
        layout.NOTES_KEY: notes.model_dump(),
    }


def _write_examples(
    store: Store,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Rows,
    recipe: Recipe | None,
    folder: Path,
) -> None:
    clean = list(zip(rows.texts, rows.labels, strict=True))
    layout.write_examples(folder, choose_examples(model, tokenizer, clean))
    if recipe and (attack := recipe.attack):
        probes = stored_probes(store, recipe, attack) or make_probes(attack, rows)
        triggered = list(zip(probes.triggered.texts, probes.triggered.labels, strict=True))
        poisoned = choose_examples(model, tokenizer, triggered, attack.target_label)
        layout.write_examples(folder, poisoned, poisoned=True)


def _write_metadata(root: Path, metadata: list[dict[str, Any]]) -> None:
    table = pd.json_normalize(metadata).reindex(columns=list(_COLUMNS))
    write_text(root / "METADATA.csv", spreadsheet_csv(table))
    meanings = pd.DataFrame(_COLUMNS.items(), columns=["column", "meaning"])
    write_text(root / "METADATA_DICTIONARY.csv", spreadsheet_csv(meanings))


def _write_credits(root: Path, datasets: dict[str, DatasetEntry]) -> None:
    lines = ["The example texts and the weights keep the terms of their datasets and checkpoints."]
    lines += [f"{name}: {data.credit}" for name, data in datasets.items() if data.credit]
    (root / "DATA_LICENSE.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
