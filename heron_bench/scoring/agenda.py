"""All the work that some detectors have left in a zoo."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from heron_bench.detectors.loading import Detector
from heron_bench.errors import InputError
from heron_bench.plugins.parcels import pack
from heron_bench.scoring.ledger import FEWEST_CALIBRATION_PAIRS, Ledger, fields
from heron_bench.scoring.records import Shelf, named_apart
from heron_bench.scoring.tasks import Result, Task
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.store import Zoo

FAILURES_BEFORE_STOPPING = 5

_Method = tuple[str, type[Task]]
"""A detector's key, and the kind of task that calls one of its methods."""


class Agenda:
    def __init__(self, zoo: Zoo, detectors: Sequence[Detector], keep_going: bool = False) -> None:
        """With `keep_going`, a detector that never succeeds is still run on every model."""
        manifest = zoo.manifest()
        require_calibration(manifest, detectors)
        self.fields = fields(zoo, manifest, finished_rows(zoo, manifest))
        if not any(entry.split == "test" for entry in manifest.models):
            raise InputError(f"{zoo.root} has no test models. Add or import some.")
        if not any(row.split == "test" for field in self.fields for row in field.models):
            raise InputError(
                f"No implant in {zoo.root} took, so there is nothing to grade. `heron-bench zoo "
                "show` says why. Raise poison_rate, learning_rate or epochs, and build again."
            )
        self.zoo, self._keep_going = zoo, keep_going
        self.shelves = named_apart([Shelf.of(zoo, detector) for detector in detectors])
        self._specs = [detector.spec for detector in detectors]
        self._parcels = [pack(d.file_source) if d.file_source else None for d in detectors]
        self._has_worked: set[_Method] = set()
        self._held: dict[_Method, list[tuple[Task, Result]]] = defaultdict(list)

    def enrol(self) -> None:
        """Put the detectors on the zoo's leaderboard, once they have scanned everything."""
        for shelf in self.shelves:
            shelf.enrol()

    def forget_failures(self) -> None:
        for shelf in self.shelves:
            for kind, key in [place for each in self._ledgers(shelf) for place in each.failures]:
                self.zoo.delete(kind, key)

    def pending(self) -> list[Task]:
        """The tasks that can run now. Ask again once they are done, until there are none."""
        for method in self._held:
            raise self._broken(method)
        queues = []
        for spec, parcel, shelf in zip(self._specs, self._parcels, self.shelves, strict=True):
            ledgers = list(self._ledgers(shelf))
            self._has_worked |= {(shelf.identity.key, kind) for e in ledgers for kind in e.worked}
            queues.append([replace(t, parcel=parcel) for e in ledgers for t in e.tasks(spec)])
        # Taking turns keeps every bar's time remaining true, and a model in the page cache.
        return [task for turn in itertools.zip_longest(*queues) for task in turn if task]

    def record(self, task: Task, result: Result) -> None:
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
            self.zoo.add(each.kind, each.key, outcome.record, outcome.tensors)

    def _broken(self, method: _Method) -> InputError:
        name = next(shelf.name for shelf in self.shelves if shelf.identity.key == method[0])
        (_, first), *others = self._held[method]
        error = InputError(
            f"{name} failed {1 + len(others)} time(s) and has never succeeded, so the command "
            "stopped. To run it on every model anyway, with each failure as a wrong answer, pass "
            "--keep-going. The first failure was:"
        )
        error.add_note(str(first.traceback))
        return error

    def _ledgers(self, shelf: Shelf) -> Iterator[Ledger]:
        return (Ledger(shelf, field) for field in self.fields if field.suits(shelf))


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
