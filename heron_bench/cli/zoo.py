"""`heron-bench zoo`"""

import json
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from heron_bench.cli import options, zoo_outside
from heron_bench.errors import InputError

app = typer.Typer(no_args_is_help=True)


@app.callback()
def describe() -> None:
    """Build and inspect a zoo of clean and backdoored models.

    Example: heron-bench zoo build demo
    """


@app.command()
def build(
    benchmark: options.BenchmarkName = None,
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
    from heron_bench.zoo.grading import finished_rows
    from heron_bench.zoo.store import Zoo

    zoo, session = Zoo(folder), Session(address, cpus, gpus)
    _, plan, _ = steps.checked_plan(benchmark, zoo, data_dir, dry_run)
    if dry_run:
        zoo_tables.show_costs(plan, zoo, cpus, gpus)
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
            | {"state": zoo.state(row.id)}
            | {"synthetic": manifest.datasets[row.dataset].synthetic}
            | {"origin": manifest.outside[row.id].origin if row.id in manifest.outside else None}
            for row in rows
        ]
        print(json.dumps(listed, indent=2))
    else:
        zoo_tables.show_yield(manifest, rows)
    if evicted := sum(zoo.state(row.id) == "evicted" for row in rows):
        console.say(f"The weights of {evicted} models are missing. `zoo verify` says what to do.")
    if missing := len(manifest.models) - len(rows):
        console.say(
            f"{missing} more models of {manifest.benchmark} are not finished. Repeat its build."
        )


@app.command()
def verify(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    quick: Annotated[bool, typer.Option("--quick", help="Checksums only: load no model.")] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damage aside, for `zoo build` to make again.")
    ] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Put back what the last --repair set aside.")
    ] = False,
) -> None:
    """Recheck checksums and metrics. Without --repair or --undo, nothing is changed.

    The exit status is 1 unless all is sound.

    Example: heron-bench zoo verify --zoo zoos/mine
    """
    from heron_bench.cli import console, steps, zoo_tables
    from heron_bench.zoo import verifying
    from heron_bench.zoo.store import Zoo

    if repair and undo:
        raise InputError("Pass --repair or --undo, not both.")
    zoo = Zoo(folder)
    zoo.manifest()  # Or taking the lock would make a zoo where there is none.
    if undo:
        with steps.writing(zoo):
            restored, remade = zoo.restore()
        rest = f" {remade} more stay in damaged/, since they were made again." if remade else ""
        console.say(f"Put back {restored} file(s) or folder(s).{rest}")
        return
    with steps.writing(zoo) if repair else nullcontext(), console.progress_bars() as progress:
        manifest = zoo.manifest()
        findings = verifying.verify(zoo, manifest, progress, quick)
        moved_to = verifying.repair(zoo, manifest, findings) if repair else None
    zoo_tables.show_findings(zoo, manifest, findings, moved_to)
    if not findings.all_sound:
        sys.exit(1)


app.command()(zoo_outside.add)
app.command()(zoo_outside.remove)
app.command("import")(zoo_outside.import_)
app.command()(zoo_outside.export)
