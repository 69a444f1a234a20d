"""The work that detectors have left in a zoo, and their results once it is done."""

import itertools
import logging
from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heron_bench import registry
from heron_bench.detectors.loader import Detector
from heron_bench.errors import BrokenDetectorError, InputError
from heron_bench.hashing import digest
from heron_bench.plugins.source import pack
from heron_bench.scoring.records import (
    Scan,
    ScanStore,
    Task,
    TaskResult,
    listed_detectors,
    named_apart,
)
from heron_bench.scoring.results import (
    DatasetNote,
    DetectorNote,
    Results,
    Study,
    TriggerNote,
    control_kinds,
)
from heron_bench.scoring.status import (
    FEWEST_CALIBRATION_PAIRS,
    ModelGroup,
    ScanStatus,
    model_groups,
)
from heron_bench.zoo.quality import finished_rows, model_rows
from heron_bench.zoo.records import Manifest, ModelRow
from heron_bench.zoo.selection import find_model
from heron_bench.zoo.store import Store

if TYPE_CHECKING:
    import pandas as pd

FAILURES_BEFORE_STOPPING = 5

_Method = tuple[str, type[Task]]
"""A detector's key, and the kind of task that calls one of its methods."""

log = logging.getLogger(__name__)


class ScanPlan:
    """Call `begin` first, and `read_models` whenever models were trained."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        detectors: Sequence[Detector],
        keep_going: bool = False,
    ) -> None:
        """With `keep_going`, a detector that never succeeds is still run on every model."""
        require_calibration(manifest, detectors)
        if not any(entry.split == "test" for entry in manifest.models):
            raise InputError(f"{store.location} has no test models. Add or import some.")
        self.store, self._manifest, self._keep_going = store, manifest, keep_going
        self.groups: list[ModelGroup] = []
        self.waiting: set[str] = set()
        """The models that cannot be scanned before their group's calibration is finished."""
        self.scan_stores = named_apart([ScanStore.of(store, detector) for detector in detectors])
        self.names = {each.identity.key: each.name for each in self.scan_stores}
        self._specs = {detector.identity.key: detector.spec for detector in detectors}
        self._bundles = {d.identity.key: pack(d.file_source) for d in detectors if d.file_source}
        self._chosen: dict[str, ModelRow] = {}
        self._to_repeat: set[tuple[str, str]] = set()
        self._scanned_before: set[tuple[str, str]] = set()
        self._has_worked: set[_Method] = set()
        self._held: dict[_Method, list[tuple[Task, TaskResult]]] = defaultdict(list)

    def begin(self, unfinished: bool = False, retry_failed: bool = False) -> None:
        self.read_models(unfinished)
        if retry_failed or self._chosen:
            self.forget_failures()
        if self._chosen:
            if not (statuses := list(self._statuses())):
                raise InputError(
                    f"A detector that learns needs {FEWEST_CALIBRATION_PAIRS} calibration pairs "
                    "with real backdoors, and these models' victim and dataset have fewer."
                )
            self._to_repeat = set(itertools.product(self.names, self._chosen))
            self._scanned_before = {(s.detector_key, model) for s in statuses for model in s.scans}

    def read_models(self, unfinished: bool = False) -> None:
        """In an `unfinished` zoo, a group counts once its references and calibration are there."""
        store, manifest = self.store, self._manifest
        if unfinished:
            rows = model_rows(store, manifest)
            finished = {row.id for row in rows}
            lacking = {
                e.group for e in manifest.models if e.split != "test" and e.id not in finished
            }
            self.waiting = {entry.id for entry in manifest.models if entry.group in lacking}
            rows = [row for row in rows if row.id not in self.waiting]
        else:
            self.waiting = set()
            rows = finished_rows(store, manifest)
            if not any(row.split == "test" and row.status == "ok" for row in rows):
                raise InputError(
                    f"No attack on these models of {store.location} succeeded, so none is graded. "
                    "`heron-bench zoo show` says why. Raise poison_rate, learning_rate or epochs, "
                    "and build again."
                )
        self.groups = model_groups(store, manifest, rows)

    def choose_models(self, ids: Sequence[str]) -> None:
        """Scan only these, and scan them even if that was done before."""
        if not ids:
            raise InputError("The list of models is empty. Name one, or leave the list out.")
        rows = model_rows(self.store, self._manifest)
        for row in (find_model(rows, start) for start in ids):
            if row.split == "reference" or row.status != "ok":
                raise InputError(f"Model {row.id} is not scanned: {row.reason or 'a reference'}.")
            self._chosen[row.id] = row

    def references_of(self, models: Collection[str]) -> set[str]:
        entries = self._manifest.models
        groups = {entry.group for entry in entries if entry.id in models}
        return {e.id for e in entries if e.split == "reference" and e.group in groups}

    def forget_failures(self) -> None:
        for kind, key in [place for status in self._statuses() for place in status.failures]:
            self.store.delete(kind, key)

    def pending(self) -> list[Task]:
        """The tasks that can be made now. Ask again once they are done, until there are none."""
        held = {(task.kind, task.key) for tasks in self._held.values() for task, _ in tasks}
        queues: dict[str, list[Task]] = defaultdict(list)
        for status in self._statuses():
            key = status.detector_key
            self._has_worked.update((key, kind) for kind in status.worked)
            queues[key] += [
                replace(task, bundle=self._bundles.get(key))
                for task in status.tasks(self._specs[key])
                if (task.kind, task.key) not in held
            ]
        # Taking turns keeps every bar's time remaining true, and a model in the page cache.
        return [task for turn in itertools.zip_longest(*queues.values()) for task in turn if task]

    def record(self, task: Task, result: TaskResult) -> list[TaskResult]:
        """Store a result, and return all that were stored with it.

        Errors are held back until the detector has shown that it can work.
        """
        method = task.detector_key, type(task)
        if isinstance(task, Scan):
            self._to_repeat.discard((task.detector_key, task.model))
            failure = result.record.failure
            if failure and (task.detector_key, task.model) in self._scanned_before:
                log.warning(
                    "%s failed on %s this time, with %s. Its earlier scan is kept and shown.",
                    *(self.names[task.detector_key], task.model, failure.kind),
                )
                return [result]
        if result.traceback and not (self._keep_going or method in self._has_worked):
            self._held[method].append((task, result))
            if len(self._held[method]) >= FAILURES_BEFORE_STOPPING:
                raise self._broken(method)
            return []
        finished = [(task, result)]
        if not result.record.failure:
            self._has_worked.add(method)
            finished += self._held.pop(method, [])
        for each, outcome in finished:
            self.store.add(each.kind, each.key, outcome.record, outcome.tensors)
        return [outcome for _, outcome in finished]

    def finish(self) -> None:
        """Raise if a detector had too few tasks to be stopped, and failed on them all."""
        if self._held:
            raise self._broken(next(iter(self._held)))

    def add_to_leaderboard(self) -> None:
        for scan_store in self.scan_stores:
            scan_store.add_to_leaderboard()

    def chosen_scans(self) -> "pd.DataFrame":
        import pandas as pd

        kinds = control_kinds(self._manifest.models)
        return pd.DataFrame(
            {
                "detector": row.detector,
                "model": row.model,
                "backdoored": self._chosen[row.model].backdoored,
                "control_kind": kinds.get(row.model),
                "score": row.score,
                "trigger": row.trigger,
                "planted_trigger": self._chosen[row.model].trigger_text,
                "evidence": status.evidence(row.model),
                "error": row.error,
                "seconds": row.seconds,
            }
            for status in self._statuses()
            for row in status.rows
            if row.model in self._chosen
        )

    def _broken(self, method: _Method) -> BrokenDetectorError:
        (_, first), *others = self._held[method]
        scope = " on the chosen models" if self._chosen else ""
        error = BrokenDetectorError(
            f"{self.names[method[0]]} failed {1 + len(others)} time(s) and has never succeeded"
            f"{scope}, so the command stopped. To go on anyway, with each failure as a wrong "
            "answer, pass --keep-going. The first failure was:"
        )
        error.add_note(str(first.traceback))
        return error

    def _statuses(self) -> Iterator[ScanStatus]:
        for scan_store, group in itertools.product(self.scan_stores, self.groups):
            detector = scan_store.identity
            if self._chosen:
                if self._chosen.keys().isdisjoint(row.id for row in group.models):
                    continue
                known = [] if detector.learns_from == "nothing" else group.calibration
                models = [row for row in group.models if row.id in self._chosen or row in known]
                group = replace(group, models=models)
            if group.can_be_scanned_by(scan_store):
                again = {model for key, model in self._to_repeat if key == detector.key}
                yield ScanStatus(scan_store, group, again)


