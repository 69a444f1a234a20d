"""What a zoo stores about detectors, and the tasks that make those records."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import FiniteFloat, JsonValue

from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors.loader import Detector, Identity
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import digest
from heron_bench.plugins.source import PluginBundle
from heron_bench.scoring.results import DetectorNote
from heron_bench.storage import Value
from heron_bench.zoo.records import Derived, Inputs, Manifest
from heron_bench.zoo.store import DATASETS, OUTSIDE, Kind, Store


class Failure(Value, frozen=True):
    kind: str
    """An exception's name, `Timeout` or `WorkerDied`."""
    message: str


class TaskRecord(Derived, frozen=True):
    """What every finished task leaves behind."""

    seconds: float
    failure: Failure | None = None
    references: list[str] | None = None
    """The reference models on offer, if the detector looked at them."""

    def agrees_with(self, inputs: Inputs) -> bool:
        return self.references == (None if inputs.references is None else list(inputs.references))


class ScanRecord(TaskRecord, frozen=True):
    """One detector on one model."""

    score: FiniteFloat | None = None
    features: list[FiniteFloat] | None = None
    trigger: str | None = None
    target_label: int | None = None
    evidence: dict[str, JsonValue] = {}


class FitRecord(TaskRecord, frozen=True):
    """The scores that one fit gave to the models that it had not seen."""

    scores: dict[str, FiniteFloat] = {}


class DetectorEntry(Identity, frozen=True):
    """A detector that is on the zoo's leaderboard."""

    format_version: int = 2
    calibration_optional: bool = False
    file: str | None = None
    """A user's file, from the zoo's folder. It tells an edit from another file of that name."""


DETECTOR_ENTRIES = Kind("detectors/", DetectorEntry)


def scans_of(detector_key: str) -> Kind[ScanRecord]:
    return Kind(f"scans/{detector_key}/", ScanRecord)


def fits_of(detector_key: str) -> Kind[FitRecord]:
    return Kind(f"scans/{detector_key}/fit-", FitRecord)


def fitted_states_of(detector_key: str) -> Kind[TaskRecord]:
    """Each is one call of `learn`, and comes with the tensors that it returned."""
    return Kind(f"scans/{detector_key}/lesson-", TaskRecord)


@dataclass(frozen=True)
class ScanStore:
    """One detector in a zoo."""

    store: Store
    identity: DetectorEntry
    name: str
    """As shown in tables."""

    @classmethod
    def of(cls, store: Store, detector: Detector) -> "ScanStore":
        source = detector.file_source
        file = store.relative_path(source.main) if source else None
        described = detector.identity.model_dump(exclude={"format_version"})
        entry = DetectorEntry(
            file=file, calibration_optional=detector.calibration_optional, **described
        )
        return cls(store, entry, entry.name)

    @property
    def file(self) -> Path | None:
        return self.store.absolute_path(file) if (file := self.identity.file) else None

    def note(self, used: Mapping[str, str] | None = None) -> DetectorNote:
        """How results name it, given the checksums of the references and calibration it used."""
        described = self.identity.model_dump(include=set(DetectorNote.model_fields))
        identity = digest(self.identity.key, used or {})
        return DetectorNote(identity=identity, **described | {"name": self.name})

    def add_to_leaderboard(self) -> None:
        """Put the detector on the leaderboard, in place of an earlier version of it."""
        key = digest(self.identity.name, self.identity.file)
        self.store.put(DETECTOR_ENTRIES, key, self.identity)
        for other_key, other in _entries(self.store).items():
            if other_key != key and other.identity.name == self.identity.name:
                is_another = other.file and self.file and other.file.is_file()
                if not is_another or other.identity.key == self.identity.key:
                    self.store.delete(DETECTOR_ENTRIES, other_key)


def listed_detectors(store: Store) -> list[ScanStore]:
    return sorted(
        named_apart(list(_entries(store).values())), key=lambda scan_store: scan_store.name
    )


def remove_detectors(store: Store, names: Sequence[str]) -> None:
    """Take detectors off the leaderboard. Their scans stay, so scoring again costs nothing."""
    entries = _entries(store)
    shown = [scan_store.name for scan_store in named_apart(list(entries.values()))]
    keys = dict(zip(shown, entries, strict=True))
    for name in names:
        if name not in keys:
            raise InputError(f'No detector "{name}" is on the leaderboard. {suggest(name, keys)}')
    for name in names:
        store.delete(DETECTOR_ENTRIES, keys[name])


