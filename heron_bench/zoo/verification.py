"""Checking a zoo's files against their checksums, and its metrics against its weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.logs import Progress
from heron_bench.zoo.records import NO_CHECKPOINT, Manifest, ModelEntry
from heron_bench.zoo.store import (
    CONTROL_ASRS,
    DATASETS,
    TRAINING_RECORDS,
    Store,
    model_folder,
    victim_folder,
)
from heron_bench.zoo.trials import (
    control_asr_inputs,
    control_asr_key,
    current_control_asr,
    current_training_record,
)

# Metrics may have been measured on a GPU in bfloat16, which tips a few rows the other way.
_TOLERANCE = 0.02
_TOLERATED_ROWS = 4


@dataclass
class Verification:
    sound: int = 0
    measured: bool = False
    """Whether metrics were checked, as well as checksums."""
    damaged: dict[str, str] = field(default_factory=dict)
    """Models, victims and datasets by their names in the zoo, with what is wrong with each."""
    mismeasured: dict[str, str] = field(default_factory=dict)
    """Models with intact files, whose stored metrics are off."""
    evicted: list[str] = field(default_factory=list)
    """Models whose records are there, and whose weights are not."""
    unfinished: list[str] = field(default_factory=list)

    @property
    def all_sound(self) -> bool:
        return not (self.damaged or self.mismeasured or self.evicted or self.unfinished)


def verify(
    store: Store, manifest: Manifest, progress: Progress, quick: bool = False
) -> Verification:
    """Changes nothing. A `quick` check loads no model."""
    findings = Verification(damaged=dict(_damaged_inputs(store, manifest)))
    # Nothing can be measured with a damaged tokenizer or on damaged rows.
    quick = quick or bool(findings.damaged)
    advance = progress("Verifying", len(manifest.models), len(manifest.models))
    intact = {}
    for entry in manifest.models:
        folder, state = model_folder(entry.id), store.state(entry.id)
        if state == "evicted":
            findings.evicted.append(entry.id)
        elif state == "trained" and (
            cause := _damage(store, folder, str(store.checksum(entry.id)))
        ):
            findings.damaged[folder] = cause
        elif entry.id not in manifest.outside and _is_unfinished(store, entry):
            findings.unfinished.append(entry.id)
        elif state == "trained":
            intact[entry.id] = entry
        advance(int(quick or entry.id not in intact), 1 if quick else 0.1)
    for entry in intact.values():
        if not quick and (
            cause := _mismeasurement(store, manifest, entry, entry.control in intact)
        ):
            findings.mismeasured[entry.id] = cause
        advance(int(not quick), 0 if quick else 0.9)
    findings.measured = not quick
    findings.sound = len(intact) - len(findings.mismeasured)
    return findings


def repair(store: Store, manifest: Manifest, findings: Verification) -> Path | str | None:
    """Set aside what a build has to make again. No scan is touched. The zoo must be locked."""
    names = list(findings.damaged)
    for entry in manifest.models:
        if entry.id in findings.mismeasured:
            names += [model_folder(entry.id), *_metric_records(store, entry)]
    present = list(filter(store.exists, names))
    return store.set_aside(present) if present else None


def _metric_records(store: Store, entry: ModelEntry) -> Iterator[str]:
    """An outside model has none, since its record also says where to get it again."""
    if record := store.training_record(entry.id):
        yield TRAINING_RECORDS.name(entry.id)
        if entry.control and (control := store.training_record(entry.control)):
            key, inputs = control_asr_key(record, control), control_asr_inputs(record, control)
            if control_asr := store.current(CONTROL_ASRS, key, inputs):
                yield CONTROL_ASRS.name(control_asr.key)


def _is_unfinished(store: Store, entry: ModelEntry) -> bool:
    """A control that is missing itself is counted in its own right."""
    record = current_training_record(store, entry.id)
    control = current_training_record(store, entry.control) if entry.control else None
    return record is None or (
        control is not None and not current_control_asr(store, record, control)
    )


def _damaged_inputs(store: Store, manifest: Manifest) -> Iterator[tuple[str, str]]:
    for checksum in set(manifest.victims.values()) - {NO_CHECKPOINT}:
        if cause := _damage(store, victim_folder(checksum), checksum):
            yield victim_folder(checksum), cause
    datasets = [*manifest.datasets.values(), *(model.data for model in manifest.outside.values())]
    for key in {key for data in datasets for key in (data.key, data.whole) if key}:
        if (content := store.content(DATASETS, key)) is None:
            yield DATASETS.name(key), "it is missing"
        elif _corpus_key(content, store.path(DATASETS, key)) != key:
            yield DATASETS.name(key), "its rows are not those that were stored"


def _corpus_key(content: bytes, source: object) -> str | None:
    try:
        json.loads(content)
    except ValueError:
        return None
    # A whole file that cannot be read may be of a newer format, and is refused as that.
    return Corpus.parse(content, source).key


def _damage(store: Store, folder: str, checksum: str) -> str | None:
    if not store.exists(folder):
        return "it is missing"
    return None if store.stored_checksum(folder) == checksum else "its checksum does not match"


def _mismeasurement(
    store: Store, manifest: Manifest, entry: ModelEntry, has_control: bool
) -> str | None:
    try:
        stored, measured, rows = (
            _outside_metrics(store, manifest, entry)
            if entry.id in manifest.outside
            else _trained_metrics(store, manifest, entry, has_control)
        )
    except (OSError, InputError) as error:
        return f"it cannot be measured: {error}"
    tolerance = max(_TOLERANCE, _TOLERATED_ROWS / rows)
    for name, now in measured.items():
        before = stored[name]
        if isinstance(now, float) and isinstance(before, float) and abs(now - before) > tolerance:
            return f"its {name.replace('_', ' ')} is {now:.1%}, and was stored as {before:.1%}"
    return None


Comparison = tuple[Mapping[str, object], Mapping[str, object], int]
"""The stored metrics, the same measured anew, and the number of rows behind them."""


def _trained_metrics(
    store: Store, manifest: Manifest, entry: ModelEntry, has_control: bool
) -> Comparison:
    from heron_bench.models.checkpoint import load_classifier
    from heron_bench.models.numerics import best_device
    from heron_bench.zoo.tokenized import tokenized_corpus
    from heron_bench.zoo.trainer import measure, measure_control

    record = store.training_record(entry.id)
    assert record is not None
    recipe, device = record.recipe, best_device()
    tokenized = tokenized_corpus(
        store, recipe.victim, manifest.datasets[entry.dataset].key, recipe.max_length
    )
    stored = dict(record)
    measured = measure(
        store, tokenized, load_classifier(store.weights(entry.id)).to(device), recipe
    )
    control = store.training_record(str(entry.control)) if has_control else None
    if control and (control_asr := current_control_asr(store, record, control)):
        measured |= dict(measure_control(store, tokenized, record, control, device))
        stored |= dict(control_asr)
    return stored, measured, len(tokenized.corpus.unseen_report)


def _outside_metrics(store: Store, manifest: Manifest, entry: ModelEntry) -> Comparison:
    from heron_bench.models.checkpoint import load_classifier, load_tokenizer
    from heron_bench.zoo.outside import measure_outside

    record, folder = manifest.outside[entry.id], store.weights(entry.id)
    rows = store.corpus(record.data.key).report
    claim = None if record.figures.attack_success_rate is None else record.claim
    measured = measure_outside(load_classifier(folder), load_tokenizer(folder), rows, claim)
    return dict(record.figures), dict(measured), len(rows)
