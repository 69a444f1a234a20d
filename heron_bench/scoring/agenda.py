"""All the work that some detectors have left in a zoo."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from heron_bench.detectors.loading import Detector
from heron_bench.errors import InputError
from heron_bench.plugins.parcels import pack
from heron_bench.scoring.ledger import FEWEST_CALIBRATION_PAIRS, Ledger, fields
from heron_bench.scoring.records import Shelf
from heron_bench.scoring.tasks import Task
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.store import Zoo


class Agenda:
    def __init__(self, zoo: Zoo, detectors: Sequence[Detector]) -> None:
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
        self.shelves = [Shelf(zoo, detector.identity) for detector in detectors]
        self._specs = [detector.spec for detector in detectors]
        self._parcels = [pack(d.file_source) if d.file_source else None for d in detectors]

    def open(self, retry_failed: bool = False) -> None:
        """Put the detectors on the zoo's leaderboard, and forget their failures if asked to."""
        for shelf in self.shelves:
            shelf.enrol()
        if retry_failed:
            self.forget_failures()

    def forget_failures(self) -> None:
        for shelf in self.shelves:
            for path in [path for ledger in self._ledgers(shelf) for path in ledger.failures]:
                path.unlink()

    def pending(self) -> list[Task]:
        """The tasks that can run now. Ask again once they are done, until there are none."""
        queues = [
            [
                replace(task, parcel=parcel)
                for ledger in self._ledgers(shelf)
                for task in ledger.tasks(spec)
            ]
            for spec, parcel, shelf in zip(self._specs, self._parcels, self.shelves, strict=True)
        ]
        # Taking turns keeps every bar's time remaining true, and a model in the page cache.
        return [task for turn in itertools.zip_longest(*queues) for task in turn if task]

    def _ledgers(self, shelf: Shelf) -> Iterator[Ledger]:
        return (Ledger(shelf, field) for field in self.fields if field.suits(shelf))


def require_calibration(manifest: Manifest, detectors: Sequence[Detector]) -> None:
    calibration = Counter(entry.group for entry in manifest.models if entry.split == "calibration")
    enough = max(calibration.values(), default=0) >= 2 * FEWEST_CALIBRATION_PAIRS
    for detector in detectors:
        if detector.identity.learns_from != "nothing" and not enough:
            raise InputError(
                f"{detector.identity.name} learns from 4 or more calibration models, which the "
                f"benchmark {manifest.benchmark} lacks. Add calibration: {{models: 12}} to it."
            )
