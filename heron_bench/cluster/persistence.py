"""Fine-tuning and scanning a persistence study's stages. With nothing to do, Ray is not started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from heron_bench.cluster.session import Session
from heron_bench.cluster.stages import largest_victim, require_disk, work_through
from heron_bench.detectors.loading import Detector
from heron_bench.errors import HarnessError
from heron_bench.progress import Progress
from heron_bench.studies.persistence.detection import StageAgenda
from heron_bench.studies.persistence.planning import Plan
from heron_bench.studies.persistence.stages import TEMPORARY_WEIGHTS, StageTrial, TemporaryWeights

_STEPS_AS_LONG_AS_MEASURING = 50


@dataclass(frozen=True)
class Follower:
    plan: Plan
    session: Session
    progress: Progress
    detectors: Sequence[Detector]
    keep_weights: bool
    keep_going: bool = False
    _kept: set[str] = field(default_factory=set)
    """The stages whose weights were asked for, by this run or by an earlier one."""

    def fine_tune(self, on_stage: Callable[[], object], retry_failed_scans: bool) -> int:
        """Measure every stage, save those to be scanned, and return how many trials that took."""
        zoo, weights_wanted = self.plan.zoo, self._weights_wanted(retry_failed_scans)
        self._note_kept_weights()
        if not (trials := self.plan.unfinished(weights_wanted)):
            return 0
        zoo.require_weights({trial.stage.model for trial in trials})
        size = largest_victim(zoo)
        require_disk(zoo, size * sum(trial.keep_weights for trial in trials))
        advance = self.progress("Fine-tuning", len(trials), sum(map(_work, trials)))
        share = self.session.share(zoo, size)
        from heron_bench.cluster.grid import run_grid

        finished = []

        def on_done(trial: StageTrial) -> None:
            zoo.refresh()
            if trial.is_finished(zoo):
                finished.append(trial)
                start = trial.stage.start
                if start and start.id not in weights_wanted | self._kept:
                    start.discard_weights(zoo)
            advance(1, _work(trial))
            on_stage()

        run_grid(
            zoo, trials, "heron_bench.studies.persistence.fine_tuning:run_trial", share, on_done
        )
        if crashed := len(trials) - len(finished):
            raise HarnessError(
                f"{crashed} of {len(trials)} stages crashed; {zoo.log_path} has the cause. "
                "Repeating the command tries only these again."
            )
        return len(trials)

    def scan(self, timeout: float | None) -> StageAgenda:
        """Run the detectors on every stage that they have no record for."""
        agenda = StageAgenda(self.plan, self.detectors, self.keep_going)
        work_through(self.plan.zoo, agenda, self.session, self.progress, timeout)
        return agenda

    def tidy(self) -> None:
        """Weights are large, and can be made again. An interrupted study keeps them to resume."""
        for trial in self.plan.all_trials():
            if trial.stage.id not in self._kept:
                trial.stage.discard_weights(self.plan.zoo)
        self.plan.zoo.delete(TEMPORARY_WEIGHTS, "")

    def _note_kept_weights(self) -> None:
        zoo, stages = self.plan.zoo, {trial.stage.id for trial in self.plan.all_trials()}
        interrupted = zoo.get(TEMPORARY_WEIGHTS)
        earlier = set(filter(zoo.has_weights, stages)) - set(
            interrupted.stages if interrupted else ()
        )
        self._kept.update(stages if self.keep_weights else earlier)
        zoo.put(TEMPORARY_WEIGHTS, "", TemporaryWeights(stages=sorted(stages - self._kept)))

    def _weights_wanted(self, retry_failed_scans: bool) -> set[str]:
        wanted = {trial.stage.id for trial in self.plan.all_trials() if self.keep_weights}
        if self.detectors:
            agenda = StageAgenda(self.plan, self.detectors)
            if retry_failed_scans:
                agenda.forget_failures()
            wanted |= agenda.weights_needed()
        return wanted


def _work(trial: StageTrial) -> int:
    return trial.stage.steps + _STEPS_AS_LONG_AS_MEASURING
