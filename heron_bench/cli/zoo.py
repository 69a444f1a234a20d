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
    from heron_bench.executors.cluster import RayExecutor
    from heron_bench.zoo.quality import finished_rows
    from heron_bench.zoo.store import Store

    store, session = Store(folder), RayExecutor(address, cpus, gpus)
    _, plan, _ = steps.checked_plan(benchmark, store, data_dir, dry_run)
    if dry_run:
        zoo_tables.show_costs(plan, store, cpus, gpus)
        return
    with steps.writing(store), session:
        steps.build(store, plan, session)
    zoo_tables.show_yield(plan.manifest, finished_rows(store, plan.manifest))


@app.command()
def show(folder: options.ZooFolder = options.DEFAULT_ZOO, as_json: options.AsJson = False) -> None:
    """Show what was built, and how many backdoored models took in each cell.

    Example: heron-bench zoo show --json
    """
    from heron_bench.cli import console, zoo_tables
    from heron_bench.zoo.quality import model_rows
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    rows = model_rows(store, manifest)
    if as_json:
        listed = [
            {"id": row.id, "path": str(store.model_path(row.id))}
            | row.model_dump()
            | {"state": store.state(row.id)}
            | {"synthetic": manifest.datasets[row.dataset].synthetic}
            | {"origin": manifest.outside[row.id].origin if row.id in manifest.outside else None}
            for row in rows
        ]
        print(json.dumps(listed, indent=2))
    else:
        zoo_tables.show_yield(manifest, rows)
    if evicted := sum(store.state(row.id) == "evicted" for row in rows):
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
    from heron_bench.zoo import verification as verifying
    from heron_bench.zoo.store import Store

    if repair and undo:
        raise InputError("Pass --repair or --undo, not both.")
    store = Store(folder)
    store.manifest()  # Or taking the lock would make a zoo where there is none.
    if undo:
        with steps.writing(store):
            restored, remade = store.restore()
        rest = f" {remade} more stay in damaged/, since they were made again." if remade else ""
        console.say(f"Put back {restored} file(s) or folder(s).{rest}")
        return
    with steps.writing(store) if repair else nullcontext(), console.progress_bars() as progress:
        manifest = store.manifest()
        findings = verifying.verify(store, manifest, progress, quick)
        moved_to = verifying.repair(store, manifest, findings) if repair else None
    zoo_tables.show_findings(store, manifest, findings, moved_to)
    if not findings.all_sound:
        sys.exit(1)


app.command()(zoo_outside.add)
app.command()(zoo_outside.remove)
app.command("import")(zoo_outside.import_)
app.command()(zoo_outside.export)
