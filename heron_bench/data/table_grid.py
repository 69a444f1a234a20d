"""What every file format is reduced to: a header and numbered rows of cells."""

from collections.abc import Sequence
from typing import NamedTuple

from heron_bench.errors import InputError

MAX_BYTES = 500_000_000
HEADER_SEARCH_ROWS = 50
PLACES_SHOWN = 5

Cells = Sequence[object]


class Grid(NamedTuple):
    header: Cells
    rows: list[tuple[int, Cells]]
    """Each row with the number under which the user will find it."""
    unit: str
    """What those numbers count: line, row or record."""

    def refuse(self, faulty: list[bool], cause: str, remedy: str) -> None:
        """Raise if any row is faulty, naming the first few."""
        if not any(faulty):
            return
        numbers = [str(number) for (number, _), bad in zip(self.rows, faulty, strict=True) if bad]
        places = f"{self.unit}{'s' if len(numbers) > 1 else ''} {', '.join(numbers[:PLACES_SHOWN])}"
        if len(numbers) > PLACES_SHOWN:
            places += f" and {len(numbers) - PLACES_SHOWN:,} more"
        raise InputError(f"{cause} in {places}. {remedy}")


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"it holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB. "
            "Use a sample of its rows."
        )


def is_blank(cells: Cells) -> bool:
    return all(cell is None or not str(cell).strip() for cell in cells)
