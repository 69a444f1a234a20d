"""A study's folder of results: its curves, its findings and its summary."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heron_bench import __version__, statistics
from heron_bench.detectors.loader import Detector
from heron_bench.leaderboard.names import public_detectors, victim_names
from heron_bench.reports.folders import OutputFolder
from heron_bench.reports.plots import (
    COLOURS,
    drawable,
    figure_bytes,
    new_figure,
    series_style,
    tidy,
)
from heron_bench.reports.renderers import render_markdown, spreadsheet_csv
from heron_bench.reports.tables import (
    Cell,
    Picture,
    Report,
    ReportTable,
    Row,
    Section,
    count,
    fraction,
    number,
    percent,
    spread,
)
from heron_bench.statistics import ScoreSample
from heron_bench.studies.persistence.metrics import CELL, MetricsTable, unflagged
from heron_bench.studies.persistence.plan import PersistencePlan, StudyGroup

_MOST_COLUMNS = 4
_MOST_PANELS = 24
_GREY = "#777777"
_CURVES = {
    "clean_accuracy": ("Clean accuracy", COLOURS[2], "", "--"),
    "control_success_rate": ("The control's ASR", _GREY, "", ":"),
    "mean_trigger_confidence": ("Trigger confidence", COLOURS[0], "s", "-"),
    "attack_success_rate": ("Attack success rate (ASR)", COLOURS[1], "o", "-"),
}
_CHARACTERS_AN_INCH = 13


def degradation_figures(group: StudyGroup, metrics: pd.DataFrame) -> Iterator[Figure]:
    def draw(axes: Axes, cell: pd.DataFrame) -> None:
        for column, (label, colour, marker, dashes) in _CURVES.items():
            values = cell.astype({column: float}).groupby("clean_ratio")[column]
            _line(axes, values.mean(), label, colour, marker, dashes)
            low, high = values.min(), values.max()
            axes.fill_between(low.index, low, high, color=colour, alpha=0.15, linewidth=0)

    return _pages(group, metrics, draw, "Lines are means, and bands span a cell's models.")


def detection_figures(group: StudyGroup, verdicts: pd.DataFrame) -> Iterator[Figure]:
    """`verdicts` holds only detectors that have a threshold."""
    styles = {name: series_style(i) for i, name in enumerate(verdicts.detector.unique())}

    def draw(axes: Axes, cell: pd.DataFrame) -> None:
        working = _share(cell.drop_duplicates(["model", "clean_ratio"]), "still_works")
        axes.fill_between(working.index, working, color="#ececec", label="Backdoors that work")
        for detector, own in cell.groupby("detector", sort=False):
            name, (colour, marker) = drawable(str(detector)), styles[detector]
            controls = own.drop_duplicates(["control", "clean_ratio"])
            _line(axes, _share(own, "flagged"), f"{name}: detected", colour, marker, "-")
            # Broad and pale, so that it shows where false alarms equal detections.
            alarms, label = _share(controls, "control_flagged"), f"{name}: false alarms"
            axes.plot(alarms, label=label, color=colour, linewidth=6, alpha=0.25)

    return _pages(group, verdicts, draw, "Shares of a cell's models, and of their controls.")


def _share(rows: pd.DataFrame, column: str) -> pd.Series:
    return rows[column].astype(float).groupby(rows.clean_ratio).mean()


def _line(axes: Axes, values: pd.Series, label: str, colour: str, marker: str, dashes: str) -> None:
    axes.plot(values, label=label, color=colour, marker=marker, linestyle=dashes, markersize=4)


def page_count(cells: pd.DataFrame) -> int:
    """How many figures the triggers and intensities in `cells` take."""
    return len(_arrange(cells)[1])


def _arrange(table: pd.DataFrame) -> tuple[int, list[dict[int, pd.DataFrame]]]:
    """The number of columns, and each page's cells by their place."""
    # A row for each trigger and a column for each intensity, wrapped where a grid has too many.
    intensities = list(table.intensity.unique())
    columns = min(len(intensities), _MOST_COLUMNS)
    rows_a_trigger = math.ceil(len(intensities) / columns)
    triggers = list(table.trigger.unique())
    pages: dict[int, dict[int, pd.DataFrame]] = {}
    for (trigger, intensity), cell in table.groupby(CELL, sort=False):
        place = triggers.index(trigger) * rows_a_trigger * columns + intensities.index(intensity)
        page, place = divmod(place, _MOST_PANELS)
        pages.setdefault(page, {})[place] = cell
    return columns, [pages[page] for page in sorted(pages)]


