"""A t-SNE map of the meta classifier's features, which shows how far intensities drift apart."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import scale

from heron_bench.config.detectors import DetectorSpec
from heron_bench.detectors.loading import load_detector
from heron_bench.detectors.meta import weight_statistics
from heron_bench.errors import InputError
from heron_bench.leaderboard.plotting import drawable, figure_bytes, new_figure, series_style, tidy
from heron_bench.leaderboard.public_names import victim_names
from heron_bench.leaderboard.receipts import OutputFolder
from heron_bench.scoring.ledger import Ledger, fields
from heron_bench.scoring.records import ScanRecord, Shelf
from heron_bench.spreadsheets import spreadsheet_csv
from heron_bench.zoo.rows import ModelRow
from heron_bench.zoo.store import Zoo

_FEWEST_MODELS = 4
_PERPLEXITY = 30


def write_feature_map(
    zoo: Zoo, rows: Sequence[ModelRow], implants: Sequence[ModelRow], out: Path
) -> int:
    """Map `implants`, their controls and their calibration models. Returns how many there were."""
    groups = {(row.victim, row.dataset) for row in implants}
    # A control is drawn in its partner's colour.
    series = {model: row.intensity for row in implants for model in (row.id, row.control)}
    for row in rows:
        if (
            row.split == "calibration"
            and row.status == "ok"
            and (row.victim, row.dataset) in groups
        ):
            series[row.id] = "calibration"
    shelf = Shelf.of(zoo, load_detector(DetectorSpec(name="meta")))
    ledgers = [Ledger(shelf, field) for field in fields(zoo, zoo.manifest(), list(rows))]
    scans = {model: scan for ledger in ledgers for model, scan in ledger.scans.items()}
    table = pd.concat(
        _embed(zoo, scans, [r for r in rows if r.id in series and (r.victim, r.dataset) == group])
        for group in sorted(groups)
    )
    table.insert(3, "intensity", table.model.map(series))
    table["victim"] = table.victim.map(victim_names(zoo))
    files = {
        "features.csv": spreadsheet_csv(table).encode(),
        "features.png": figure_bytes(_draw(table)),
    }
    OutputFolder(out, "features-receipt.json").write(files)
    return len(table)


def _features(zoo: Zoo, model: str, record: ScanRecord | None) -> list[float]:
    if record and record.features:
        return record.features
    from heron_bench.models.loading import load_classifier

    return weight_statistics(load_classifier(zoo.weights(model)))


def _embed(zoo: Zoo, scans: dict[str, ScanRecord], rows: list[ModelRow]) -> pd.DataFrame:
    if len(rows) < _FEWEST_MODELS:
        raise InputError(
            f"A map needs {_FEWEST_MODELS} models, and {rows[0].dataset} has {len(rows)}. "
            "Raise replicates, and build the zoo again."
        )
    # Unscaled, the few statistics with the widest range would decide the whole map.
    features = scale(np.array([_features(zoo, row.id, scans.get(row.id)) for row in rows]))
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
            implants, clean = points[points.backdoored], points[~points.backdoored]
            legend[drawable(str(name))] = axes.scatter(
                implants.x, implants.y, 28, colour, marker=marker
            )
            axes.scatter(clean.x, clean.y, 28, marker=marker, facecolors="none", edgecolors=colour)
        axes.set_title(f"{drawable(str(dataset))}\n{drawable(str(victim))}", size=9)
        tidy(axes)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False, fontsize=8)
    figure.supxlabel("t-SNE of weight statistics. Filled: backdoored. Hollow: clean.", size=9)
    return figure
