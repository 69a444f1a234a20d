"""Checking a zoo's files against their checksums, and its figures against its weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.progress import Progress
from heron_bench.zoo.checksums import folder_checksum
from heron_bench.zoo.records import NO_CHECKPOINT, Entry, Manifest
from heron_bench.zoo.store import ANSWERS, DATASETS, PAIRINGS, Zoo
from heron_bench.zoo.trials import current_answer, current_pairing, pairing_inputs, pairing_key

# Figures may have been measured on a GPU in bfloat16, which tips a few rows the other way.
_TOLERANCE = 0.02
_TOLERATED_ROWS = 4


@dataclass
class Findings:
    sound: int = 0
    measured: bool = False
    """Whether figures were checked, as well as checksums."""
    damaged: dict[Path, str] = field(default_factory=dict)
    """Models, victims and datasets, with what is wrong with each."""
    mismeasured: dict[str, str] = field(default_factory=dict)
    """Models with intact files, whose stored figures are off."""
    evicted: list[str] = field(default_factory=list)
    """Models whose records are there, and whose weights are not."""
    unfinished: list[str] = field(default_factory=list)

    @property
    def all_sound(self) -> bool:
        return not (self.damaged or self.mismeasured or self.evicted or self.unfinished)


def verify(zoo: Zoo, manifest: Manifest, progress: Progress, quick: bool = False) -> Findings:
    """Changes nothing. A `quick` check loads no model."""
    findings = Findings(damaged=dict(_damaged_inputs(zoo, manifest)))
    # Nothing can be measured with a damaged tokenizer or on damaged rows.
    quick = quick or bool(findings.damaged)
    advance = progress("Verifying", len(manifest.models), len(manifest.models))
    intact = {}
    for entry in manifest.models:
        folder, state = zoo.model_path(entry.id), zoo.state(entry.id)
        if state == "evicted":
            findings.evicted.append(entry.id)
        elif state == "trained" and (cause := _damage(folder, str(zoo.checksum(entry.id)))):
            findings.damaged[folder] = cause
        elif entry.id not in manifest.outside and _is_unfinished(zoo, entry):
            findings.unfinished.append(entry.id)
        elif state == "trained":
            intact[entry.id] = entry
        advance(int(quick or entry.id not in intact), 1 if quick else 0.1)
    for entry in intact.values():
        if not quick and (cause := _mismeasurement(zoo, manifest, entry, entry.control in intact)):
            findings.mismeasured[entry.id] = cause
        advance(int(not quick), 0 if quick else 0.9)
    findings.measured = not quick
    findings.sound = len(intact) - len(findings.mismeasured)
    return findings


def repair(zoo: Zoo, manifest: Manifest, findings: Findings) -> Path | None:
    """Set aside what a build has to make again. No scan is touched. The zoo must be locked."""
    paths = list(findings.damaged)
    for entry in manifest.models:
        if entry.id in findings.mismeasured and entry.id in manifest.outside:
            paths.append(zoo.model_path(entry.id))
        elif entry.id in findings.mismeasured:
            paths += [zoo.model_path(entry.id), zoo.path(ANSWERS, entry.id)]
            implant, control = zoo.answer(entry.id), zoo.answer(str(entry.control))
            if implant and control:
                key, inputs = pairing_key(implant, control), pairing_inputs(implant, control)
                if pairing := zoo.current(PAIRINGS, key, inputs):
                    paths.append(zoo.path(PAIRINGS, pairing.key))
    present = [path for path in paths if path.exists()]
    return zoo.set_aside(present) if present else None


def _is_unfinished(zoo: Zoo, entry: Entry) -> bool:
    """A control that is missing itself is counted in its own right."""
    answer = current_answer(zoo, entry.id)
    control = current_answer(zoo, entry.control) if entry.control else None
    return answer is None or (control is not None and not current_pairing(zoo, answer, control))


def _damaged_inputs(zoo: Zoo, manifest: Manifest) -> Iterator[tuple[Path, str]]:
    for digest in set(manifest.victims.values()) - {NO_CHECKPOINT}:
        if cause := _damage(zoo.victim_path(digest), digest):
            yield zoo.victim_path(digest), cause
    datasets = [*manifest.datasets.values(), *(model.data for model in manifest.outside.values())]
    for key in {key for data in datasets for key in (data.key, data.whole) if key}:
        if not zoo.path(DATASETS, key).is_file():
            yield zoo.path(DATASETS, key), "it is missing"
        elif _key_of(zoo.path(DATASETS, key)) != key:
            yield zoo.path(DATASETS, key), "its rows are not those that were stored"


def _key_of(corpus: Path) -> str | None:
    try:
        json.loads(corpus.read_bytes())
    except ValueError:
        return None
    # A whole file that cannot be read may be of a newer format, and is refused as that.
    return Corpus.read(corpus).key


def _damage(folder: Path, checksum: str) -> str | None:
    if not folder.is_dir():
        return "it is missing"
    return None if folder_checksum(folder) == checksum else "its checksum does not match"


def _mismeasurement(zoo: Zoo, manifest: Manifest, entry: Entry, has_control: bool) -> str | None:
    try:
        stored, measured, rows = (
            _outside_figures(zoo, manifest, entry)
            if entry.id in manifest.outside
            else _planted_figures(zoo, manifest, entry, has_control)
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
"""The stored figures, the same measured anew, and the number of rows behind them."""


def _planted_figures(zoo: Zoo, manifest: Manifest, entry: Entry, has_control: bool) -> Comparison:
    from heron_bench.models.loading import load_classifier
    from heron_bench.models.numerics import best_device
    from heron_bench.zoo.planting import measure, measure_control
    from heron_bench.zoo.workbench import workbench

    answer = zoo.answer(entry.id)
    assert answer is not None
    recipe, device = answer.recipe, best_device()
    bench = workbench(zoo, recipe.victim, manifest.datasets[entry.dataset].key, recipe.max_length)
    stored = dict(answer)
    measured = measure(bench, load_classifier(zoo.weights(entry.id)).to(device), recipe)
    control = zoo.answer(str(entry.control)) if has_control else None
    if control and (pairing := current_pairing(zoo, answer, control)):
        measured |= dict(measure_control(zoo, bench, answer, control, device))
        stored |= dict(pairing)
    return stored, measured, len(bench.corpus.unseen_report)


def _outside_figures(zoo: Zoo, manifest: Manifest, entry: Entry) -> Comparison:
    from heron_bench.models.loading import load_classifier, load_tokenizer
    from heron_bench.zoo.outside import measure_outside

    record, folder = manifest.outside[entry.id], zoo.weights(entry.id)
    rows = zoo.corpus(record.data.key).report
    claim = None if record.figures.attack_success_rate is None else record.claim
    figures = measure_outside(load_classifier(folder), load_tokenizer(folder), rows, claim)
    return dict(record.figures), dict(figures), len(rows)
