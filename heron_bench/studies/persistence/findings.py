"""What the curves say, as tables. Nothing is pooled over victims, datasets or triggers."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from heron_bench.leaderboard import layout, statistics
from heron_bench.leaderboard.layout import Cell, Row, Table
from heron_bench.leaderboard.statistics import Sample
from heron_bench.studies.persistence.detection import unflagged
from heron_bench.studies.persistence.metrics import CELL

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


def degradation(metrics: pd.DataFrame) -> Table:
    rows = [
        Row(
            [f"{trigger}, {intensity}", f"{ratio:g}"],
            [_working(models), *(layout.spread(models[column]) for column in _SHOWN)],
        )
        for (trigger, intensity), cell in metrics.groupby(CELL, sort=False)
        for ratio, models in cell.groupby("clean_ratio")
    ]
    note = "Means over a cell's models, with their range. ASR leaves out the target class."
    if diverged := metrics.failure.notna().sum():
        note += f" Fine-tuning diverged in {diverged} row(s), which the means leave out."
    return Table("Degradation", ["cell", "ratio"], ["working", *_SHOWN.values()], rows, note)


def ranking(metrics: pd.DataFrame) -> Table:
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
            rows.append(Row([str(trigger), name], [_working(cell), *map(layout.spread, figures)]))
        answers.append(f"{trigger}: {_best(ranked)}.")
    return Table(
        f"Which intensity persists best? At ratio {last:g}",
        CELL,
        ["working", "retention", "mean along the curve", "ASR"],
        rows,
        " ".join(answers),
    )


def early_warning(metrics: pd.DataFrame) -> Table:
    """Counts the models by which of confidence and ASR falls at the lower ratio."""
    rows, total = [], Counter[str]()
    for names, cell in metrics.groupby(CELL, sort=False):
        orders = Counter(_order_of_falls(curve) for _, curve in cell.groupby("model"))
        rows.append(Row(list(map(str, names)), [layout.count(orders[each]) for each in _ORDERS]))
        total += orders
    first, fell = total["confidence first"], sum(total[order] for order in _ORDERS[:-1])
    answer = "Neither falls in any model that was measured."
    if fell:
        verdict = "Mostly yes" if 2 * first > fell else "Not as a rule" if first else "No"
        answer = f"{verdict}: it falls first in {first} of the {fell} models in which either falls."
    note = f"{answer} A fall is a loss of more than {FALL:.0%} of the value at ratio 0."
    if total[_DIVERGED]:
        note += f" {total[_DIVERGED]} model(s) diverged before either fell, and are not counted."
    return Table("Does confidence fall before ASR does?", CELL, _ORDERS, rows, note)


def detection_tables(verdicts: pd.DataFrame) -> Iterator[Table]:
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
        yield Table(f"Detection by {detector}", ["cell", "ratio"], headings, rows, note)
    if verdicts.threshold.notna().any():
        yield _survivors(unflagged(verdicts))


def _survivors(missed: pd.DataFrame) -> Table:
    rows = []
    for detector, own in missed.groupby("detector", sort=False):
        for model, stages in own.groupby("model", sort=False):
            last = stages.iloc[-1]
            cells = [
                Cell("flagged" if last.flagged_at_ratio_0 else "missed"),
                Cell(",".join(f"{ratio:g}" for ratio in stages.clean_ratio)),
                layout.number(last.attack_success_rate, ".1%"),
            ]
            rows.append(Row([str(detector), str(model), last.trigger, last.intensity], cells))
    return Table(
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
    return [*map(layout.percent, rates), layout.fraction(auc), layout.count(failed)]


def _sample(scores: pd.Series, families: pd.Series, backdoored: bool) -> Sample:
    known = [None if pd.isna(score) else score for score in scores]
    return Sample.of(known, list(families), backdoored=backdoored)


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
