"""Picking the models that a study looks at."""

from collections.abc import Sequence

from heron_bench.errors import InputError, suggest
from heron_bench.zoo.records import ModelRow


def narrowed(rows: Sequence[ModelRow], **wanted: str | None) -> list[ModelRow]:
    """The rows with the wanted value in each named column. None wants any."""
    for column, value in wanted.items():
        choices = dict.fromkeys(str(getattr(row, column)) for row in rows)
        if value is not None and value not in choices:
            raise InputError(f'No such model has the {column} "{value}". {suggest(value, choices)}')
        rows = [row for row in rows if value in (None, getattr(row, column))]
    return list(rows)


def backdoored_test_models(rows: Sequence[ModelRow], ids: Sequence[str] = ()) -> list[ModelRow]:
    """The graded backdoored models with a control: all, or those whose ids begin as given."""
    backdoored_models = [row for row in rows if row.control and row.split == "test"]
    if not backdoored_models:
        raise InputError(
            "Only a benchmark's own backdoored models can be studied, and this zoo has none."
        )
    if not ids:
        if not (graded := [row for row in backdoored_models if row.status == "ok"]):
            raise InputError(
                "No backdoored model in this zoo took. `heron-bench zoo show` says why."
            )
        return graded
    chosen = {}
    for start in ids:
        matches = [row for row in backdoored_models if row.id.startswith(start)]
        if len(matches) != 1:
            raise InputError(
                f'{len(matches)} backdoored test models have an id that begins "{start}". '
                "`heron-bench zoo show --json` lists the ids."
            )
        if matches[0].status != "ok":
            raise InputError(
                f"Model {matches[0].id} has no backdoor to study: {matches[0].reason}."
            )
        chosen[matches[0].id] = matches[0]
    return list(chosen.values())