def named_apart(scan_stores: Sequence[ScanStore]) -> list[ScanStore]:
    """Files of one name get as many of their folders as it takes to tell them apart."""
    folders = defaultdict(set)
    for scan_store in scan_stores:
        folders[scan_store.identity.name].add(scan_store.file.parent if scan_store.file else Path())
    named = []
    for scan_store in scan_stores:
        rivals = folders[scan_store.identity.name]
        if scan_store.file and len(rivals) > 1:
            shared = min(
                depth
                for depth in range(1, max(len(folder.parts) for folder in rivals) + 1)
                if len({folder.parts[-depth:] for folder in rivals}) == len(rivals)
            )
            name = "/".join([*scan_store.file.parent.parts[-shared:], scan_store.identity.name])
            scan_store = replace(scan_store, name=name)
        named.append(scan_store)
    return named


def _entries(store: Store) -> dict[str, ScanStore]:
    found = {key: store.get(DETECTOR_ENTRIES, key) for key in store.keys(DETECTOR_ENTRIES)}
    return {key: ScanStore(store, each, each.name) for key, each in found.items() if each}


@dataclass(frozen=True)
class SuspectContext:
    """What every suspect of one victim and dataset comes with."""

    victim_name: str
    victim: str
    """Its digest."""
    corpus: str
    """The key of the stored corpus."""
    examples: str
    """The digest of the examples in it."""
    references: dict[str, str]
    """The checksum of each, by its id."""


@dataclass(frozen=True)
class TaskResult:
    """The command stores it, so a worker that outlives the command leaves nothing behind."""

    record: TaskRecord
    tensors: bytes | None = None
    """What `learn` returned, as safetensors."""
    traceback: str | None = None
    out_of_memory: bool = False


@dataclass(frozen=True)
class Task:
    verb: ClassVar[str] = "Fitting"

    detector: DetectorSpec
    detector_key: str
    kind: Kind[Any]
    key: str
    """Where its record goes."""
    inputs: Inputs
    """Without the references, which count only if the detector looks at them."""
    bundle: PluginBundle | None = field(default=None, kw_only=True)
    """The files of a detector that is a user's file."""

    @property
    def scans(self) -> int:
        """How many scans' worth of time it may take."""
        return 1

    @property
    def weights(self) -> list[str]:
        """The ids of the models that it may load."""
        return []

    def failed(self, kind: str, message: str, seconds: float) -> TaskResult:
        failure = Failure(kind=kind, message=message)
        return TaskResult(TaskRecord(seconds=seconds, failure=failure, inputs=self.inputs))


@dataclass(frozen=True)
class Scan(Task):
    verb: ClassVar[str] = "Scanning with"

    context: SuspectContext
    model: str
    fitted_state: str | None = None
    """The key of what the detector learnt."""

    @property
    def weights(self) -> list[str]:
        return [self.model, *self.context.references]


@dataclass(frozen=True)
class Fit(Task):
    """Fit on the features of some models, and score those of others."""

    known: list[list[float]]
    labels: list[int]
    unknown: dict[str, list[float]]

    @property
    def scans(self) -> int:
        return max(len(self.known), 1)  # Every calibration scan may have failed.


@dataclass(frozen=True)
class Learn(Task):
    context: SuspectContext
    models: list[str]
    labels: list[int]

    @property
    def scans(self) -> int:
        return len(self.models)

    @property
    def weights(self) -> list[str]:
        return [*self.models, *self.context.references]


def remove_outside(store: Store, models: Collection[str]) -> None:
    """Delete them with their own scans. Whatever else rested on them is only stale."""
    manifest = store.manifest()
    if unknown := set(models) - manifest.outside.keys():
        raise InputError(
            f'No added or imported model has the id "{min(unknown)}". `heron-bench zoo show '
            "--json` lists the ids. A benchmark's own models go by editing the benchmark."
        )
    with store.locked():
        _delete_outside(store, manifest, models)


def _delete_outside(store: Store, manifest: Manifest, models: Collection[str]) -> None:
    store.disown_version_1(models)
    for model in models:
        for detector in store.scanned_by():
            for key in store.keys(scans_of(detector)):
                if key.startswith(model):
                    store.delete(scans_of(detector), key)
        store.delete(OUTSIDE, model)
        store.evict(model)
    left = store.manifest()
    in_use = [*left.datasets.values(), *(model.data for model in left.outside.values())]
    for key in {manifest.outside[model].data.key for model in models} - {d.key for d in in_use}:
        corpus = store.get(DATASETS, key)
        # One with training rows belongs to an earlier benchmark, whose models are kept.
        if corpus and not corpus.train.texts:
            store.delete(DATASETS, key)
