"""Running a persistence study: fine-tuning its stages, scanning them, and writing the results."""

from collections.abc import Sequence
from pathlib import Path

from heron_bench import console
from heron_bench.detectors.loader import Detector
from heron_bench.errors import HarnessError
from heron_bench.leaderboard.calibration import ThresholdChoice
from heron_bench.reports.tables import Report
from heron_bench.scheduler import Scheduler
from heron_bench.studies.persistence.metrics import StageScanPlan
from heron_bench.studies.persistence.plan import (
    TEMPORARY_WEIGHTS,
    PersistencePlan,
    StageTrial,
    TemporaryWeights,
)
from heron_bench.studies.persistence.report import ResultsFolder

_STEPS_AS_LONG_AS_MEASURING = 50


class PersistenceRunner:
    def __init__(
        self,
        plan: PersistencePlan,
        detectors: Sequence[Detector],
        out: Path,
        threshold: ThresholdChoice,
        keep_weights: bool,
    ) -> None:
        self._plan, self._store, self._detectors = plan, plan.store, detectors
        self._out, self._results = out, ResultsFolder(out, plan)
        self._threshold, self._keep_weights = threshold, keep_weights
        self._stages = {trial.stage.id: trial.stage for trial in plan.all_trials()}

    def run(self, scheduler: Scheduler, retry_failed: bool, keep_going: bool) -> Report:
        self._results.begin(self._detectors, self._threshold)
        kept = self._kept_weights()
        wanted = set(self._stages) if self._keep_weights else set()
        if self._detectors:
            scan_plan = StageScanPlan(self._plan, self._detectors)
            if retry_failed:
                scan_plan.forget_failures()
            wanted |= scan_plan.weights_needed()
        trials = self._plan.unfinished(wanted)
        if trials:
            self._fine_tune(scheduler, trials, wanted | kept)
        metrics, verdicts = self._results.write_metrics(), None
        if self._detectors:
            # Planned anew, since stages may have diverged.
            scan_plan = StageScanPlan(self._plan, self._detectors, keep_going)
            scheduler.scan(scan_plan)
            verdicts = scan_plan.verdicts(metrics, self._threshold)
        # Weights are large, and can be made again. An interrupted study keeps them to resume.
        for stage in self._stages.keys() - kept:
            self._stages[stage].discard_weights(self._store)
        self._store.delete(TEMPORARY_WEIGHTS, "")
        report = self._results.finish(metrics, verdicts)
        console.say(
            f"Made {len(trials)} of the {len(self._stages)} stages. "
            f"Wrote the results to {self._out}."
        )
        return report

    def _kept_weights(self) -> set[str]:
        """The stages whose weights were asked for, by this run or by an earlier one."""
        store, stages = self._store, set(self._stages)
        interrupted = store.get(TEMPORARY_WEIGHTS) or TemporaryWeights(stages=[])
        earlier = set(filter(store.has_weights, stages)) - set(interrupted.stages)
        kept = stages if self._keep_weights else earlier
        store.put(TEMPORARY_WEIGHTS, "", TemporaryWeights(stages=sorted(stages - kept)))
        return kept

    def _fine_tune(self, scheduler: Scheduler, trials: list[StageTrial], needed: set[str]) -> None:
        store, finished = self._store, []
        size = max(scheduler.model_sizes.values())
        scheduler.require_disk(size * sum(trial.keep_weights for trial in trials))

        def on_done(trial: StageTrial) -> None:
            store.refresh()
            if trial.is_finished(store):
                finished.append(trial)
                if trial.stage.start and trial.stage.start.id not in needed:
                    trial.stage.start.discard_weights(store)
            advance(1, _work(trial))
            self._results.write_metrics()

        starts = {trial.stage.model: trial.stage.checksum for trial in trials}
        scheduler.retrain(starts)
        if any(store.checksum(model) != checksum for model, checksum in starts.items()):
            raise HarnessError("The study's models have new weights now. Repeat the command.")
        with console.progress_bars() as progress:
            advance = progress("Fine-tuning", len(trials), sum(map(_work, trials)))
            scheduler.prepare()
            function = "heron_bench.studies.persistence.trainer:run_trial"
            scheduler.executor.train(store, trials, function, on_done)
        if crashed := len(trials) - len(finished):
            raise HarnessError(
                f"{crashed} of {len(trials)} stages crashed; {store.log_location} has the cause. "
                "Repeating the command tries only these again."
            )


def _work(trial: StageTrial) -> int:
    return trial.stage.steps + _STEPS_AS_LONG_AS_MEASURING
