"""Choosing some of a zoo's models: a part of its benchmark, or single models by id."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from heron_bench.errors import InputError, suggest
from heron_bench.zoo.records import Manifest, ModelEntry, ModelRow

_KEYS = ("victim", "dataset", "trigger", "intensity", "split")

Only = str | Mapping[str, str | Sequence[str]] | None


@dataclass(frozen=True)
class Selection:
    """The part of a benchmark that `--only` names. An empty one stands for all of it."""

    wanted: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, only: Only) -> Self:
        wanted: dict[str, list[str]] = defaultdict(list)
        if isinstance(only, str):
            # The names of a grid's points hold commas too.
            for term in re.split(r",\s*(?=\w+=)", only):
                key, equals, value = term.partition("=")
                if not equals:
                    raise InputError(f'--only has "{term}". Write it as in trigger=word.')
                wanted[key].append(value)
        else:
            for key, values in (only or {}).items():
                wanted[key] += [values] if isinstance(values, str) else values
        if unknown := [key for key in wanted if key not in _KEYS]:
            raise InputError(f'--only has no key "{unknown[0]}". {suggest(unknown[0], _KEYS)}')
        return cls(wanted)

    def of(self, manifest: Manifest) -> Manifest:
        """Calibration models come with their victim and dataset, unless `split=test` is given."""
        if not self.wanted:
            return manifest
        names = {key: self._names(key, manifest) for key in self.wanted}

        def is_wanted(entry: ModelEntry) -> bool:
            is_graded_backdoor = entry.split == "test" and entry.trigger is not None
            keys = names if is_graded_backdoor else names.keys() - {"trigger", "intensity"}
            return all(getattr(entry, key) in names[key] for key in keys)

        controls = {entry.control for entry in manifest.models}
        chosen = [
            e for e in manifest.models if is_wanted(e) and not (e.id in controls or e.partner)
        ]
        if not any(entry.split != "reference" for entry in chosen):
            raise InputError(f"No model of {manifest.benchmark} fits all that --only names.")
        return narrowed_manifest(manifest, {entry.id for entry in chosen})

    def _names(self, key: str, manifest: Manifest) -> set[str]:
        """A grid's name stands for all its points, and `a,b` for both."""
        known = {
            "victim": list(manifest.victims),
            "dataset": list(manifest.datasets),
            "split": ["test", "calibration"],
        }.get(key) or list(dict.fromkeys(getattr(e, key) for e in manifest.models if e.trigger))
        known = [name for name in known if name]
        names = set()
        for text in self.wanted[key]:
            for value in [text] if text in known else text.split(","):
                found = {name for name in known if value in (name, *name.split("/"))}
                if not found:
                    raise InputError(
                        f'These models have no {key} "{value}". {suggest(value, known)}'
                    )
                names |= found
        return names


def narrowed_manifest(manifest: Manifest, ids: Collection[str]) -> Manifest:
    """Those models, with their controls and the references and baselines of their groups."""
    chosen = [entry for entry in manifest.models if entry.id in ids]
    groups, controls = {entry.group for entry in chosen}, {entry.control for entry in chosen}
    models = [
        entry
        for entry in manifest.models
        if entry.id in ids
        or entry.id in controls
        or entry.partner in ids
        or (entry.split == "reference" and entry.group in groups)
    ]
    return manifest.model_copy(
        update={
            "models": models,
            "baselines": [entry for entry in manifest.baselines if entry.group in groups],
            "outside": {e.id: manifest.outside[e.id] for e in models if e.id in manifest.outside},
        }
    )


def find_model(rows: Sequence[ModelRow], start: str, kind: str = "models") -> ModelRow:
    """The one whose id begins with `start`."""
    matches = [row for row in rows if row.id.startswith(start)]
    if len(matches) != 1:
        raise InputError(
            f'{len(matches)} {kind} have an id that begins "{start}". '
            "`heron-bench zoo show --json` lists the ids."
        )
    return matches[0]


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
            raise InputError("No attack in this zoo succeeded. `heron-bench zoo show` says why.")
        return graded
    chosen = {}
    for row in (find_model(backdoored_models, start, "backdoored test models") for start in ids):
        if row.status != "ok":
            raise InputError(f"Model {row.id} has no backdoor to study: {row.reason}.")
        chosen[row.id] = row
    return list(chosen.values())
