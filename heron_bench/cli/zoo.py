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
    only: options.Only = None,
    local: options.Local = False,
    address: options.Address = None,
    cpus: options.Cpus = 1,
    gpus: options.Gpus = None,
) -> None:
    """Train the benchmark's models that the zoo does not have yet.

    Example: heron-bench zoo build my-benchmark.yaml --zoo zoos/mine
    """
    from heron_bench import pipeline
    from heron_bench.cli import zoo_tables
    from heron_bench.zoo.quality import finished_rows
    from heron_bench.zoo.selection import Selection
    from heron_bench.zoo.store import Store

    store, executor = Store(folder), pipeline.choose_executor(local, address, cpus, gpus)
    plan, _ = pipeline.plan(store, benchmark, data_dir, Selection.parse(only), dry_run)
    if dry_run:
        zoo_tables.show_costs(plan, store, cpus, gpus)
        return
    pipeline.build(store, plan, executor)
    zoo_tables.show_models(plan.manifest, finished_rows(store, plan.manifest))


@app.command()
def show(folder: options.ZooFolder = options.DEFAULT_ZOO, as_json: options.AsJson = False) -> None:
    """Show what was built, and how many attacks succeeded in each cell.

    Example: heron-bench zoo show --json
    """
    from heron_bench import console
    from heron_bench.cli import zoo_tables
    from heron_bench.zoo.quality import model_rows, model_table
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    rows = model_rows(store, manifest)
    if as_json:
        print(json.dumps(model_table(store, manifest), indent=2))
    else:
        zoo_tables.show_models(manifest, rows)
    if evicted := sum(store.state(row.id) == "evicted" for row in rows):
        console.say(
            f"The weights of {evicted} models are gone. They are trained again when needed."
        )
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
    from heron_bench import console, pipeline
    from heron_bench.cli import zoo_tables
    from heron_bench.zoo import verification
    from heron_bench.zoo.store import Store

    if repair and undo:
        raise InputError("Pass --repair or --undo, not both.")
    store = Store(folder)
    store.manifest()  # Or taking the lock would make a zoo where there is none.
    if undo:
        with pipeline.writing(store):
            restored, remade = store.restore()
        rest = f" {remade} more stay in damaged/, since they were made again." if remade else ""
        console.say(f"Put back {restored} file(s) or folder(s).{rest}")
        return
    with pipeline.writing(store) if repair else nullcontext(), console.progress_bars() as progress:
        manifest = store.manifest()
        findings = verification.verify(store, manifest, progress, quick)
        moved_to = verification.repair(store, manifest, findings) if repair else None
    zoo_tables.show_findings(store, manifest, findings, moved_to)
    if not findings.all_sound:
        sys.exit(1)


app.command()(zoo_outside.add)
app.command()(zoo_outside.remove)
app.command("import")(zoo_outside.import_)
app.command()(zoo_outside.export)