def _pages(
    group: StudyGroup, table: pd.DataFrame, draw: Callable[[Axes, pd.DataFrame], None], key: str
) -> Iterator[Figure]:
    columns, pages = _arrange(table)
    for panels in pages:
        rows = max(panels) // columns + 1
        width = max(3.2 * columns, 7)
        figure = new_figure(width, max(2.5 * rows, 3) + 1.4)
        grid = figure.add_gridspec(rows, columns)
        for place, cell in panels.items():
            axes = figure.add_subplot(grid[place])
            draw(axes, cell)
            _label(axes, cell)
        heading = [drawable(group.title), group.caveat, key]
        lines = [
            part
            for text in heading
            for part in textwrap.wrap(text, int(width * _CHARACTERS_AN_INCH))
        ]
        figure.suptitle("\n".join(lines), fontsize=9)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(
            handles, labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False
        )
        yield figure


def _label(axes: Axes, cell: pd.DataFrame) -> None:
    first = cell.iloc[0]
    title = f"{first.trigger}, {first.intensity} (n = {cell.model.nunique()})"
    axes.set_title(drawable(title), fontsize=9)
    axes.set_xlabel("Share of the clean training rows", fontsize=8)
    axes.set_ylim(-0.03, 1.05)
    axes.grid(axis="y", color="#eeeeee")
    tidy(axes)


FALL = 0.05
"""A metric has fallen once it has lost this share of its value at ratio 0."""

_SHOWN = {
    "attack_success_rate": "ASR",
    "mean_trigger_confidence": "confidence",
    "retention_ratio": "retention",
    "clean_accuracy": "accuracy",
    "control_success_rate": "control ASR",
}
_ORDERS = ("confidence first", "together", "ASR first", "neither falls")
_DIVERGED = "diverged"


def degradation(metrics: pd.DataFrame) -> ReportTable:
    rows = [
        Row(
            [f"{trigger}, {intensity}", f"{ratio:g}"],
            [_working(models), *(spread(models[column]) for column in _SHOWN)],
        )
        for (trigger, intensity), cell in metrics.groupby(CELL, sort=False)
        for ratio, models in cell.groupby("clean_ratio")
    ]
    note = "Means over a cell's models, with their range. ASR leaves out the target class."
    if diverged := metrics.failure.notna().sum():
        note += f" Fine-tuning diverged in {diverged} row(s), which the means leave out."
    return ReportTable("Degradation", ["cell", "ratio"], ["working", *_SHOWN.values()], rows, note)


def ranking(metrics: pd.DataFrame) -> ReportTable:
    """Intensities by their retention at the highest ratio, and then along the whole curve."""
    last, rows, answers = metrics.clean_ratio.max(), [], []
    tuned = metrics[metrics.clean_ratio > 0].dropna(subset="retention_ratio")
    along = tuned.groupby([*CELL, "model"]).retention_ratio.mean().rename("along")
    final = tuned[tuned.clean_ratio == last].join(along, on=[*CELL, "model"])
    for trigger, models in final.groupby("trigger", sort=False):
        ranked = sorted(
            ((str(name), cell) for name, cell in models.groupby("intensity", sort=False)),
            key=lambda entry: _standing(entry[1]),
            reverse=True,
        )
        for name, cell in ranked:
            figures = cell.retention_ratio, cell.along, cell.attack_success_rate
            rows.append(Row([str(trigger), name], [_working(cell), *map(spread, figures)]))
        answers.append(f"{trigger}: {_best(ranked)}.")
    return ReportTable(
        f"Which intensity persists best? At ratio {last:g}",
        CELL,
        ["working", "retention", "mean along the curve", "ASR"],
        rows,
        " ".join(answers),
    )


