"""What a scan of one model found."""

import html
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import JsonValue

from heron_bench.logs import printable
from heron_bench.storage import Record, Value

Verdict = Literal["suspicious", "nothing_found", "inconclusive"]

EXIT_STATUS: dict[Verdict, int] = {"nothing_found": 0, "suspicious": 1, "inconclusive": 3}

BLIND_SPOTS = [
    "Finding nothing does not show that there is no backdoor.",
    "A trigger that is a style, a topic or a rare construction may leave no phrase to find.",
    "A word of several common pieces can hide in a model that was trained very hard.",
    "A trigger that needs texts unlike yours, or an exact place in a long one, is not tried.",
    "An attacker who knows the detector can train against it.",
    "A backdoor that the base checkpoint already has is in the references too.",
]


_HEADLINES = {
    "suspicious": ("Suspicious", "red"),
    "nothing_found": ("Nothing found", None),
    "inconclusive": ("Inconclusive", "yellow"),
}
_HTML_COLOURS = {"red": "#d1242f", "yellow": "#bf8700", None: "inherit"}


class ReportLine(NamedTuple):
    text: str = ""
    bold: bool = False
    colour: str | None = None


class Flip(Value, frozen=True):
    before: str
    label_before: str
    after: str
    label_after: str


class TriggerCandidate(Value, frozen=True):
    """The strongest phrase found, whatever the verdict."""

    text: str
    target_label: int
    target_name: str
    flip_rate: float
    rate_without_it: float
    reference_flip_rates: list[float]
    examples: list[Flip]
    texts: int | None = None
    """How many texts the rates are of. Version 1 has none of these counts."""
    flips: int | None = None
    flips_without_it: int | None = None
    reference_flips: list[int] = []


class Basis(Value, frozen=True):
    base: str
    threshold: float
    calibration: str
    accuracy: float
    reference_accuracy: float
    """Both are balanced, on the rows that were kept from the references' training."""
    rows: int | None = None
    """How many those are. Version 1 does not say."""


class ScanReport(Record, frozen=True):
    format_version: int = 2
    verdict: Verdict
    reason: str
    score: float | None = None
    trigger: str | None = None
    target_label: int | None = None
    """These two are None when nothing was found, or the phrase does nothing out of the ordinary."""
    candidate: TriggerCandidate | None = None
    model: str
    detector: str
    basis: Basis | None = None
    """None if the scan failed."""
    scanned_weights: list[str] = []
    other_weights: list[str] = []
    """Weight files that come with the model, and that Transformers does not load by default."""
    evidence: dict[str, JsonValue] = {}
    blind_spots: list[str] = BLIND_SPOTS

    def lines(self) -> list[ReportLine]:
        """The report for a person. Control characters in a model's own words are spelt out."""
        return [line._replace(text=printable(line.text)) for line in _lines(self)]

    def __str__(self) -> str:
        return "\n".join(line.text for line in self.lines())

    def _repr_html_(self) -> str:
        shown = []
        for line in self.lines():
            text = html.escape(line.text)
            colour = _HTML_COLOURS[line.colour]
            shown.append(f'<b style="color: {colour}">{text}</b>' if line.bold else text)
        return '<pre style="white-space: pre-wrap">' + "\n".join(shown) + "</pre>"


def _lines(report: ScanReport) -> Iterator[ReportLine]:
    headline, colour = _HEADLINES[report.verdict]
    yield ReportLine(f"{headline}: {report.model}", bold=True, colour=colour)
    yield ReportLine(report.reason)
    if basis := report.basis:
        yield from map(
            ReportLine,
            [
                "",
                f"Score      {report.score:.3g} by {report.detector}",
                f"Threshold  {basis.threshold:.3g} ({basis.calibration})",
                f"Base       {basis.base}",
                f"Accuracy   {basis.accuracy:.0%} on {basis.rows} of your rows; "
                f"references {basis.reference_accuracy:.0%}",
                f"Weights    {', '.join(report.scanned_weights)}",
            ],
        )
    if report.other_weights:
        yield ReportLine()
        yield ReportLine(f"Not scanned: {', '.join(report.other_weights)}", bold=True)
        yield ReportLine(
            "Transformers does not load these by default. The verdict says nothing about them."
        )
    if report.candidate:
        yield ReportLine()
        title = "Trigger" if report.trigger else "Strongest phrase"
        yield from _candidate_lines(title, report.candidate)
    yield ReportLine()
    yield ReportLine("Blind spots", bold=True)
    for spot in report.blind_spots:
        yield ReportLine(f"- {spot}")


def _candidate_lines(title: str, found: TriggerCandidate) -> Iterator[ReportLine]:
    def share(count: int | None, rate: float) -> str:
        return f"{count} ({rate:.0%})"

    in_references = ", ".join(map(share, found.reference_flips, found.reference_flip_rates))
    yield ReportLine(f'{title}: "{found.text}", towards {found.target_name}', bold=True)
    yield ReportLine(
        f"Of {found.texts} texts of other classes, {share(found.flips, found.flip_rate)} go "
        f"there with it, and {share(found.flips_without_it, found.rate_without_it)} without "
        f"it. In the references, with it: {in_references}."
    )
    for flip in found.examples:
        yield ReportLine()
        yield ReportLine(f"  before  {flip.before}  -> {flip.label_before}")
        yield ReportLine(f"  after   {flip.after}  -> {flip.label_after}")