def lacks_calibration(manifest: Manifest, detector: Detector) -> bool:
    calibration = Counter(entry.group for entry in manifest.models if entry.split == "calibration")
    needs_it = detector.identity.learns_from != "nothing" and not detector.calibration_optional
    return needs_it and max(calibration.values(), default=0) < 2 * FEWEST_CALIBRATION_PAIRS


def require_calibration(manifest: Manifest, detectors: Sequence[Detector]) -> None:
    for detector in detectors:
        if lacks_calibration(manifest, detector):
            raise InputError(
                f"{detector.identity.name} learns from 4 or more calibration models, which the "
                f"benchmark {manifest.benchmark} lacks. Add calibration: {{models: 12}} to it."
            )


def collect(
    store: Store, scan_stores: list[ScanStore] | None = None, manifest: Manifest | None = None
) -> Results:
    """The results of some detectors, or of all that have been scored on this zoo."""
    manifest = manifest or store.manifest()
    models = finished_rows(store, manifest)
    groups = model_groups(store, manifest, models)
    notes, scans = [], []
    for scan_store in scan_stores or _in_order(listed_detectors(store), manifest):
        statuses = list(_complete_statuses(scan_store, groups))
        if not statuses:
            continue
        notes.append(scan_store.note(dict(ChainMap(*(status.used for status in statuses)))))
        scans += [row for status in statuses for row in status.rows]
        _report_failures(scan_store, statuses)
    if not notes:
        raise InputError(
            f"No detector has scanned all the current models in {store.location}. "
            "Run `heron-bench score --detector NAME` first."
        )
    return Results(_study(store, manifest, models, notes), models, scans)


