"""The two stages that run on Ray. Neither starts it when there is nothing left to do."""

from collections.abc import Callable, Sequence

from heron_bench.cluster.session import Session
from heron_bench.detectors.loading import Detector
from heron_bench.errors import HarnessError, InputError
from heron_bench.progress import Progress
from heron_bench.scoring.agenda import Agenda
from heron_bench.scoring.records import Shelf
from heron_bench.scoring.tasks import Result, Task
from heron_bench.zoo.planning import Plan
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.trials import Trial, steps_to_train
from heron_bench.zoo.victims import weights_size


def build(zoo: Zoo, plan: Plan, session: Session, progress: Progress) -> int:
    """Train what the zoo lacks of `plan`, and return how many models that was."""
    unfinished = [trial for trial in plan.trials if not trial.is_finished(zoo)]
    missing = {id(trial): trial.missing(zoo) for trial in unfinished}
    sizes = {victim.digest: weights_size(victim.folder) for victim in plan.victims}
    kept = [recipe for trial in unfinished if trial.keeps_weights for recipe in missing[id(trial)]]
    require_disk(zoo, sum(sizes[recipe.victim] for recipe in kept))
    if not unfinished:
        plan.adopt(zoo)
        return 0
    work = {key: steps_to_train(recipes) for key, recipes in missing.items()}
    advance = progress("Training", sum(map(len, missing.values())), sum(work.values()))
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
    zoo.refresh()
    if crashed := sum(not trial.is_finished(zoo) for trial in unfinished):
        raise HarnessError(
            f"{crashed} of {len(unfinished)} trials crashed; {zoo.log_path} has the cause. "
            "The others are saved, and repeating the command tries these again."
        )
    return len(kept)


def score(
    zoo: Zoo,
    detectors: Sequence[Detector],
    session: Session,
    progress: Progress,
    timeout: float | None = None,
    retry_failed: bool = False,
    keep_going: bool = False,
) -> list[Shelf]:
    """Run the detectors on every model that they have no record for."""
    agenda = Agenda(zoo, detectors, keep_going)
    if retry_failed:
        agenda.forget_failures()
    work_through(zoo, agenda, session, progress, timeout)
    agenda.enrol()
    return agenda.shelves


def work_through(
    zoo: Zoo, agenda: Agenda, session: Session, progress: Progress, timeout: float | None
) -> None:
    if not (tasks := agenda.pending()):
        return
    zoo.require_weights({model for task in tasks for model in task.weights})
    advance = _bars(agenda.shelves, tasks, progress)
    share = session.share(zoo, largest_victim(zoo))
    from heron_bench.cluster.actors import Scanners

    def on_done(task: Task, result: Result) -> None:
        agenda.record(task, result)
        advance(task)

    with Scanners(zoo, share, timeout) as scanners:
        while tasks:
            scanners.run(tasks, on_done)
            tasks = agenda.pending()
            advance = _bars(agenda.shelves, tasks, progress)


def largest_victim(zoo: Zoo) -> int:
    manifest = zoo.manifest()
    folders = [*map(zoo.victim_path, manifest.victims.values())]
    return max(map(weights_size, [*folders, *map(zoo.model_path, manifest.outside)]))


def _bars(shelves: list[Shelf], tasks: list[Task], progress: Progress) -> Callable[[Task], None]:
    bars = {}
    for shelf in shelves:
        key = shelf.identity.key
        if own := [task for task in tasks if task.detector_key == key]:
            bars[key] = progress(f"{own[0].verb} {shelf.name}", len(own), len(own))
    return lambda task: bars[task.detector_key](1, 1)


def require_disk(zoo: Zoo, needed: int) -> None:
    free = zoo.free_bytes()
    if needed > free:
        raise InputError(
            f"The missing models need {needed / 1e9:.1f} GB, and {zoo.root} has "
            f"{free / 1e9:.1f} GB free. Make room, or name another place with --zoo."
        )
