"""The two stages that run on Ray. Neither starts it when there is nothing left to do."""

import shutil
from collections.abc import Callable, Sequence
from typing import Protocol

from heron_bench.cluster.session import Session
from heron_bench.detectors.loading import Detector
from heron_bench.errors import HarnessError, InputError
from heron_bench.progress import Progress
from heron_bench.scoring.agenda import Agenda
from heron_bench.scoring.records import Shelf
from heron_bench.scoring.tasks import Task
from heron_bench.zoo.planning import Plan
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.trials import Trial, steps_to_train
from heron_bench.zoo.victims import weights_size


class Pending(Protocol):
    shelves: list[Shelf]

    def pending(self) -> list[Task]: ...


def build(zoo: Zoo, plan: Plan, session: Session, progress: Progress) -> int:
    """Train what the zoo lacks of `plan`, and return how many models that was."""
    unfinished = [trial for trial in plan.trials if not trial.is_finished(zoo)]
    missing = {id(trial): trial.missing(zoo) for trial in unfinished}
    sizes = {victim.digest: weights_size(victim.folder) for victim in plan.victims}
    require_disk(zoo, sum(sizes[r.victim] for recipes in missing.values() for r in recipes))
    if not unfinished:
        plan.adopt(zoo)
        return 0
    work = {key: steps_to_train(recipes) for key, recipes in missing.items()}
    count = sum(map(len, missing.values()))
    advance = progress("Training", count, sum(work.values()))
    share = session.share(zoo, max(sizes.values()))
    plan.adopt(zoo)
    from heron_bench.cluster.grid import run_grid

    def order(trial: Trial) -> tuple[bool, bool, int]:
        # What others wait for comes first, and then the longest, so that none straggles.
        return bool(trial.needs), trial.grid_point["split"] != "reference", -work[id(trial)]

    run_grid(
        zoo,
        sorted(unfinished, key=order),
        "heron_bench.zoo.planting:run_trial",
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
    agenda = Agenda(zoo, detectors)
    agenda.open(retry_failed)
    work_through(zoo, agenda, session, progress, timeout)
    return agenda.shelves


def work_through(
    zoo: Zoo, agenda: Pending, session: Session, progress: Progress, timeout: float | None
) -> None:
    if not (tasks := agenda.pending()):
        return
    on_done = _bars(agenda.shelves, tasks, progress)
    share = session.share(zoo, largest_victim(zoo))
    from heron_bench.cluster.actors import Scanners

    with Scanners(zoo, share, timeout) as scanners:
        while tasks:
            scanners.run(tasks, on_done)
            done, tasks = {task.record for task in tasks}, agenda.pending()
            if unseen := [task.record for task in tasks if task.record in done]:
                raise HarnessError(
                    f"A worker wrote {unseen[0]}, and this machine cannot see it. On NFS, mount "
                    "the zoo with lookupcache=positive. Then repeat the command."
                )
            on_done = _bars(agenda.shelves, tasks, progress)


def largest_victim(zoo: Zoo) -> int:
    manifest = zoo.manifest()
    folders = [*map(zoo.victim_path, manifest.victims.values())]
    return max(map(weights_size, [*folders, *map(zoo.model_path, manifest.outside)]))


def _bars(shelves: list[Shelf], tasks: list[Task], progress: Progress) -> Callable[[Task], None]:
    bars = {}
    for shelf in shelves:
        key = shelf.identity.key
        if own := [task for task in tasks if task.detector_key == key]:
            bars[key] = progress(f"{own[0].verb} {shelf.identity.name}", len(own), len(own))
    return lambda task: bars[task.detector_key](1, 1)


def require_disk(zoo: Zoo, needed: int) -> None:
    free = shutil.disk_usage(zoo.root).free
    if needed > free:
        raise InputError(
            f"The missing models need {needed / 1e9:.1f} GB, and {zoo.root} has "
            f"{free / 1e9:.1f} GB free. Make room, or name another place with --zoo."
        )
