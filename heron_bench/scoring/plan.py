"""The work that detectors have left in a zoo, and their results once it is done."""

import itertools
import logging
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from heron_bench import registry
from heron_bench.detectors.loader import Detector
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.plugins.source import pack
from heron_bench.scoring.records import ScanStore, Task, TaskResult, listed_detectors, named_apart
from heron_bench.scoring.results import DatasetNote, DetectorNote, Results, Study, TriggerNote
from heron_bench.scoring.status import (
    FEWEST_CALIBRATION_PAIRS,
    ModelGroup,
    ScanStatus,
    model_groups,
)
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.records import Manifest, ModelRow
from heron_bench.zoo.store import Store

FAILURES_BEFORE_STOPPING = 5

_Method = tuple[str, type[Task]]
"""A detector's key, and the kind of task that calls one of its methods."""


class ScanPlan:
    def __init__(
        self, store: Store, detectors: Sequence[Detector], keep_going: bool = False
    ) -> None:
        """With `keep_going`, a detector that never succeeds is still run on every model."""
        manifest = store.manifest()
        require_calibration(manifest, detectors)
        self.groups = model_groups(store, manifest, finished_rows(store, manifest))
        if not any(entry.split == "test" for entry in manifest.models):
            raise InputError(f"{store.root} has no test models. Add or import some.")
        if not any(row.split == "test" for group in self.groups for row in group.models):
            raise InputError(
                f"No backdoored model in {store.root} took, so there is nothing to grade. `heron-bench zoo "
                "show` says why. Raise poison_rate, learning_rate or epochs, and build again."
            )
        self.store, self._keep_going = store, keep_going
        self.scan_stores = named_apart([ScanStore.of(store, detector) for detector in detectors])
        self._specs = [detector.spec for detector in detectors]
        self._bundles = [pack(d.file_source) if d.file_source else None for d in detectors]
        self._has_worked: set[_Method] = set()
        self._held: dict[_Method, list[tuple[Task, TaskResult]]] = defaultdict(list)

    def add_to_leaderboard(self) -> None:
        """Put the detectors on the zoo's leaderboard, once they have scanned everything."""
        for scan_store in self.scan_stores:
            scan_store.add_to_leaderboard()

    def forget_failures(self) -> None:
        for scan_store in self.scan_stores:
            for kind, key in [
                place for each in self._statuses(scan_store) for place in each.failures
            ]:
                self.store.delete(kind, key)

    def pending(self) -> list[Task]:
        """The tasks that can run now. Ask again once they are done, until there are none."""
        for method in self._held:
            raise self._broken(method)
        queues = []
        for spec, bundle, scan_store in zip(
            self._specs, self._bundles, self.scan_stores, strict=True
        ):
            statuses = list(self._statuses(scan_store))
            self._has_worked |= {
                (scan_store.identity.key, kind) for e in statuses for kind in e.worked
            }
            queues.append([replace(t, bundle=bundle) for e in statuses for t in e.tasks(spec)])
        # Taking turns keeps every bar's time remaining true, and a model in the page cache.
        return [task for turn in itertools.zip_longest(*queues) for task in turn if task]

    def record(self, task: Task, result: TaskResult) -> None:
        """Store a result. Errors are held back until the detector has shown that it can work."""
        method = task.detector_key, type(task)
        if result.traceback and not (self._keep_going or method in self._has_worked):
            self._held[method].append((task, result))
            if len(self._held[method]) >= FAILURES_BEFORE_STOPPING:
                raise self._broken(method)
            return
        finished = [(task, result)]
        if not result.record.failure:
            self._has_worked.add(method)
            finished += self._held.pop(method, [])
        for each, outcome in finished:
            self.store.add(each.kind, each.key, outcome.record, outcome.tensors)

    def _broken(self, method: _Method) -> InputError:
        name = next(
            scan_store.name
            for scan_store in self.scan_stores
            if scan_store.identity.key == method[0]
        )
        (_, first), *others = self._held[method]
        error = InputError(
            f"{name} failed {1 + len(others)} time(s) and has never succeeded, so the command "
            "stopped. To run it on every model anyway, with each failure as a wrong answer, pass "
            "--keep-going. The first failure was:"
        )
        error.add_note(str(first.traceback))
        return error

    def _statuses(self, scan_store: ScanStore) -> Iterator[ScanStatus]:
        return (ScanStatus(scan_store, group) for group in self.groups if group.suits(scan_store))


def require_calibration(manifest: Manifest, detectors: Sequence[Detector]) -> None:
    calibration = Counter(entry.group for entry in manifest.models if entry.split == "calibration")
    enough = max(calibration.values(), default=0) >= 2 * FEWEST_CALIBRATION_PAIRS
    for detector in detectors:
        if detector.identity.learns_from != "nothing" and not (
            enough or detector.calibration_optional
        ):
            raise InputError(
                f"{detector.identity.name} learns from 4 or more calibration models, which the "
                f"benchmark {manifest.benchmark} lacks. Add calibration: {{models: 12}} to it."
            )


log = logging.getLogger(__name__)


def collect(store: Store, scan_stores: list[ScanStore] | None = None) -> Results:
    """The results of some detectors, or of all that have been scored on this zoo."""
    manifest = store.manifest()
    models = finished_rows(store, manifest)
    groups = model_groups(store, manifest, models)
    notes, scans = [], []
    for scan_store in (
        _in_order(listed_detectors(store), manifest) if scan_stores is None else scan_stores
    ):
        statuses = list(_complete_statuses(scan_store, groups))
        if not statuses:
            continue
        notes.append(scan_store.note(dict(ChainMap(*(status.used for status in statuses)))))
        scans += [row for status in statuses for row in status.rows]
        _report_failures(scan_store, statuses)
    if not notes:
        raise InputError(
            f"No detector has scanned all the current models in {store.root}. "
            "Run `heron-bench score --detector NAME` first."
        )
    return Results(_study(store, manifest, models, notes), models, scans)


def _in_order(scan_stores: list[ScanStore], manifest: Manifest) -> list[ScanStore]:
    """Those that the benchmark lists come first, as it lists them."""
    places = {Path(spec.name).name: place for place, spec in enumerate(manifest.detectors)}
    return sorted(scan_stores, key=lambda s: places.get(s.identity.name.split("[")[0], len(places)))


def _complete_statuses(scan_store: ScanStore, groups: list[ModelGroup]) -> Iterator[ScanStatus]:
    for group in groups:
        if not group.suits(scan_store):
            reason = f"it needs {FEWEST_CALIBRATION_PAIRS} calibration pairs whose backdoored models took"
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
            *(scan_store.name, count, kind, message, scan_store.store.log_path),
        )


def _study(
    store: Store, manifest: Manifest, models: list[ModelRow], notes: list[DetectorNote]
) -> Study:
    versions = defaultdict(set)
    for answer in filter(None, (store.training_record(row.id) for row in models)):
        for name, version in answer.versions.items():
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
