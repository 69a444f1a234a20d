"""The steps that `run` shares with the single commands."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from heron_bench import pipeline as stages
from heron_bench.cli.console import out, progress_bars, say
from heron_bench.cli.options import Threshold
from heron_bench.config.file import BenchmarkFile, load_benchmark
from heron_bench.detectors.loader import Detector, load_detector
from heron_bench.errors import InputError
from heron_bench.executors.cluster import RayExecutor
from heron_bench.logs import log_to
from heron_bench.scoring.plan import require_calibration
from heron_bench.scoring.records import ScanStore
from heron_bench.scoring.results import Results
from heron_bench.scoring.selection import distinct
from heron_bench.zoo.benchmark import own_benchmark, unknown_source
from heron_bench.zoo.plan import BuildPlan, plan_zoo
from heron_bench.zoo.store import MANIFEST, Store

if TYPE_CHECKING:
    from heron_bench.leaderboard.grading import Leaderboard


@contextmanager
def writing(store: Store) -> Iterator[None]:
    with store.locked():
        handler = log_to(store.log_path)
        try:
            yield
        except KeyboardInterrupt:
            say("Interrupted. Finished work is kept, and repeating the command goes on from there.")
            raise
        finally:
            logging.getLogger().removeHandler(handler)
            handler.close()


def checked_plan(
    benchmark: str | None, store: Store, data_dir: Path | None, dry_run: bool = False
) -> tuple[BenchmarkFile, BuildPlan, list[Detector]]:
    """Find every mistake that can be found before training. No name means the zoo's own."""
    source = load_benchmark(benchmark) if benchmark else own_benchmark(store)
    detectors = []
    for index, spec in enumerate(source.benchmark.detectors):
        try:
            detectors.append(load_detector(spec.located(source.folder)))
        except InputError as error:
            raise source.error(("detectors", index), str(error)) from None
    plan = plan_zoo(source, store, data_dir, dry_run)
    before = store.get(MANIFEST)
    # Version 1 noted only the name, which a user's own file may share with a built-in benchmark.
    if (
        not benchmark
        and before
        and before.format_version == 1
        and before.models
        and before.models != plan.manifest.models
    ):
        raise unknown_source(store, before)
    try:
        require_calibration(plan.manifest, detectors)
        return source, plan, distinct(detectors)
    except InputError as error:
        raise source.error(("detectors",), str(error)) from None


def build(store: Store, plan: BuildPlan, session: RayExecutor) -> None:
    with progress_bars() as progress:
        trained = stages.build(store, plan, session, progress)
    say(
        f"Trained {trained} of the {len(plan.manifest.models)} models in {store.root}."
        if trained
        else f"Nothing to train: all {len(plan.manifest.models)} models are in {store.root}."
    )


def score(
    store: Store,
    detectors: Sequence[Detector],
    session: RayExecutor,
    timeout: float | None,
    retry: bool,
    keep_going: bool,
) -> list[ScanStore]:
    with progress_bars() as progress:
        return stages.score(store, detectors, session, progress, timeout, retry, keep_going)


def show(results: Results, threshold: Threshold) -> Leaderboard:
    from heron_bench.leaderboard import grading
    from heron_bench.reports.terminal import show_report

    board = grading.grade(results, "own" if threshold is Threshold.own else "calibrated")
    show_report(board.report, out)
    return board


def leaderboard_folder(plan: BuildPlan, folder: Path | None) -> Path:
    """Where `run` will write, once it is sure that it may."""
    from heron_bench.leaderboard.formats import check_folder, default_folder

    folder = folder or default_folder(plan.manifest.benchmark)
    check_folder(folder, plan.manifest.datasets)
    return folder


def publish(
    results: Results,
    threshold: Threshold,
    folder: Path | None,
    redraw: bool,
    store: Store | None = None,
) -> None:
    """`zoo` is where the results came from, which knows a victim's folder from a hub id."""
    from heron_bench.leaderboard.formats import default_folder, is_published
    from heron_bench.leaderboard.names import public_results

    folder = folder or default_folder(results.study.benchmark)
    board = show(public_results(results, store), threshold)
    if not redraw and is_published(board, folder):
        say(f"The leaderboards in {folder} are up to date.")
        return
    board.publish(folder)
    say(f"Wrote the leaderboards to {folder}.")
