"""Gathering a zoo's records into the results that a leaderboard is drawn from."""

import logging
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from heron_bench import registry
from heron_bench.errors import InputError
from heron_bench.scoring.ledger import FEWEST_CALIBRATION_PAIRS, Field, Ledger, fields
from heron_bench.scoring.records import Shelf, enrolled
from heron_bench.scoring.results import DatasetNote, DetectorNote, Results, Study, TriggerNote
from heron_bench.seeds import digest
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.rows import ModelRow
from heron_bench.zoo.store import Zoo

log = logging.getLogger(__name__)


def collect(zoo: Zoo, shelves: list[Shelf] | None = None) -> Results:
    """The results of some detectors, or of all that have been scored on this zoo."""
    manifest = zoo.manifest()
    models = finished_rows(zoo, manifest)
    all_fields = fields(zoo, manifest, models)
    notes, scans = [], []
    for shelf in _in_order(enrolled(zoo), manifest) if shelves is None else shelves:
        ledgers = list(_complete_ledgers(shelf, all_fields))
        if not ledgers:
            continue
        notes.append(shelf.note(dict(ChainMap(*(ledger.used for ledger in ledgers)))))
        scans += [row for ledger in ledgers for row in ledger.rows]
        _report_failures(shelf, ledgers)
    if not notes:
        raise InputError(
            f"No detector has scanned all the current models in {zoo.root}. "
            "Run `heron-bench score --detector NAME` first."
        )
    return Results(_study(zoo, manifest, models, notes), models, scans)


def _in_order(shelves: list[Shelf], manifest: Manifest) -> list[Shelf]:
    """Those that the benchmark lists come first, as it lists them."""
    places = {Path(spec.name).name: place for place, spec in enumerate(manifest.detectors)}
    return sorted(shelves, key=lambda s: places.get(s.identity.name.split("[")[0], len(places)))


def _complete_ledgers(shelf: Shelf, all_fields: list[Field]) -> Iterator[Ledger]:
    for field in all_fields:
        if not field.suits(shelf):
            reason = f"it needs {FEWEST_CALIBRATION_PAIRS} calibration pairs whose implants took"
        elif (ledger := Ledger(shelf, field)).is_complete:
            yield ledger
            continue
        else:
            reason = "it has not scanned all of its models, which `score --detector` would do"
        name, victim = shelf.name, field.setting.victim_name
        log.warning("%s is left out for %s on %s: %s.", name, victim, field.dataset, reason)


def _report_failures(shelf: Shelf, ledgers: list[Ledger]) -> None:
    failures = [failure for ledger in ledgers for failure in ledger.failures.values()]
    for kind, count in Counter(failure.kind for failure in failures).items():
        message = next(failure.message for failure in failures if failure.kind == kind)
        log.warning(
            "%s failed %d time(s) with %s: %s (see %s; `score --retry-failed` tries again)",
            *(shelf.name, count, kind, message, shelf.zoo.log_path),
        )


def _study(
    zoo: Zoo, manifest: Manifest, models: list[ModelRow], notes: list[DetectorNote]
) -> Study:
    versions = defaultdict(set)
    for answer in filter(None, (zoo.answer(row.id) for row in models)):
        for name, version in answer.versions.items():
            versions[name].add(version)
    has_own_models = len(manifest.outside) < len(models)
    return Study(
        benchmark=manifest.benchmark,
        zoo_digest=digest(sorted((row.id, row.status, zoo.checksum(row.id)) for row in models)),
        victims=list(manifest.victims),
        datasets=[
            DatasetNote(name=name, synthetic=entry.synthetic, credit=entry.credit)
            for name, entry in manifest.datasets.items()
        ],
        triggers=[
            TriggerNote(name=name, rewrites=family in registry.REWRITE_TRIGGERS)
            for name, family in manifest.triggers.items()
        ],
        intensities=manifest.intensities,
        detectors=notes,
        versions={name: ", ".join(sorted(values)) for name, values in versions.items()},
        defender_data=manifest.defender_data if has_own_models else "separate",
    )
