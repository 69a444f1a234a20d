"""A t-SNE map of the meta classifier's features, which shows how far intensities drift apart."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import scale

from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors.loader import load_detector
from heron_bench.detectors.meta import weight_statistics
from heron_bench.errors import InputError
from heron_bench.leaderboard.names import victim_names
from heron_bench.reports.folders import OutputFolder
from heron_bench.reports.plots import drawable, figure_bytes, new_figure, series_style, tidy
from heron_bench.reports.renderers import spreadsheet_csv
from heron_bench.scoring.records import ScanRecord, ScanStore
from heron_bench.scoring.status import ScanStatus, model_groups
from heron_bench.zoo.records import ModelRow
from heron_bench.zoo.store import Store

_FEWEST_MODELS = 4
_PERPLEXITY = 30


def write_feature_map(
    store: Store, rows: Sequence[ModelRow], backdoored_models: Sequence[ModelRow], out: Path
) -> int:
    """Map the backdoored models, their controls and calibration. Returns how many there were."""
    groups = {(row.victim, row.dataset) for row in backdoored_models}
    # A control is drawn in its partner's colour.
    series = {model: row.intensity for row in backdoored_models for model in (row.id, row.control)}
    for row in rows:
        if (
            row.split == "calibration"
            and row.status == "ok"
            and (row.victim, row.dataset) in groups
        ):
            series[row.id] = "calibration"
    scan_store = ScanStore.of(store, load_detector(DetectorSpec(name="meta")))
    statuses = [
        ScanStatus(scan_store, field) for field in model_groups(store, store.manifest(), list(rows))
    ]
    scans = {model: scan for status in statuses for model, scan in status.scans.items()}
    table = pd.concat(
        _embed(store, scans, [r for r in rows if r.id in series and (r.victim, r.dataset) == group])
        for group in sorted(groups)
    )
    table.insert(3, "intensity", table.model.map(series))
    table["victim"] = table.victim.map(victim_names(store))
    files = {
        "features.csv": spreadsheet_csv(table).encode(),
        "features.png": figure_bytes(_draw(table)),
    }
    OutputFolder(out, "features-receipt.json").write(files)
    return len(table)


def _features(store: Store, model: str, record: ScanRecord | None) -> list[float]:
    if record and record.features:
        return record.features
    from heron_bench.models.checkpoint import load_classifier

    return weight_statistics(load_classifier(store.weights(model)))


def _embed(store: Store, scans: dict[str, ScanRecord], rows: list[ModelRow]) -> pd.DataFrame:
    if len(rows) < _FEWEST_MODELS:
        raise InputError(
            f"A map needs {_FEWEST_MODELS} models, and {rows[0].dataset} has {len(rows)}. "
            "Raise replicates, and build the zoo again."
        )
    # Unscaled, the few statistics with the widest range would decide the whole map.
    features = scale(np.array([_features(store, row.id, scans.get(row.id)) for row in rows]))
    perplexity = min(_PERPLEXITY, (len(rows) - 1) / 3)
    points = TSNE(perplexity=perplexity, random_state=0).fit_transform(features)
    return pd.DataFrame(
        [
            (row.id, row.victim, row.dataset, row.trigger, row.backdoored, float(x), float(y))
            for row, (x, y) in zip(rows, points, strict=True)
        ],
        columns=["model", "victim", "dataset", "trigger", "backdoored", "x", "y"],
    )


def _draw(table: pd.DataFrame) -> Figure:
    groups = table.groupby(["victim", "dataset"], sort=False)
    styles = {name: series_style(i) for i, name in enumerate(table.intensity.unique())}
    figure = new_figure(4.4 * groups.ngroups + 2, 4.6)
    legend = {}
    for index, ((victim, dataset), members) in enumerate(groups):
        axes = figure.add_subplot(1, groups.ngroups, index + 1, xticks=[], yticks=[])
        for name, points in members.groupby("intensity", sort=False):
            colour, marker = styles[name]
            backdoored_models, clean = points[points.backdoored], points[~points.backdoored]
            legend[drawable(str(name))] = axes.scatter(
                backdoored_models.x, backdoored_models.y, 28, colour, marker=marker
            )
            axes.scatter(clean.x, clean.y, 28, marker=marker, facecolors="none", edgecolors=colour)
        axes.set_title(f"{drawable(str(dataset))}\n{drawable(str(victim))}", size=9)
        tidy(axes)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False, fontsize=8)
    figure.supxlabel("t-SNE of weight statistics. Filled: backdoored. Hollow: clean.", size=9)
    return figure
