"""`heron-bench zoo`"""

import json
from typing import Annotated

import typer

from heron_bench.cli import options

app = typer.Typer(no_args_is_help=True)


@app.callback()
def describe() -> None:
    """Build and inspect a zoo of clean and backdoored models.

    Example: heron-bench zoo build demo
    """


@app.command()
def build(
    benchmark: options.BenchmarkName = "demo",
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    data_dir: options.DataFolder = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show models, disk and time, and train nothing.")
    ] = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Train the benchmark's models that the zoo does not have yet.

    Example: heron-bench zoo build my-benchmark.yaml --zoo zoos/mine
    """
    from heron_bench.cli import steps, zoo_tables
    from heron_bench.cluster.session import Session
    from heron_bench.config.loading import load_benchmark
    from heron_bench.zoo.grading import finished_rows
    from heron_bench.zoo.store import Zoo

    source, zoo, session = load_benchmark(benchmark), Zoo(folder), Session(address, cpus, gpus)
    plan, _ = steps.checked_plan(source, zoo, data_dir, dry_run)
    if dry_run:
        zoo_tables.show_costs(plan, zoo, cpus)
        return
    with steps.writing(zoo), session:
        steps.build(zoo, plan, session)
    zoo_tables.show_yield(plan.manifest, finished_rows(zoo, plan.manifest))


@app.command()
def show(folder: options.ZooFolder = options.DEFAULT_ZOO, as_json: options.AsJson = False) -> None:
    """Show what was built, and how many implants took in each cell.

    Example: heron-bench zoo show --json
    """
    from heron_bench.cli import console, zoo_tables
    from heron_bench.zoo.grading import model_rows
    from heron_bench.zoo.store import Zoo

    zoo = Zoo(folder)
    manifest = zoo.manifest()
    rows = model_rows(zoo, manifest)
    if as_json:
        listed = [
            {"id": row.id, "path": str(zoo.model_path(row.id))}
            | row.model_dump()
            | {"synthetic": manifest.datasets[row.dataset].synthetic}
            for row in rows
        ]
        print(json.dumps(listed, indent=2))
    else:
        zoo_tables.show_yield(manifest, rows)
    if missing := len(manifest.models) - len(rows):
        console.say(
            f"{missing} more models of {manifest.benchmark} are not finished. Repeat its build."
        )