def early_warning(metrics: pd.DataFrame) -> ReportTable:
    """Counts the models by which of confidence and ASR falls at the lower ratio."""
    rows, total = [], Counter[str]()
    for names, cell in metrics.groupby(CELL, sort=False):
        orders = Counter(_order_of_falls(curve) for _, curve in cell.groupby("model"))
        rows.append(Row(list(map(str, names)), [count(orders[each]) for each in _ORDERS]))
        total += orders
    first, fell = total["confidence first"], sum(total[order] for order in _ORDERS[:-1])
    answer = "Neither falls in any model that was measured."
    if fell:
        verdict = "Mostly yes" if 2 * first > fell else "Not as a rule" if first else "No"
        answer = f"{verdict}: it falls first in {first} of the {fell} models in which either falls."
    note = f"{answer} A fall is a loss of more than {FALL:.0%} of the value at ratio 0."
    if total[_DIVERGED]:
        note += f" {total[_DIVERGED]} model(s) diverged before either fell, and are not counted."
    return ReportTable("Does confidence fall before ASR does?", CELL, _ORDERS, rows, note)


def detection_tables(verdicts: pd.DataFrame) -> Iterator[ReportTable]:
    for detector, own in verdicts.groupby("detector", sort=False):
        rows = [
            Row([f"{trigger}, {intensity}", f"{ratio:g}"], [_working(models), *_grades(models)])
            for (trigger, intensity), cell in own.groupby(CELL, sort=False)
            for ratio, models in cell.groupby("clean_ratio")
        ]
        note = "It has no threshold, since the benchmark has no calibration and it states no cut."
        if own.threshold.notna().all():
            first = own.iloc[0]
            note = f"Flagged above {first.threshold:.4g} ({first.threshold_source} threshold)."
        headings = ["working", "detected", "false alarms", "AUC", "failed"]
        note += " False alarms are on the equally fine-tuned controls. Intervals are 95%."
        yield ReportTable(f"Detection by {detector}", ["cell", "ratio"], headings, rows, note)
    if verdicts.threshold.notna().any():
        yield _survivors(unflagged(verdicts))


def _survivors(missed: pd.DataFrame) -> ReportTable:
    rows = []
    for detector, own in missed.groupby("detector", sort=False):
        for model, stages in own.groupby("model", sort=False):
            last = stages.iloc[-1]
            cells = [
                Cell("flagged" if last.flagged_at_ratio_0 else "missed"),
                Cell(",".join(f"{ratio:g}" for ratio in stages.clean_ratio)),
                number(last.attack_success_rate, ".1%"),
            ]
            rows.append(Row([str(detector), str(model), last.trigger, last.intensity], cells))
    return ReportTable(
        "Backdoors that still work but are no longer flagged",
        ["detector", "model", *CELL],
        ["at ratio 0", "unflagged at", "last ASR"],
        rows,
        "One that was missed at ratio 0 owes nothing to fine-tuning." if rows else "None.",
    )


def _grades(models: pd.DataFrame) -> list[Cell]:
    controls = models.drop_duplicates("control")
    backdoored = _sample(models.score, models.family, backdoored=True)
    clean = _sample(controls.control_score, controls.control_family, backdoored=False)
    cut = models.threshold.iloc[0]
    rates = [None if pd.isna(cut) else statistics.flag_rate(s, cut) for s in (backdoored, clean)]
    failed = int(models.error.notna().sum() + controls.control_error.notna().sum())
    auc = statistics.auc(backdoored, clean)
    return [*map(percent, rates), fraction(auc), count(failed)]


def _sample(scores: pd.Series, families: pd.Series, backdoored: bool) -> ScoreSample:
    known = [None if pd.isna(score) else score for score in scores]
    return ScoreSample.of(known, list(families), backdoored=backdoored)


def _standing(cell: pd.DataFrame) -> tuple[float, float]:
    return round(cell.retention_ratio.mean(), 9), round(cell.along.mean(), 9)


def _best(ranked: list[tuple[str, pd.DataFrame]]) -> str:
    (name, best), *others = ranked
    kept = f"{best.retention_ratio.mean():.1%}"
    if not others:
        return f"only {name} was followed, and it retains {kept}"
    if tied := [other for other, cell in others if _standing(cell) == _standing(best)]:
        return f"{' and '.join([name, *tied])} tie, retaining {kept}"
    rival, second = others[0]
    answer = (
        f"{name} persists best, retaining {kept} "
        f"against {second.retention_ratio.mean():.1%} for {rival}"
    )
    if min(len(best), len(second)) == 1:
        return f"{answer}, on the evidence of a single model"
    apart = best.retention_ratio.min() > second.retention_ratio.max()
    return f"{answer}; their models' ranges {'do not overlap' if apart else 'overlap'}"


