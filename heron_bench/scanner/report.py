"""What a scan of one model found."""

from typing import Literal

from pydantic import JsonValue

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


class Flip(Value, frozen=True):
    before: str
    label_before: str
    after: str
    label_after: str


class Candidate(Value, frozen=True):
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
    candidate: Candidate | None = None
    model: str
    detector: str
    basis: Basis | None = None
    """None if the scan failed."""
    scanned_weights: list[str] = []
    other_weights: list[str] = []
    """Weight files that come with the model, and that Transformers does not load by default."""
    evidence: dict[str, JsonValue] = {}
    blind_spots: list[str] = BLIND_SPOTS
