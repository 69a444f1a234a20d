"""A study's folder of results."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from heron_bench import __version__
from heron_bench.detectors.loading import Detector
from heron_bench.leaderboard.layout import Picture, Report, Section
from heron_bench.leaderboard.markdown import render_markdown
from heron_bench.leaderboard.plotting import figure_bytes
from heron_bench.leaderboard.public_names import public_detectors, victim_names
from heron_bench.leaderboard.receipts import OutputFolder
from heron_bench.spreadsheets import spreadsheet_csv
from heron_bench.studies.persistence import figures, findings
from heron_bench.studies.persistence.detection import unflagged
from heron_bench.studies.persistence.metrics import MetricsTable
from heron_bench.studies.persistence.planning import Ground, Plan

FORMAT_VERSION = 1


class ResultsFolder:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._plan = OutputFolder(folder, "persist-receipt.json"), plan
        self._metrics = MetricsTable(plan)
        self._victims = victim_names(plan.zoo)
        self._grounds = [
            replace(ground, victim=self._victims[ground.victim]) for ground in plan.grounds.values()
        ]
        self._detector_names: dict[str, str] = {}
        self._files: dict[str, bytes] = {}
        self._pictures: list[Picture] = []

    def begin(self, detectors: Sequence[Detector], threshold: str) -> None:
        """Write the settings, and clear what an earlier study would leave at odds with them."""
        self._folder.check(self._file_names(with_detection=bool(detectors)))
        identities = public_detectors([detector.identity for detector in detectors])
        self._detector_names = {name: identity.name for name, identity in identities.items()}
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
                for ground in self._grounds
            ],
            "detectors": [identity.model_dump() for identity in identities.values()],
            "threshold": threshold,
            "versions": {"heron-bench": __version__}
            | {name: metadata.version(name) for name in ("torch", "transformers")},
        }
        self._files = {"settings.json": f"{json.dumps(settings, indent=2)}\n".encode()}
        self.write_metrics()

    def write_metrics(self) -> pd.DataFrame:
        """Write the rows that are complete by now."""
        metrics = self._metrics.refreshed()
        self._files["metrics.csv"] = spreadsheet_csv(self._public(metrics)).encode()
        self._folder.write(self._files)
        return metrics

    def finish(self, metrics: pd.DataFrame, verdicts: pd.DataFrame | None) -> Report:
        if verdicts is not None:
            verdicts = self._public(verdicts)
            verdicts["detector"] = verdicts.detector.map(self._detector_names)
            self._files["detection.csv"] = spreadsheet_csv(verdicts).encode()
            self._files["unflagged.csv"] = spreadsheet_csv(unflagged(verdicts)).encode()
        metrics = self._public(metrics)
        sections = [self._section(ground, metrics, verdicts) for ground in self._grounds]
        report = Report(f"Persistence: {self._plan.manifest.benchmark}", sections, [])
        self._files["summary.md"] = render_markdown(report).encode()
        self._folder.write(self._files)
        return report

    def _file_names(self, with_detection: bool) -> list[str]:
        """All that the study may write."""
        implants = pd.DataFrame([dict(point.implant) for point in self._plan.points])
        pages = sum(figures.page_count(_on(g, self._public(implants))) for g in self._grounds)
        names, kinds = ["settings.json", "metrics.csv", "summary.md"], ["persistence"]
        if with_detection:
            names += ["detection.csv", "unflagged.csv"]
            kinds.append("detection")
        return names + [_figure_path(kind, page + 1) for kind in kinds for page in range(pages)]

    def _public(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(victim=table.victim.map(self._victims))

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
            path = _figure_path(kind, number)
            picture = Picture(path, title, ground.caveat, figure_bytes(figure))
            self._files[path] = picture.png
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


def _figure_path(kind: str, number: int) -> str:
    return f"figures/{kind}_curve.png" if number == 1 else f"figures/{kind}_curve_{number}.png"


def _on(ground: Ground, table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.victim == ground.victim) & (table.dataset == ground.dataset)]
