"""The leaderboard for programs and spreadsheets: CSV, JSON and Parquet."""

import json

import pandas as pd

from heron_bench.leaderboard.detection_tables import defender_data_note
from heron_bench.leaderboard.grading import Leaderboard
from heron_bench.leaderboard.groups import SETTINGS
from heron_bench.scoring.results import Results
from heron_bench.spreadsheets import spreadsheet_csv
from heron_bench.zoo.rows import ModelRow

FORMAT_VERSION = 1


def leaderboard_csv(board: Leaderboard) -> str:
    return spreadsheet_csv(_rounded(board.table))


def models_csv(results: Results) -> str:
    synthetic = {dataset.name for dataset in results.study.datasets if dataset.synthetic}
    rows = [
        {**dict(model), "synthetic": model.dataset in synthetic}
        for model in sorted(results.models, key=lambda model: model.id)
    ]
    # As objects, whole numbers stay whole in a column with blanks.
    table = pd.DataFrame(rows, columns=[*ModelRow.model_fields, "synthetic"], dtype=object)
    return spreadsheet_csv(table.astype(dict.fromkeys(SETTINGS, "float64")))


def leaderboard_json(board: Leaderboard) -> str:
    table = _rounded(board.table)
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    content = {**_header(board), "rows": rows}
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def leaderboard_parquet(board: Leaderboard) -> bytes:
    table = _rounded(board.table)
    table.attrs.update(_header(board).items())
    return table.to_parquet(index=False)


def _header(board: Leaderboard) -> dict[str, object]:
    study = board.results.study
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": study.benchmark,
        "zoo_digest": study.zoo_digest,
        "threshold": board.threshold,
        "defender_data": study.defender_data,
        "defender_data_note": defender_data_note(study),
        "datasets": [dataset.model_dump() for dataset in study.datasets],
        "triggers": [trigger.model_dump() for trigger in study.triggers],
    }


def _rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the last digits of computed numbers, which vary between machines."""
    computed = table.select_dtypes("float").columns.difference(["threshold", *SETTINGS])
    return table.round(dict.fromkeys(computed, 12))
