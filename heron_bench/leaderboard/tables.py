"""The tables of a leaderboard."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, takewhile

from heron_bench.leaderboard.comparison import Gap, gaps
from heron_bench.leaderboard.controls import NOTABLE_EXCESS, false_alarms_by_kind, harder_controls
from heron_bench.leaderboard.grading import Entry, Grade, Leaderboard
from heron_bench.leaderboard.groups import (
    POOLED,
    UNKNOWN,
    GradedGroup,
    GridAxis,
    Level,
    Subset,
    grid_axes,
)
from heron_bench.reports.tables import (
    BLANK,
    SYNTHETIC_CAVEAT,
    Cell,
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
from heron_bench.scoring.results import MergeNote, Mismatch, Study
from heron_bench.statistics import Estimate

GRADE_HEADINGS = ["Models", "Failed", "Detected", "False alarms", "Balanced accuracy", "AUC"]
LEVEL_HEADINGS: dict[Level, list[str]] = {
    "trigger": ["Trigger"],
    "intensity": ["Intensity"],
    "cell": ["Trigger", "Intensity"],
}
READING_NOTES = [
    "Model counts are backdoored + clean controls. Weak and failed backdoored models are left out. "
    "A failed scan is a wrong answer, and ranks worst in AUC.",
    "Ranges are 95% intervals over training runs. Detectors are not ranked: overlapping intervals "
    "show no clear order.",
]
SHARED_DATA_NOTE = (
    "The defender's data is shared: references and calibration models trained on the test models' "
    "own rows, as in TrojAI and the paper, which favours detectors that compare weights with "
    "references."
)
_RANGE_NOTE = "Means over models, with the lowest and highest."
_MISMATCH_NOTES: dict[Mismatch, str] = {
    "different": "Models whose weights do not agree with the published ones",
    "absent": "Published models that are absent from the zoo",
    "unscanned": "Models that agree, but are weak in the zoo and so were not scanned",
    "partner": "Models that agree, but are left out with their partners",
    "unpublished": "Models of the zoo that are absent from the published records",
}
_MOST_IDS = 12
_MOST_BRIEF_CELL_ROWS = 120


def detection_report(board: Leaderboard, brief: bool = False) -> Report:
    """A `brief` one leaves out a table of cells that would push the summary far off a screen."""
    sections = [_section(board, group, brief) for group in board.groups]
    study, notes = board.results.study, ["The zoo has no backdoored test models to grade."]
    if sections:
        notes = [*filter(None, [defender_data_note(study)]), *READING_NOTES]
        notes = [*merge_notes(study), *notes]
    return Report(f"Leaderboard: {study.benchmark}", sections, notes)


def defender_data_note(study: Study) -> str | None:
    return SHARED_DATA_NOTE if study.defender_data == "shared" else None


def merge_notes(study: Study) -> list[str]:
    """How added detectors came to stand beside published ones, and on which models."""
    notes = []
    for merge in study.merges:
        notes.append(
            f"Added from zoo {merge.zoo_digest} to the published scans of zoo "
            f"{merge.published_digest}: {_added(study, merge) or 'no detector'}. All detectors are "
            f"graded on the same models: {merge.test_models} of the {merge.published_test_models} "
            "published test models. Published detectors keep their published calibration. Added "
            "ones are calibrated on the calibration models that agree, if the zoo has any."
        )
        if merge.published_odd_controls:
            notes.append(
                f"Noisy and decoy controls are counted apart: {merge.odd_controls} of the "
                f"{merge.published_odd_controls} published ones are graded."
            )
        if merge.matched_by_checksum:
            notes.append(f"{merge.matched_by_checksum} models were matched by their checksums.")
        if merge.matched_by_metrics:
            notes.append(
                f"{merge.matched_by_metrics} models have no published checksum, and were matched "
                "on their id, their steps and their stored metrics, which may differ by a few "
                "test rows. That does not prove their weights equal."
            )
        for reason, ids in merge.mismatches.items():
            rest = ", and others that study.json lists" if len(ids) > _MOST_IDS else ""
            listed = ", ".join(ids[:_MOST_IDS])
            notes.append(f"{_MISMATCH_NOTES[reason]} ({len(ids)}): {listed}{rest}.")
        notes += filter(None, (_references_note(study, merge, *g) for g in merge.other_references))
    return notes


def _added(study: Study, merge: MergeNote) -> str:
    return ", ".join(each.name for each in study.detectors if each.added_from == merge.zoo_digest)


def _references_note(study: Study, merge: MergeNote, victim: str, dataset: str) -> str | None:
    if not ((victim, dataset) in merge.other_references and (added := _added(study, merge))):
        return None
    return (
        f"Warning: for {dataset} on {victim}, the reference models that {added} had differ from "
        "the published ones. A detector that uses references is not compared on equal terms."
    )


def models_cell(subset: Subset) -> Cell:
    backdoored, clean = len(subset.backdoored), len(subset.clean)
    left_out = len(subset.attempts) - backdoored
    detail = f"{left_out} left out" if left_out else ""
    return Cell(f"{backdoored} + {clean}", detail, backdoored + clean)


def _notes(board: Leaderboard, group: GradedGroup) -> list[str]:
    study, notes = board.results.study, []
    if group.dataset.synthetic:
        notes.append(SYNTHETIC_CAVEAT)
    if group.dataset.credit:
        notes.append(f"Data: {group.dataset.credit}")
    if any(model.control is None for model in group.pooled.backdoored):
        notes.append(
            "Models from outside are labelled as their supplier says, and have no matched "
            "controls: every cell of theirs is set against the same clean models."
        )
    for merge in study.merges:
        if warning := _references_note(study, merge, group.victim, group.dataset.name):
            notes.append(warning)
    used = {subset.trigger for subset in group.at("trigger")}
    notes += [
        f"The {trigger.name} trigger rewrites whole texts, so it has no text to vary between "
        "calibration and test: both use the same trigger."
        for trigger in study.triggers
        if trigger.rewrites and trigger.name in used
    ]
    entered = {entry.detector for entry in board.entries_on(group)}
    if absent := [detector.name for detector in study.detectors if detector.name not in entered]:
        notes.append(f"Not scanned by: {', '.join(absent)}.")
    elif not entered:
        notes.append("No detector has scanned these models.")
    return notes


def _section(board: Leaderboard, group: GradedGroup, brief: bool) -> Section:
    entries, notes, levels = board.entries_on(group), _notes(board, group), list(LEVEL_HEADINGS)
    if not entries:
        return Section(group.title, notes, [])
    if brief and (rows := len(entries) * len(group.at("cell"))) > _MOST_BRIEF_CELL_ROWS:
        levels.remove("cell")
        notes.append(
            f"The {rows} rows by cell are not shown here. They are in the files that "
            "`heron-bench leaderboard` writes."
        )
    tables = [*headline_tables(entries), *(_breakdown(entries, level) for level in levels)]
    return Section(group.title, notes, [*tables, _thresholds(entries)])


def headline_tables(entries: Sequence[Entry]) -> list[ReportTable]:
    """What a reader is shown first."""
    if entries and entries[0].group.odd_kinds:
        return [_summary(entries), false_alarms_by_kind(entries)]
    return [_summary(entries)] if entries else []


def grade_cells(grade: Grade) -> list[Cell]:
    return [
        models_cell(grade.subset),
        count(grade.failed),
        *map(percent, [grade.detection, grade.false_alarms, grade.balanced_accuracy]),
        fraction(grade.auc),
    ]


def worst_cell(entry: Entry) -> Grade | None:
    """By balanced accuracy, then AUC. Without controls, by detection."""

    def merit(grade: Grade) -> list[float]:
        estimates = (grade.balanced_accuracy, grade.auc, grade.detection)
        return [estimate.value for estimate in estimates if estimate]

    cells = [grade for grade in entry.at("cell") if merit(grade)]
    return min([grade for grade in cells if grade.auc] or cells, key=merit, default=None)


def _summary(entries: Sequence[Entry]) -> ReportTable:
    rows = []
    for entry in entries:
        rows.append(Row([entry.detector, "all cells"], grade_cells(entry.pooled)))
        if worst := worst_cell(entry):
            name = f"worst: {', '.join(worst.subset.names)}"
            rows.append(Row([entry.detector, name], grade_cells(worst)))
        for kind, alarms in harder_controls(entry).items():
            models = Cell(f"0 + {alarms.models}", value=alarms.models)
            cells = [models, count(alarms.failed), BLANK, percent(alarms.rate), BLANK, BLANK]
            rows.append(Row([entry.detector, f"{kind} controls"], cells))
    note = (
        "The worst cell has the lowest balanced accuracy, then the lowest AUC. The worst of many "
        "small cells is biased low."
    )
    if entries[0].group.odd_kinds:
        note += (
            " Cells are graded on clean controls. Another kind has a row if its false alarms are "
            f"at least {100 * NOTABLE_EXCESS:.0f} points higher."
        )
    return ReportTable("Whole dataset", ["Detector", "Cells"], GRADE_HEADINGS, rows, note)


def _breakdown(entries: Sequence[Entry], level: Level) -> ReportTable:
    rows = [
        Row([entry.detector, *grade.subset.names], grade_cells(grade))
        for entry in entries
        for grade in entry.at(level)
    ]
    note = ""
    if level != "cell" and entries[0].group.lacks_cells:
        note = "Not every trigger was run at every intensity, so the rows pool different cells."
    labels = ["Detector", *LEVEL_HEADINGS[level]]
    return ReportTable(f"By {level}", labels, GRADE_HEADINGS, rows, note)


def _thresholds(entries: Sequence[Entry]) -> ReportTable:
    rows = []
    for entry in entries:
        calibration = entry.calibration
        cells = [
            number(calibration.threshold, ".4g"),
            Cell(calibration.source),
            Cell(f"{calibration.backdoored} + {calibration.clean}", value=calibration.clean),
            count(calibration.failed),
        ]
        rows.append(Row([entry.detector], cells))
    note = "A model is flagged when its score is above the threshold."
    if calibrated := [e.calibration for e in entries if e.calibration.source == "calibration"]:
        fewest = min(calibrated, key=lambda calibration: calibration.clean)
        note += (
            f" With {fewest.clean} clean calibration models, expect about "
            f"{fewest.expected_false_alarms:.0%} false alarms on similar models."
        )
    if any(entry.calibration.source == "none" for entry in entries):
        note += " A detector with no threshold has an AUC but no rates."
    headings = ["Threshold", "Source", "Calibration models", "Failed"]
    return ReportTable("Thresholds", ["Detector"], headings, rows, note)


def study_tables(group: GradedGroup, entries: Sequence[Entry]) -> list[ReportTable]:
    tables = [
        _class_accuracy(entries),
        *(_grid(name, axes, entries) for name, axes in grid_axes(group).items()),
        _comparison(entries),
        _probabilities(entries),
        _recovery(entries),
        _clean_accuracy(group),
        _attack_success(group),
        _recovered_triggers(entries),
    ]
    return [table for table in tables if table.rows]


def _class_accuracy(entries: Sequence[Entry]) -> ReportTable:
    rows = []
    for entry in entries:
        grade = entry.pooled
        cleared = grade.false_alarms.complement() if grade.false_alarms else None
        cells = [models_cell(grade.subset), percent(cleared), percent(grade.detection)]
        rows.append(Row([entry.detector], cells))
    title = "Accuracy on clean and on backdoored models"
    return ReportTable(title, ["Detector"], ["Models", "Clean", "Backdoored"], rows)


def _grid(name: str, axes: Sequence[GridAxis], entries: Sequence[Entry]) -> ReportTable:
    rows = [
        Row([entry.detector, trigger, f"{axis.name} {value:g}"], grade_cells(entry.grade(subset)))
        for entry in entries
        for axis in axes
        for trigger, points in axis.subsets.items()
        for value, subset in points.items()
    ]
    note = "Each row pools the grid's other axes."
    labels = ["Detector", "Trigger", "Setting"]
    return ReportTable(f"By axis of the grid {name}", labels, GRADE_HEADINGS, rows, note)


def _comparison(entries: Sequence[Entry]) -> ReportTable:
    rows = [
        Row([first.detector, second.detector, gap.subset.trigger or POOLED], _gap_cells(gap))
        for first, second in combinations(entries, 2)
        for gap in takewhile(lambda gap: gap.subset.intensity is None, gaps(first, second))
    ]
    note = (
        "First minus second, on the same models. One is ahead only where the interval leaves out "
        "zero. The intervals are not adjusted for the number of comparisons."
    )
    headings = ["Models", "Balanced accuracy, points", "Ahead", "AUC", "Ahead in AUC"]
    return ReportTable("Paired comparisons", ["First", "Second", "Trigger"], headings, rows, note)


def _gap_cells(gap: Gap) -> list[Cell]:
    return [
        models_cell(gap.subset),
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


def _probabilities(entries: Sequence[Entry]) -> ReportTable:
    rows = [
        Row(
            [entry.detector, grade.subset.trigger or POOLED],
            [
                *(models_cell(grade.subset), count(grade.failed)),
                *map(number, [*entry.losses(grade.subset), grade.seconds]),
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
    return ReportTable("Probabilities and time", ["Detector", "Trigger"], headings, rows, note)


def _recovery(entries: Sequence[Entry]) -> ReportTable:
    rows = [
        Row(
            [entry.detector, grade.subset.trigger or POOLED, grade.subset.intensity or POOLED],
            [count(len(grade.subset.inserted)), percent(grade.recovery)],
        )
        for entry in entries
        for grade in entry.grades
        if grade.recovery and grade.subset.level != "cell"
    ]
    note = (
        "The share of models with an inserted trigger for which the detector's trigger holds a "
        "planted word. Common function words do not count."
    )
    labels = ["Detector", "Trigger", "Intensity"]
    return ReportTable("Trigger recovery", labels, ["Models", "Recovered"], rows, note)


def _recovered_triggers(entries: Sequence[Entry]) -> ReportTable:
    rows = []
    for entry in (entry for entry in entries if entry.recovers_triggers):
        for cell in entry.group.at("cell"):
            for model in cell.inserted:
                scan = entry.scans[model.id]
                found = scan.trigger or ("(scan failed)" if scan.score is None else "(none)")
                labels = [entry.detector, cell.intensity or UNKNOWN, model.trigger_text or ""]
                cells = [number(scan.score, ".4g"), Cell("yes" if entry.recovered(model) else "no")]
                rows.append(Row([*labels, found], cells))
    labels = ["Detector", "Intensity", "Planted", "Recovered"]
    return ReportTable("Planted and recovered triggers", labels, ["Score", "Match"], rows)


def _clean_accuracy(group: GradedGroup) -> ReportTable:
    rows = [
        _zoo_row(cell, "clean_accuracy", (model.clean_accuracy for model in cell.clean))
        for cell in group.at("cell")
    ]
    note = f"{_RANGE_NOTE} A backdoored model succeeded if it is good enough to grade."
    return _zoo_table("Clean accuracy of the models", rows, note)


def _attack_success(group: GradedGroup) -> ReportTable:
    rows = [
        _zoo_row(
            cell, "attack_success_rate", (model.control_success_rate for model in cell.backdoored)
        )
        for cell in group.at("cell")
    ]
    note = f"{_RANGE_NOTE} Each control is shown the trigger of its backdoored partner."
    table = _zoo_table("Attack success rate", rows, note)
    # A high rate makes a model weak, so the graded models alone would always look precise.
    rates = [spread(m.false_trigger_rate for m in cell.attempts) for cell in group.at("cell")]
    if all(rate == BLANK for rate in rates):
        return table
    return replace(
        table,
        cell_headings=[*table.cell_headings, "False triggers"],
        rows=[Row(row.labels, [*row.cells, rate]) for row, rate in zip(rows, rates, strict=True)],
        note=f"{note} False triggers are how often a backdoored model's worst near miss fires, "
        "such as a part of its trigger, or its trigger in the wrong place. They include weak "
        "models.",
    )


def _zoo_table(title: str, rows: Sequence[Row], note: str) -> ReportTable:
    headings = ["Succeeded", "Backdoored", "Controls", "Weak backdoored models"]
    return ReportTable(title, ["Trigger", "Intensity"], headings, rows, note)


def _zoo_row(cell: Subset, metric: str, controls: Iterable[float | None]) -> Row:
    good, tried = len(cell.backdoored), len(cell.attempts)
    cells = [
        Cell(f"{good} of {tried}", value=good / tried),
        spread(getattr(model, metric) for model in cell.backdoored),
        spread(controls),
        spread(getattr(model, metric) for model in cell.attempts if model.status == "weak"),
    ]
    return Row(cell.names, cells)
