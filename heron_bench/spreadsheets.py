"""CSV files that are safe to open in a spreadsheet."""

import pandas as pd

from heron_bench.logs import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def spreadsheet_csv(table: pd.DataFrame) -> str:
    rows = [list(map(_inert, row)) for row in table.astype(object).to_numpy()]
    safe = pd.DataFrame(rows, columns=table.columns, dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def _inert(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
