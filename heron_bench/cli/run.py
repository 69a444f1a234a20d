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
    from heron_bench.cluster.session import Session
    from heron_bench.scoring.collecting import collect
    from heron_bench.zoo.store import Zoo

    zoo, session = Zoo(folder), Session(address, cpus, gpus)
    source, plan, detectors = steps.checked_plan(benchmark, zoo, data_dir)
    if not detectors:
        raise source.error((), "There is no detector to run. Add detectors: [dbs, distance].")
    out = steps.leaderboard_folder(plan, out)
    with steps.writing(zoo):
        with session:
            steps.build(zoo, plan, session)
            shelves = steps.score(zoo, detectors, session, timeout, retry_failed, keep_going)
        steps.publish(collect(zoo, shelves), threshold, out, redraw=False, zoo=zoo)
