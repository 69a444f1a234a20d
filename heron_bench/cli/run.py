"""`heron-bench run`"""

from heron_bench.cli import options


def run(
    benchmark: options.BenchmarkName = None,
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: options.OutFolder = None,
    data_dir: options.DataFolder = None,
    threshold: options.ThresholdChoice = options.Threshold.calibrated,
    timeout: options.Timeout = None,
    retry_failed: options.RetryFailed = False,
    keep_going: options.KeepGoing = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Build a zoo, score the benchmark's detectors and write the leaderboards.

    Example: heron-bench run demo
    """
    from heron_bench.cli import steps
    from heron_bench.executors.cluster import RayExecutor
    from heron_bench.scoring.plan import collect
    from heron_bench.zoo.store import Store

    store, session = Store(folder), RayExecutor(address, cpus, gpus)
    source, plan, detectors = steps.checked_plan(benchmark, store, data_dir)
    if not detectors:
        raise source.error((), "There is no detector to run. Add detectors: [dbs, distance].")
    out = steps.leaderboard_folder(plan, out)
    with steps.writing(store):
        with session:
            steps.build(store, plan, session)
            scan_stores = steps.score(store, detectors, session, timeout, retry_failed, keep_going)
        steps.publish(collect(store, scan_stores), threshold, out, redraw=False, store=store)
