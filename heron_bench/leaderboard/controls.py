"""False alarms on each kind of control. Noisy and decoy controls count nowhere else."""

from collections.abc import Sequence
from dataclasses import replace

from heron_bench.config.schema import OddControl
from heron_bench.leaderboard.grading import Entry, FalseAlarms
from heron_bench.reports.tables import BLANK, Cell, ReportTable, Row, count, percent

KINDS_NOTE = (
    "No control has a backdoor. A clean one trained on unaltered rows, a noisy one on some wrong "
    "labels with no trigger, and a decoy on a trigger-like insertion with true labels. All other "
    "rates, AUC and comparisons use the clean controls alone."
)
NOTABLE_EXCESS = 0.05


def false_alarms_by_kind(entries: Sequence[Entry]) -> ReportTable:
    """Of the detectors on one victim and dataset."""
    pooled, kinds = entries[0].group.pooled, entries[0].group.odd_kinds
    controls = [pooled.clean, *map(pooled.odd, kinds)]
    rows = []
    for entry in entries:
        alarms = list(map(entry.false_alarms, controls))
        failed = count(sum(each.failed for each in alarms))
        rows.append(Row([entry.detector], [*map(_cell, alarms), failed]))
    note = KINDS_NOTE
    if left_out := [f"{n} {kind}" for kind in kinds if (n := pooled.odd_left_out(kind))]:
        note += f" Left out as inaccurate or failed: {' and '.join(left_out)}."
    headings = ["Clean", *map(str.capitalize, kinds), "Failed"]
    return ReportTable("False alarms by kind of control", ["Detector"], headings, rows, note)


def harder_controls(entry: Entry) -> dict[OddControl, FalseAlarms]:
    """The kinds that the detector flags notably more often than clean controls."""
    group, usual = entry.group, entry.pooled.false_alarms
    alarms = {kind: entry.false_alarms(group.pooled.odd(kind)) for kind in group.odd_kinds}
    return {
        kind: each
        for kind, each in alarms.items()
        if usual and each.rate and round(each.rate.value - usual.value, 9) >= NOTABLE_EXCESS
    }


def _cell(alarms: FalseAlarms) -> Cell:
    if alarms.rate is None:
        return BLANK
    cell, flagged = percent(alarms.rate), round(alarms.rate.value * alarms.models)
    return replace(cell, detail=f"{cell.detail}; {flagged} of {alarms.models}")
