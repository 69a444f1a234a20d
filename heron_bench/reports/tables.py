"""Tables as plain text and numbers. Each output format escapes and arranges them its own way."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from heron_bench.statistics import Estimate

DASH = "\N{EN DASH}"
SYNTHETIC_CAVEAT = "This dataset is synthetic: results on it need not hold on real text."


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """An interval or a remark, shown less prominently."""
    value: float | None = None
    """What the page sorts by."""

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


BLANK = Cell(DASH)


@dataclass(frozen=True)
class Row:
    labels: Sequence[str]
    cells: Sequence[Cell]


@dataclass(frozen=True)
class ReportTable:
    """Columns of names, then columns of measurements."""

    title: str
    label_headings: Sequence[str]
    cell_headings: Sequence[str]
    rows: Sequence[Row]
    note: str = ""

    @property
    def headings(self) -> list[str]:
        return [*self.label_headings, *self.cell_headings]


@dataclass(frozen=True)
class Picture:
    """A finished figure."""

    path: str
    """Relative to the published folder."""
    title: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Section:
    """All that is said about one victim and dataset."""

    title: str
    notes: Sequence[str]
    tables: Sequence[ReportTable]
    pictures: Sequence[Picture] = ()


@dataclass(frozen=True)
class Report:
    title: str
    sections: Sequence[Section]
    notes: Sequence[str]


def group_title(victim: str, dataset: str, synthetic: bool) -> str:
    return f"{dataset} (synthetic) on {victim}" if synthetic else f"{dataset} on {victim}"


def count(value: int) -> Cell:
    return Cell(str(value), value=value)


def number(value: float | None, form: str = ".3f") -> Cell:
    return BLANK if value is None else Cell(format(value, form), value=value)


def percent(estimate: Estimate | None, places: int = 0) -> Cell:
    if estimate is None:
        return BLANK
    value, low, high = (_rounded(100 * share, places, whole=100) for share in estimate)
    return Cell(f"{value}%", f"{low}{DASH}{high}", estimate.value)


def spread(shares: Iterable[float | None]) -> Cell:
    """The mean of those that are known, with their range if there are several."""
    known = [share for share in shares if share is not None and not math.isnan(share)]
    if not known:
        return BLANK
    cell = percent(Estimate(math.fsum(known) / len(known), min(known), max(known)), places=1)
    return cell if len(known) > 1 else replace(cell, detail="")


def fraction(estimate: Estimate | None) -> Cell:
    if estimate is None:
        return BLANK
    value, low, high = (_rounded(share, 2, whole=1) for share in estimate)
    return Cell(value, f"{low}{DASH}{high}", estimate.value)


def _rounded(amount: float, places: int, whole: int) -> str:
    """Only none rounds to 0 and only all to the whole, so one miss in 1,000 still shows."""
    if 0 < round(amount, 9) < whole:
        amount = min(max(amount, 10**-places), whole - 10**-places)
    return f"{amount:.{places}f}"
