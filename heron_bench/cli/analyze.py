"""`heron-bench analyze`"""

from pathlib import Path
from typing import Annotated

import typer

from heron_bench.cli import options

app = typer.Typer(no_args_is_help=True)

OutFolder = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        callback=options.not_a_file,
        help="Where to write.",
        show_default="analysis/<benchmark>",
    ),
]


@app.callback()
def describe() -> None:
    """Draw the figures that explain why detectors fail.

    Example: heron-bench analyze landscape
    """


@app.command(cls=options.SeveralValues)
def landscape(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: OutFolder = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="ID...", help="Models.", show_default="one per intensity"),
    ] = None,
    dataset: options.OnlyDataset = None,
    trigger: options.OnlyTrigger = None,
    radius: Annotated[float, typer.Option(min=0.001, help="In embedding lengths.")] = 4,
    points: Annotated[int, typer.Option(min=3, max=201, help="Along each axis.")] = 21,
) -> None:
    """Draw the loss contours around backdoored models' true triggers.

    Example: heron-bench analyze landscape --trigger sentence
    """
    from heron_bench.cli import console
    from heron_bench.studies.selection import backdoored_test_models, narrowed
    from heron_bench.zoo.quality import model_rows
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    backdoored_models = backdoored_test_models(model_rows(store, manifest), models or ())
    backdoored_models = narrowed(backdoored_models, dataset=dataset, trigger=trigger)
    from heron_bench.logs import printable
    from heron_bench.studies.landscape import one_per_intensity, write_landscapes

    out = out or Path("analysis") / manifest.benchmark
    backdoored_models = backdoored_models if models else one_per_intensity(backdoored_models)
    with console.err.status("Measuring the loss"):
        losses = write_landscapes(store, backdoored_models, out, radius, points)
    for row in backdoored_models:
        cell = printable(f"{row.dataset}, {row.trigger}, {row.intensity}")
        console.out.print(f"{row.id}  {cell}: loss {losses[row.id]:.3g} at the trigger")
    console.say(f"Wrote landscape.png and landscape.csv to {out}.")


@app.command()
def features(
    folder: options.ZooFolder = options.DEFAULT_ZOO,
    out: OutFolder = None,
    dataset: options.OnlyDataset = None,
    trigger: options.OnlyTrigger = None,
) -> None:
    """Draw a t-SNE map of the meta classifier's features, coloured by intensity.

    Example: heron-bench analyze features --trigger word
    """
    from heron_bench.cli import console
    from heron_bench.studies.feature_map import write_feature_map
    from heron_bench.studies.selection import backdoored_test_models, narrowed
    from heron_bench.zoo.quality import model_rows
    from heron_bench.zoo.store import Store

    store = Store(folder)
    manifest = store.manifest()
    rows = model_rows(store, manifest)
    backdoored_models = narrowed(backdoored_test_models(rows), dataset=dataset, trigger=trigger)
    out = out or Path("analysis") / manifest.benchmark
    with console.err.status("Mapping the models"):
        count = write_feature_map(store, rows, backdoored_models, out)
    console.say(f"Wrote features.png and features.csv, of {count} models, to {out}.")