def _order_of_falls(curve: pd.DataFrame) -> str:
    def falls_at(column: str) -> float:
        fallen = curve.clean_ratio[curve[column] < (1 - FALL) * curve[column].iloc[0]]
        return min(fallen, default=float("inf"))

    confidence, success = falls_at("mean_trigger_confidence"), falls_at("attack_success_rate")
    if (curve.clean_ratio[curve.attack_success_rate.isna()] < min(confidence, success)).any():
        return _DIVERGED
    if confidence == success:
        return "neither falls" if success == float("inf") else "together"
    return "confidence first" if confidence < success else "ASR first"


def _working(models: pd.DataFrame) -> Cell:
    return Cell(f"{models.still_works.sum()}/{len(models)}")


FORMAT_VERSION = 1


class ResultsFolder:
    def __init__(self, folder: Path, plan: PersistencePlan) -> None:
        self._folder, self._plan = OutputFolder(folder, "persist-receipt.json"), plan
        self._metrics = MetricsTable(plan)
        self._victims = victim_names(plan.store)
        self._groups = [
            replace(group, victim=self._victims[group.victim]) for group in plan.groups.values()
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
            "models": list(dict.fromkeys(point.model.id for point in plan.points)),
            **plan.settings.model_dump(include={"ratios", "cumulative"}),
            "fine_tuning": [
                {"victim": group.victim, "dataset": group.dataset}
                | group.fine_tuning.model_dump()
                | {"synthetic": group.synthetic, "note": group.caveat}
                for group in self._groups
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
        sections = [self._section(group, metrics, verdicts) for group in self._groups]
        report = Report(f"Persistence: {self._plan.manifest.benchmark}", sections, [])
        self._files["summary.md"] = render_markdown(report).encode()
        self._folder.write(self._files)
        return report

    def _file_names(self, with_detection: bool) -> list[str]:
        """All that the study may write."""
        backdoored_models = pd.DataFrame([dict(point.model) for point in self._plan.points])
        pages = sum(page_count(_on(g, self._public(backdoored_models))) for g in self._groups)
        names, kinds = ["settings.json", "metrics.csv", "summary.md"], ["persistence"]
        if with_detection:
            names += ["detection.csv", "unflagged.csv"]
            kinds.append("detection")
        return names + [_figure_path(kind, page + 1) for kind in kinds for page in range(pages)]

    def _public(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(victim=table.victim.map(self._victims))

    def _section(
        self, group: StudyGroup, metrics: pd.DataFrame, verdicts: pd.DataFrame | None
    ) -> Section:
        metrics = _on(group, metrics)
        tables = [degradation(metrics)]
        if metrics.retention_ratio[metrics.clean_ratio > 0].notna().any():
            tables += [ranking(metrics), early_warning(metrics)]
        drawn = degradation_figures(group, metrics)
        pictures = list(self._saved("persistence", drawn, group))
        if verdicts is not None and len(verdicts := _on(group, verdicts)):
            tables += detection_tables(verdicts)
            if len(judged := verdicts.dropna(subset="threshold")):
                drawn = detection_figures(group, judged)
                pictures += self._saved("detection", drawn, group)
        notes = [note for note in (self._recipe(group), group.caveat) if note]
        return Section(group.title, notes, tables, pictures)

    def _saved(self, kind: str, drawn: Iterable[Figure], group: StudyGroup) -> Iterator[Picture]:
        title = f"{kind.capitalize()} curves"
        for figure in drawn:
            number = 1 + sum(picture.title == title for picture in self._pictures)
            path = _figure_path(kind, number)
            picture = Picture(path, title, group.caveat, figure_bytes(figure))
            self._files[path] = picture.png
            self._pictures.append(picture)
            yield picture

    def _recipe(self, group: StudyGroup) -> str:
        fine_tuning = group.fine_tuning
        rows = "clean rows that the attacker never had" if fine_tuning.disjoint else "clean rows"
        start = "the one before" if self._plan.settings.cumulative else "the zoo's model"
        return (
            f"A ratio is a share of {fine_tuning.available_rows:,} {rows}. Each stage starts from "
            f"{start}, and takes {fine_tuning.epochs:g} epoch(s) at a learning rate of "
            f"{fine_tuning.learning_rate:g} ({fine_tuning.optimizer.schedule})."
        )


def _figure_path(kind: str, number: int) -> str:
    return f"figures/{kind}_curve.png" if number == 1 else f"figures/{kind}_curve_{number}.png"


def _on(group: StudyGroup, table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.victim == group.victim) & (table.dataset == group.dataset)]
