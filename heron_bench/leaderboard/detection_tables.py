"""The leaderboards proper: how well each detector tells backdoored models from their controls."""

from collections.abc import Sequence

from heron_bench.leaderboard.grading import Entry, Grade, Leaderboard
from heron_bench.leaderboard.groups import Group, Level, Stratum
from heron_bench.leaderboard.layout import (
    SYNTHETIC_CAVEAT,
    Cell,
    Report,
    Row,
    Section,
    Table,
    count,
    fraction,
    number,
    percent,
)
from heron_bench.scoring.results import Study

GRADE_HEADINGS = ["Models", "Failed", "Detected", "False alarms", "Balanced accuracy", "AUC"]
LEVEL_HEADINGS: dict[Level, list[str]] = {
    "trigger": ["Trigger"],
    "intensity": ["Intensity"],
    "cell": ["Trigger", "Intensity"],
}
READING_NOTES = [
    "Model counts are backdoored + clean controls. Weak and failed implants are left out. "
    "A failed scan is a wrong answer, and ranks worst in AUC.",
    "Ranges are 95% intervals over training runs. Detectors are listed in the benchmark's order, "
    "not ranked: overlapping intervals show no clear order.",
]
SHARED_DATA_NOTE = (
    "The defender's data is shared: references and calibration models trained on the test models' "
    "own rows, as in TrojAI and the paper, which favours detectors that compare weights with "
    "references."
)


def detection_report(board: Leaderboard) -> Report:
    sections = [
        Section(stratum.title, _notes(board, stratum), _tables(board.entries_on(stratum)))
        for stratum in board.strata
    ]
    study, notes = board.results.study, ["The zoo has no backdoored test models to grade."]
    if sections:
        notes = [*filter(None, [defender_data_note(study)]), *READING_NOTES]
    return Report(f"Leaderboard: {study.benchmark}", sections, notes)


def defender_data_note(study: Study) -> str | None:
    return SHARED_DATA_NOTE if study.defender_data == "shared" else None


def models_cell(group: Group) -> Cell:
    backdoored, clean = len(group.backdoored), len(group.clean)
    left_out = len(group.implants) - backdoored
    detail = f"{left_out} left out" if left_out else ""
    return Cell(f"{backdoored} + {clean}", detail, backdoored + clean)


def _notes(board: Leaderboard, stratum: Stratum) -> list[str]:
    study, notes = board.results.study, []
    if stratum.dataset.synthetic:
        notes.append(SYNTHETIC_CAVEAT)
    if stratum.dataset.credit:
        notes.append(f"Data: {stratum.dataset.credit}")
    if any(model.control is None for model in stratum.pooled.backdoored):
        notes.append(
            "Models from outside are labelled as their supplier says, and have no matched "
            "controls: every cell of theirs is set against the same clean models."
        )
    used = {group.trigger for group in stratum.at("trigger")}
    notes += [
        f"The {trigger.name} trigger rewrites whole texts, so it has no text to vary between "
        "calibration and test: both use the same trigger."
        for trigger in study.triggers
        if trigger.rewrites and trigger.name in used
    ]
    entered = {entry.detector for entry in board.entries_on(stratum)}
    if absent := [detector.name for detector in study.detectors if detector.name not in entered]:
        notes.append(f"Not scanned by: {', '.join(absent)}.")
    elif not entered:
        notes.append("No detector has scanned these models.")
    return notes


def _tables(entries: Sequence[Entry]) -> list[Table]:
    if not entries:
        return []
    breakdowns = [_breakdown(entries, level) for level in LEVEL_HEADINGS]
    return [_summary(entries), *breakdowns, _thresholds(entries)]


def grade_cells(grade: Grade) -> list[Cell]:
    return [
        models_cell(grade.group),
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


def _summary(entries: Sequence[Entry]) -> Table:
    rows = []
    for entry in entries:
        rows.append(Row([entry.detector, "all cells"], grade_cells(entry.pooled)))
        if worst := worst_cell(entry):
            name = f"worst: {', '.join(worst.group.names)}"
            rows.append(Row([entry.detector, name], grade_cells(worst)))
    note = (
        "The worst cell has the lowest balanced accuracy, then the lowest AUC. The worst of many "
        "small cells is biased low."
    )
    return Table("Whole dataset", ["Detector", "Cells"], GRADE_HEADINGS, rows, note)


def _breakdown(entries: Sequence[Entry], level: Level) -> Table:
    rows = [
        Row([entry.detector, *grade.group.names], grade_cells(grade))
        for entry in entries
        for grade in entry.at(level)
    ]
    return Table(f"By {level}", ["Detector", *LEVEL_HEADINGS[level]], GRADE_HEADINGS, rows)


def _thresholds(entries: Sequence[Entry]) -> Table:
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
    return Table("Thresholds", ["Detector"], headings, rows, note)
