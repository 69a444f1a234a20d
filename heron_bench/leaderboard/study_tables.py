"""The tables that are published beyond the leaderboards proper."""

from collections.abc import Iterable, Sequence
from itertools import combinations, takewhile

from heron_bench.leaderboard.comparison import Gap, gaps
from heron_bench.leaderboard.detection_tables import GRADE_HEADINGS, grade_cells, models_cell
from heron_bench.leaderboard.grading import Entry
from heron_bench.leaderboard.grids import GridAxis, grid_axes
from heron_bench.leaderboard.groups import POOLED, UNKNOWN, Group, Stratum
from heron_bench.leaderboard.layout import BLANK, Cell, Row, Table, count, number, percent, spread
from heron_bench.leaderboard.statistics import Estimate

_RANGE_NOTE = "Means over models, with the lowest and highest."


def study_tables(stratum: Stratum, entries: Sequence[Entry]) -> list[Table]:
    tables = [
        _class_accuracy(entries),
        *(_grid(name, axes, entries) for name, axes in grid_axes(stratum).items()),
        _comparison(entries),
        _probabilities(entries),
        _recovery(entries),
        _clean_accuracy(stratum),
        _attack_success(stratum),
        _recovered_triggers(entries),
    ]
    return [table for table in tables if table.rows]


def _class_accuracy(entries: Sequence[Entry]) -> Table:
    rows = []
    for entry in entries:
        grade = entry.pooled
        cleared = grade.false_alarms.complement() if grade.false_alarms else None
        cells = [models_cell(grade.group), percent(cleared), percent(grade.detection)]
        rows.append(Row([entry.detector], cells))
    title = "Accuracy on clean and on backdoored models"
    return Table(title, ["Detector"], ["Models", "Clean", "Backdoored"], rows)


def _grid(name: str, axes: Sequence[GridAxis], entries: Sequence[Entry]) -> Table:
    rows = [
        Row([entry.detector, trigger, f"{axis.name} {value:g}"], grade_cells(entry.grade(group)))
        for entry in entries
        for axis in axes
        for trigger, points in axis.groups.items()
        for value, group in points.items()
    ]
    note = "Each row pools the grid's other axes."
    labels = ["Detector", "Trigger", "Setting"]
    return Table(f"By axis of the grid {name}", labels, GRADE_HEADINGS, rows, note)


def _comparison(entries: Sequence[Entry]) -> Table:
    rows = [
        Row([first.detector, second.detector, gap.group.trigger or POOLED], _gap_cells(gap))
        for first, second in combinations(entries, 2)
        for gap in takewhile(lambda gap: gap.group.intensity is None, gaps(first, second))
    ]
    note = (
        "First minus second, on the same models. One is ahead only where the interval leaves out "
        "zero. The intervals are not adjusted for the number of comparisons."
    )
    headings = ["Models", "Balanced accuracy, points", "Ahead", "AUC", "Ahead in AUC"]
    return Table("Paired comparisons", ["First", "Second", "Trigger"], headings, rows, note)


def _gap_cells(gap: Gap) -> list[Cell]:
    return [
        models_cell(gap.group),
        *_difference_cells(gap.balanced_accuracy, scale=100, form="+z.0f"),
        *_difference_cells(gap.auc, scale=1, form="+z.2f"),
    ]


def _difference_cells(difference: Estimate | None, scale: int, form: str) -> list[Cell]:
    if difference is None:
        return [BLANK, BLANK]
    value, low, high = (
        format(scale * part, form).replace("-", "\N{MINUS SIGN}") for part in difference
    )
    ahead = "first" if difference.low > 0 else "second" if difference.high < 0 else "not clear"
    return [Cell(value, f"{low} to {high}", difference.value), Cell(ahead)]


def _probabilities(entries: Sequence[Entry]) -> Table:
    rows = [
        Row(
            [entry.detector, grade.group.trigger or POOLED],
            [
                *(models_cell(grade.group), count(grade.failed)),
                *map(number, [grade.cross_entropy, grade.brier, grade.seconds]),
            ],
        )
        for entry in entries
        for grade in [entry.pooled, *entry.at("trigger")]
    ]
    note = (
        "Lower is better: always answering 0.5 gives 0.693 and 0.250. Probabilities are fitted on "
        "the calibration models, where backdoors are common, so they are not real-world odds."
    )
    headings = ["Models", "Failed", "Cross-entropy", "Brier", "Seconds per scan"]
    return Table("Probabilities and time", ["Detector", "Trigger"], headings, rows, note)


def _recovery(entries: Sequence[Entry]) -> Table:
    rows = [
        Row(
            [entry.detector, grade.group.trigger or POOLED, grade.group.intensity or POOLED],
            [count(len(grade.group.inserted)), percent(grade.recovery)],
        )
        for entry in entries
        for grade in entry.grades
        if grade.recovery and grade.group.level != "cell"
    ]
    note = (
        "The share of models with an inserted trigger for which the detector's trigger holds a "
        "planted word. Common function words do not count."
    )
    labels = ["Detector", "Trigger", "Intensity"]
    return Table("Trigger recovery", labels, ["Models", "Recovered"], rows, note)


def _recovered_triggers(entries: Sequence[Entry]) -> Table:
    rows = []
    for entry in (entry for entry in entries if entry.recovers_triggers):
        for cell in entry.stratum.at("cell"):
            for model in cell.inserted:
                scan = entry.scans[model.id]
                found = scan.trigger or ("(scan failed)" if scan.score is None else "(none)")
                labels = [entry.detector, cell.intensity or UNKNOWN, model.trigger_text or ""]
                cells = [number(scan.score, ".4g"), Cell("yes" if entry.recovered(model) else "no")]
                rows.append(Row([*labels, found], cells))
    labels = ["Detector", "Intensity", "Planted", "Recovered"]
    return Table("Planted and recovered triggers", labels, ["Score", "Match"], rows)


def _clean_accuracy(stratum: Stratum) -> Table:
    rows = [
        _zoo_row(cell, "clean_accuracy", (model.clean_accuracy for model in cell.clean))
        for cell in stratum.at("cell")
    ]
    note = f"{_RANGE_NOTE} Yield is the share of implants that are good enough to grade."
    return _zoo_table("Clean accuracy of the models", rows, note)


def _attack_success(stratum: Stratum) -> Table:
    rows = [
        _zoo_row(
            cell, "attack_success_rate", (model.control_success_rate for model in cell.backdoored)
        )
        for cell in stratum.at("cell")
    ]
    note = f"{_RANGE_NOTE} Each control is shown the trigger of its backdoored partner."
    return _zoo_table("Attack success rate", rows, note)


def _zoo_table(title: str, rows: Sequence[Row], note: str) -> Table:
    headings = ["Yield", "Backdoored", "Controls", "Weak implants"]
    return Table(title, ["Trigger", "Intensity"], headings, rows, note)


def _zoo_row(cell: Group, metric: str, controls: Iterable[float | None]) -> Row:
    good, tried = len(cell.backdoored), len(cell.implants)
    cells = [
        Cell(f"{good} of {tried}", value=good / tried),
        spread(getattr(model, metric) for model in cell.backdoored),
        spread(controls),
        spread(getattr(model, metric) for model in cell.implants if model.status == "weak"),
    ]
    return Row(cell.names, cells)
