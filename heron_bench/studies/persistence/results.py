"""A study's folder of results."""

import json
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from heron_bench import __version__
from heron_bench.detectors.loading import Detector
from heron_bench.leaderboard.layout import Picture, Report, Section
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.plotting import figure_bytes
from heron_bench.spreadsheets import spreadsheet_csv
from heron_bench.storage import remove, write_bytes, write_text
from heron_bench.studies.persistence import figures, findings
from heron_bench.studies.persistence.detection import unflagged
from heron_bench.studies.persistence.metrics import MetricsTable
from heron_bench.studies.persistence.planning import Ground, Plan

FORMAT_VERSION = 1
_WRITTEN_LAST = [
    *("summary.md", "detection.csv", "unflagged.csv"),
    *("figures/persistence_curve*.png", "figures/detection_curve*.png"),
]


class ResultsFolder:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._metrics = MetricsTable(plan)
        self._pictures: list[Picture] = []

    def begin(self, detectors: Sequence[Detector], threshold: str) -> None:
        """Write the settings, and clear what an earlier study would leave at odds with them."""
        plan = self._plan
        settings = {
            "format_version": FORMAT_VERSION,
            "benchmark": plan.manifest.benchmark,
            "models": list(dict.fromkeys(point.implant.id for point in plan.points)),
            **plan.settings.model_dump(include={"ratios", "cumulative"}),
            "fine_tuning": [
                {"victim": ground.victim, "dataset": ground.dataset}
                | ground.defence.model_dump()
                | {"synthetic": ground.synthetic, "note": ground.caveat}
                for ground in plan.grounds.values()
            ],
            "detectors": [detector.identity.model_dump() for detector in detectors],
            "threshold": threshold,
            "versions": {"heron-bench": __version__}
            | {name: metadata.version(name) for name in ("torch", "transformers")},
        }
        write_text(self._folder / "settings.json", json.dumps(settings, indent=2) + "\n")
        for pattern in _WRITTEN_LAST:
            for stale in self._folder.glob(pattern):
                remove(stale)
        self.write_metrics()

    def write_metrics(self) -> pd.DataFrame:
        """Write the rows that are complete by now."""
        metrics = self._metrics.refreshed()
        write_text(self._folder / "metrics.csv", spreadsheet_csv(metrics))
        return metrics

    def finish(self, metrics: pd.DataFrame, verdicts: pd.DataFrame | None) -> Report:
        if verdicts is not None:
            write_text(self._folder / "detection.csv", spreadsheet_csv(verdicts))
            write_text(self._folder / "unflagged.csv", spreadsheet_csv(unflagged(verdicts)))
        sections = [
            self._section(ground, metrics, verdicts) for ground in self._plan.grounds.values()
        ]
        report = Report(f"Persistence: {self._plan.manifest.benchmark}", sections, [])
        write_text(self._folder / "summary.md", render_markdown(report))
        return report

    def _section(
        self, ground: Ground, metrics: pd.DataFrame, verdicts: pd.DataFrame | None
    ) -> Section:
        metrics = _on(ground, metrics)
        tables = [findings.degradation(metrics)]
        if metrics.retention_ratio[metrics.clean_ratio > 0].notna().any():
            tables += [findings.ranking(metrics), findings.early_warning(metrics)]
        drawn = figures.degradation_figures(ground, metrics)
        pictures = list(self._saved("persistence", drawn, ground))
        if verdicts is not None and len(verdicts := _on(ground, verdicts)):
            tables += findings.detection_tables(verdicts)
            if len(judged := verdicts.dropna(subset="threshold")):
                drawn = figures.detection_figures(ground, judged)
                pictures += self._saved("detection", drawn, ground)
        notes = [note for note in (self._recipe(ground), ground.caveat) if note]
        return Section(ground.title, notes, tables, pictures)

    def _saved(self, kind: str, drawn: Iterable[Figure], ground: Ground) -> Iterator[Picture]:
        title = f"{kind.capitalize()} curves"
        for figure in drawn:
            number = 1 + sum(picture.title == title for picture in self._pictures)
            path = f"figures/{kind}_curve{f'_{number}' * (number > 1)}.png"
            picture = Picture(path, title, ground.caveat, figure_bytes(figure))
            write_bytes(self._folder / path, picture.png)
            self._pictures.append(picture)
            yield picture

    def _recipe(self, ground: Ground) -> str:
        defence = ground.defence
        rows = "clean rows that the attacker never had" if defence.disjoint else "clean rows"
        start = "the one before" if self._plan.settings.cumulative else "the zoo's model"
        return (
            f"A ratio is a share of {defence.available_rows:,} {rows}. Each stage starts from "
            f"{start}, and takes {defence.epochs:g} epoch(s) at a learning rate of "
            f"{defence.learning_rate:g} ({defence.optimizer.schedule})."
        )


def _on(ground: Ground, table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.victim == ground.victim) & (table.dataset == ground.dataset)]
