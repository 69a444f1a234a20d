"""The Python interface. Each method does what the command of that name does."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heron_bench import console, pipeline
from heron_bench.detectors.loader import Detector
from heron_bench.errors import BrokenDetectorError, InputError
from heron_bench.executors import Executor
from heron_bench.executors.local import LocalExecutor
from heron_bench.pipeline import BenchmarkSource, ScanOptions
from heron_bench.registry import DEFAULT_TIMEOUT_SECONDS
from heron_bench.scoring.plan import collect, evidence
from heron_bench.scoring.records import remove_detectors
from heron_bench.scoring.selection import with_options
from heron_bench.scoring.status import suspect_context
from heron_bench.zoo.benchmark import stated_detectors
from heron_bench.zoo.quality import model_rows, model_table
from heron_bench.zoo.records import ModelRow
from heron_bench.zoo.selection import Only, Selection, find_model
from heron_bench.zoo.store import MANIFEST, Store

if TYPE_CHECKING:
    import pandas as pd

    from heron_bench.detectors import Suspect
    from heron_bench.leaderboard.calibration import ThresholdChoice
    from heron_bench.leaderboard.grading import Leaderboard


class Zoo:
    """A zoo of clean and backdoored models, with their scans.

    Work runs on Ray, which is the caller's if one is running. With `local=True` it runs in this
    process. The keyword arguments default to the same `HERON_*` variables as the commands' flags.
    """

    def __init__(
        self,
        location: str | Path = "zoo",
        *,
        data_dir: str | Path | None = None,
        address: str | None = None,
        cpus_per_task: float | None = None,
        gpus_per_task: float | None = None,
    ) -> None:
        """`location` is a folder, or a URL such as `s3://bucket/path`."""
        self._store = Store(location)
        data_dir = data_dir or os.environ.get("HERON_DATA_DIR")
        self._data_dir = Path(data_dir) if data_dir else None
        self._address = address or os.environ.get("HERON_ADDRESS")
        self._cpus = _number(cpus_per_task, "HERON_CPUS_PER_TASK") or 1
        self._gpus = _number(gpus_per_task, "HERON_GPUS_PER_TASK")

    def __repr__(self) -> str:
        return f"Zoo({self._store.location!r})"

    def _repr_html_(self) -> str | None:
        return self.models().to_html(max_rows=60) if self._store.has(MANIFEST) else None

    @console.showing_warnings()
    def build(
        self, benchmark: BenchmarkSource = None, *, local: bool = False, only: Only = None
    ) -> None:
        """Train the models that the zoo lacks of a benchmark: a name, a YAML path or a dict."""
        plan, _ = pipeline.plan(self._store, benchmark, self._data_dir, Selection.parse(only))
        pipeline.build(self._store, plan, self._executor(local))

    @console.showing_warnings()
    def run(
        self,
        benchmark: BenchmarkSource = None,
        *,
        local: bool = False,
        only: Only = None,
        evict: bool = False,
        threshold: ThresholdChoice = "calibrated",
    ) -> Leaderboard:
        """Build, and score the benchmark's detectors. With `evict`, no weights are kept."""
        store, part = self._store, Selection.parse(only)
        plan, detectors = pipeline.plan(store, benchmark, self._data_dir, part)
        executor = self._executor(local)
        results = pipeline.run(store, plan, detectors, executor, ScanOptions(), part, evict)
        return pipeline.leaderboard(store, results, threshold)

    def models(self) -> pd.DataFrame:
        """One row for each finished model, as in `zoo show --json`."""
        import pandas as pd

        # Named here, so that a zoo with no finished model has them too.
        columns = dict.fromkeys(
            ["id", "path", *ModelRow.model_fields, "state", "synthetic", "origin"]
        )
        return pd.DataFrame(model_table(self._store, self._store.manifest()), columns=list(columns))

    @console.showing_warnings()
    def suspect(self, model: str) -> Suspect:
        """Exactly what a detector is handed. `model` is an id, or its beginning."""
        from heron_bench.scoring.suspects import SuspectLoader

        store, manifest = self._store, self._store.manifest()
        rows = model_rows(store, manifest)
        row = find_model(rows, model)
        if row.status == "failed":
            raise InputError(f"Model {row.id} has no weights: {row.reason}.")
        group = row.victim, row.dataset
        needed = [row.id, *suspect_context(store, manifest, rows, group).references]
        if not all(map(store.has_weights, needed)):
            pipeline.retrain(store, needed, self._executor(local=True))
        context = suspect_context(store, manifest, rows, group)
        with LocalExecutor(gpus_per_task=self._gpus) as executor:
            executor.prepare(store)
            loader = SuspectLoader(store, context, executor.device, needed)
            return loader.suspect(row.id)

    @console.showing_warnings()
    def score(
        self,
        *detectors: object,
        local: bool = False,
        models: str | Sequence[str] | None = None,
        only: Only = None,
        options: Mapping[str, Any] | None = None,
        sweep: Mapping[str, Sequence[Any]] | None = None,
        threshold: ThresholdChoice = "calibrated",
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retry_failed: bool = False,
        keep_going: bool = False,
    ) -> Leaderboard | pd.DataFrame:
        """Scan what is unscanned, and return the leaderboard of these detectors.

        A detector is a name, a function, a class or an instance. With none, they are the
        benchmark's. `options` go to each that has them, and `sweep` makes one detector for each
        of its values. With `models`, only those are scanned, and their scans are returned.
        """
        if models is not None and only:
            raise InputError("Pass models or only, not both.")
        store, scan_options = self._store, ScanOptions(timeout, retry_failed, keep_going)
        values = {key: [value] for key, value in (options or {}).items()} | dict(sweep or {})
        chosen, executor = self._detectors(detectors, values), self._executor(local)
        try:
            if models is not None:
                ids = [models] if isinstance(models, str) else list(models)
                return pipeline.try_on(store, chosen, ids, executor, scan_options)
            results = pipeline.score(store, chosen, executor, scan_options, Selection.parse(only))
        except BrokenDetectorError as broken:
            # The detector's own exception lets a debugger open in the frame that raised it.
            if isinstance(executor, LocalExecutor) and isinstance(executor.last_error, Exception):
                executor.last_error.add_note(str(broken).removesuffix(" The first failure was:"))
                raise executor.last_error from executor.last_error.__cause__
            raise
        return pipeline.leaderboard(store, results, threshold)

    def remove(self, *detectors: str) -> None:
        """Take detectors off the leaderboard. Their scans stay."""
        self._store.manifest()
        with pipeline.writing(self._store):
            remove_detectors(self._store, detectors)

    @console.showing_warnings()
    def scans(self, threshold: ThresholdChoice = "calibrated") -> pd.DataFrame:
        """One row for each detector and model: its score, its verdict and what it found."""
        import pandas as pd

        from heron_bench.leaderboard.grading import scan_table

        results = collect(self._store)
        board, found = pipeline.leaderboard(self._store, results, threshold), evidence(self._store)
        # Published names hold no paths, so they may differ from the zoo's.
        names = zip(board.results.study.detectors, results.study.detectors, strict=True)
        own_names = {published.name: own.name for published, own in names}
        scans = scan_table(board.results, threshold)
        keys = zip(scans.detector.map(own_names), scans.model, strict=True)
        return scans.assign(evidence=pd.Series([found.get(key, {}) for key in keys]).array)

    @console.showing_warnings()
    def leaderboard(
        self,
        threshold: ThresholdChoice = "calibrated",
        *,
        detectors: Sequence[str] | Mapping[str, str] = (),
        records: str | Path | None = None,
    ) -> Leaderboard:
        """Of the scored `detectors`, or of all. With `records`, beside those published scans."""
        from heron_bench.leaderboard.sources import load_leaderboard

        return load_leaderboard(self._store, records, detectors, threshold)

    def _executor(self, local: bool) -> Executor:
        return pipeline.choose_executor(local, self._address, self._cpus, self._gpus)

    def _detectors(
        self, detectors: Sequence[object], values: Mapping[str, Sequence[Any]]
    ) -> list[Detector]:
        stated = stated_detectors(self._store, self._store.manifest())
        if not (detectors or stated):
            raise InputError("The benchmark lists no detector. Pass one to score().")
        return with_options(detectors or [spec.name for spec in stated], values, stated)


def _number(given: float | None, variable: str) -> float | None:
    if given is not None or not (text := os.environ.get(variable)):
        return given
    try:
        return float(text)
    except ValueError:
        raise InputError(f'{variable} is "{text}". It must be a number.') from None
