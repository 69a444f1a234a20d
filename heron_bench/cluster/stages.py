"""The two stages that run on Ray. Neither starts it when there is nothing left to do."""

import shutil
from collections.abc import Callable, Sequence
from typing import Protocol

from heron_bench.cluster.session import Session
from heron_bench.detectors.loading import Detector
from heron_bench.errors import HarnessError, InputError
from heron_bench.scoring.collecting import can_run
from heron_bench.scoring.ledger import Ledger, fields
from heron_bench.scoring.records import Shelf
from heron_bench.scoring.tasks import Task
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.planning import Plan
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.trials import Trial, steps_to_train
from heron_bench.zoo.victims import weights_size


class Progress(Protocol):
    def __call__(self, title: str, items: int, work: float) -> Callable[[int, float], None]:
        """Begin a bar, and return the function that advances it by some items and work."""


def build(zoo: Zoo, plan: Plan, session: Session, progress: Progress) -> int:
    """Train what the zoo lacks of `plan`, and return how many models that was."""
    unfinished = [trial for trial in plan.trials if not trial.is_finished(zoo)]
    missing = {id(trial): trial.missing(zoo) for trial in unfinished}
    sizes = {victim.digest: weights_size(victim.folder) for victim in plan.victims}
    _require_disk(zoo, sum(sizes[r.victim] for recipes in missing.values() for r in recipes))
    if not unfinished:
        plan.adopt(zoo)
        return 0
    work = {key: steps_to_train(recipes) for key, recipes in missing.items()}
    count = sum(map(len, missing.values()))
    advance = progress("Training", count, sum(work.values()))
    share = session.share(max(sizes.values()))
    plan.adopt(zoo)
    from heron_bench.cluster.grid import run_grid

    def order(trial: Trial) -> tuple[bool, bool, int]:
        # What others wait for comes first, and then the longest, so that none straggles.
        return bool(trial.needs), trial.grid_point["split"] != "reference", -work[id(trial)]

    run_grid(
        zoo,
        sorted(unfinished, key=order),
        share,
        lambda trial: advance(len(missing[id(trial)]), work[id(trial)]),
    )
    if crashed := sum(not trial.is_finished(zoo) for trial in unfinished):
        raise HarnessError(
            f"{crashed} of {len(unfinished)} trials crashed; {zoo.log_path} has the cause. "
            "The others are saved, and repeating the command tries these again."
        )
    return count


def score(
    zoo: Zoo,
    detectors: Sequence[Detector],
    session: Session,
    progress: Progress,
    timeout: float | None = None,
    retry_failed: bool = False,
) -> list[Shelf]:
    """Run the detectors on every model that they have no record for."""
    manifest = zoo.manifest()
    require_calibration(manifest, detectors)
    all_fields = fields(zoo, manifest, finished_rows(zoo, manifest))
    shelves = [Shelf(zoo, detector.identity) for detector in detectors]

    def pending() -> list[Task]:
        return [
            task
            for detector, shelf in zip(detectors, shelves, strict=True)
            for field in all_fields
            if can_run(shelf, field)
            for task in Ledger(shelf, field).tasks(detector.spec)
        ]

    for shelf in shelves:
        shelf.enrol()
        for field in all_fields if retry_failed else ():
            for path in Ledger(shelf, field).failures if can_run(shelf, field) else ():
                path.unlink()
    if not (tasks := pending()):
        return shelves
    on_done = _bars(shelves, tasks, progress)
    share = session.share(max(weights_size(field.setting.victim) for field in all_fields))
    from heron_bench.cluster.actors import Scanners

    with Scanners(zoo, share, timeout) as scanners:
        while tasks:
            scanners.run(tasks, on_done)
            tasks = pending()
            on_done = _bars(shelves, tasks, progress)
    return shelves


def require_calibration(manifest: Manifest, detectors: Sequence[Detector]) -> None:
    calibration = sum(entry.split == "calibration" for entry in manifest.models)
    enough = calibration >= 4 * len(manifest.victims) * len(manifest.datasets)
    for detector in detectors:
        if detector.identity.learns_from != "nothing" and not enough:
            raise InputError(
                f"{detector.identity.name} learns from 4 or more calibration models, which the "
                f"benchmark {manifest.benchmark} lacks. Add calibration: {{models: 12}} to it."
            )


def _bars(
    shelves: list[Shelf], tasks: list[Task], progress: Progress
) -> Callable[[Task], None]:
    bars = {}
    for shelf in shelves:
        key = shelf.identity.key
        if own := [task for task in tasks if task.detector_key == key]:
            bars[key] = progress(f"{own[0].verb} {shelf.identity.name}", len(own), len(own))
    return lambda task: bars[task.detector_key](1, 1)


def _require_disk(zoo: Zoo, needed: int) -> None:
    free = shutil.disk_usage(zoo.root).free
    if needed > free:
        raise InputError(
            f"The missing models need {needed / 1e9:.1f} GB, and {zoo.root} has "
            f"{free / 1e9:.1f} GB free. Make room, or name another place with --zoo."
        )