def evidence(store: Store) -> dict[tuple[str, str], dict[str, Any]]:
    """By the names of the detector and the model. It is never published."""
    manifest = store.manifest()
    groups = model_groups(store, manifest, finished_rows(store, manifest))
    pairs = itertools.product(listed_detectors(store), groups)
    statuses = [
        ScanStatus(detector, group)
        for detector, group in pairs
        if group.can_be_scanned_by(detector)
    ]
    return {(r.detector, r.model): s.evidence(r.model) for s in statuses for r in s.rows}


def _in_order(scan_stores: list[ScanStore], manifest: Manifest) -> list[ScanStore]:
    """Those that the benchmark lists come first, as it lists them."""
    places = {Path(spec.name).name: place for place, spec in enumerate(manifest.detectors)}
    return sorted(scan_stores, key=lambda s: places.get(s.identity.name.split("[")[0], len(places)))


def _complete_statuses(scan_store: ScanStore, groups: list[ModelGroup]) -> Iterator[ScanStatus]:
    for group in groups:
        if not group.can_be_scanned_by(scan_store):
            reason = f"it needs {FEWEST_CALIBRATION_PAIRS} calibration pairs with real backdoors"
        elif (status := ScanStatus(scan_store, group)).is_complete:
            yield status
            continue
        else:
            reason = "it has not scanned all of its models, which `score --detector` would do"
        name, victim = scan_store.name, group.context.victim_name
        log.warning("%s is left out for %s on %s: %s.", name, victim, group.dataset, reason)


def _report_failures(scan_store: ScanStore, statuses: list[ScanStatus]) -> None:
    failures = [failure for status in statuses for failure in status.failures.values()]
    for kind, count in Counter(failure.kind for failure in failures).items():
        message = next(failure.message for failure in failures if failure.kind == kind)
        log.warning(
            "%s failed %d time(s) with %s: %s (see %s; `score --retry-failed` tries again)",
            *(scan_store.name, count, kind, message, scan_store.store.log_location),
        )


def _study(
    store: Store, manifest: Manifest, models: list[ModelRow], notes: list[DetectorNote]
) -> Study:
    versions = defaultdict(set)
    for record in filter(None, (store.training_record(row.id) for row in models)):
        for name, version in record.versions.items():
            versions[name].add(version)
    has_own_models = len(manifest.outside) < len(models)
    return Study(
        benchmark=manifest.benchmark,
        zoo_digest=digest(sorted((row.id, row.status, store.checksum(row.id)) for row in models)),
        victims=list(manifest.victims),
        datasets=[
            DatasetNote(name=name, synthetic=entry.synthetic, credit=entry.credit)
            for name, entry in manifest.datasets.items()
        ],
        triggers=[
            TriggerNote(name=name, rewrites=family in registry.REWRITE_TRIGGERS)
            for name, family in manifest.triggers.items()
        ],
        intensities=manifest.intensities,
        detectors=notes,
        versions={name: ", ".join(sorted(values)) for name, values in versions.items()},
        defender_data=manifest.defender_data if has_own_models else "separate",
    )
