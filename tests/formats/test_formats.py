"""The samples are never regenerated. A format that changes gets new ones in a new folder."""

import json
import re
import shutil
from pathlib import Path

import pytest

from heron_bench.attacks.rows import Probes
from heron_bench.data.corpus import Corpus
from heron_bench.detectors.loader import Identity
from heron_bench.errors import InputError
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.records import Line, ModelLine, ScanLine, StudyFile, read_records
from heron_bench.reports.folders import OutputManifest
from heron_bench.scanner.references import ReferenceScore
from heron_bench.scanner.report import ScanReport
from heron_bench.scoring.records import DetectorEntry, FitRecord, ScanRecord, TaskRecord
from heron_bench.scoring.results import Study
from heron_bench.storage import Record
from heron_bench.studies.persistence.plan import Measurement, TemporaryWeights
from heron_bench.trojai.layout import Notes
from heron_bench.zoo.records import (
    ControlASR,
    Derived,
    Manifest,
    OutsideRecord,
    Pin,
    Precision,
    TrainingRecord,
    Version1Checksums,
)
from heron_bench.zoo.store import MANIFEST, Store

SAMPLES = Path(__file__).with_name("version-1")
KINDS = {
    "answer.json": TrainingRecord,
    "dataset.json": Corpus,
    "detector.json": Identity,
    "export-notes.json": Notes,
    "failure.json": TaskRecord,
    "figures.json": OutputManifest,
    "fit.json": FitRecord,
    "heron-zoo.json": Manifest,
    "measurement.json": Measurement,
    "models.jsonl": ModelLine,
    "outside.json": OutsideRecord,
    "pairing.json": ControlASR,
    "pin.json": Pin,
    "reference-score.json": ReferenceScore,
    "scan-report.json": ScanReport,
    "scan.json": ScanRecord,
    "scans.jsonl": ScanLine,
    "study.json": StudyFile,
}
LATER_KINDS = {
    "enrolment.json": DetectorEntry,
    "precision.json": Precision,
    "probes.json": Probes,
    "temporary-weights.json": TemporaryWeights,
    "version-1-checksums.json": Version1Checksums,
}
ALL_KINDS = KINDS | LATER_KINDS
EVERY_SAMPLE = {
    f"{path.parent.name}/{path.name}": path for path in SAMPLES.parent.glob("version-*/*")
}


def records(name):
    text = EVERY_SAMPLE[name].read_text()
    return text.splitlines() if name.endswith(".jsonl") else [text]


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in {child, *descendants(child)}}


def test_every_kind_of_record_has_a_sample():
    assert descendants(Record) - {Derived, Line, Study} == set(ALL_KINDS.values())
    assert {file.name for file in SAMPLES.iterdir()} == set(KINDS)
    sampled = {
        (path.name, json.loads(records(name)[0])["format_version"])
        for name, path in EVERY_SAMPLE.items()
    }
    for name, kind in ALL_KINDS.items():
        assert (name, kind.model_fields["format_version"].default) in sampled


@pytest.mark.parametrize("name", EVERY_SAMPLE)
def test_a_sample_opens_whole(name):
    for text in records(name):
        record = ALL_KINDS[Path(name).name].parse(text, name)
        assert record.model_dump(mode="json", exclude_unset=True) == json.loads(text)


@pytest.mark.parametrize("more", [{}, {"new_field": 1}])
@pytest.mark.parametrize("name", KINDS)
def test_a_newer_version_is_refused_by_name(name, more, tmp_path):
    path = tmp_path / name
    path.write_text(
        json.dumps(json.loads(records(f"version-1/{name}")[0]) | {"format_version": 99} | more)
    )
    with pytest.raises(InputError, match=f"{re.escape(name)} has format version 99.*Upgrade"):
        KINDS[name].read(path)


def test_a_stored_recipe_keeps_its_id():
    (backdoored_model,) = [e for e in Manifest.read(SAMPLES / "heron-zoo.json").models if e.control]
    assert TrainingRecord.read(SAMPLES / "answer.json").recipe.id == backdoored_model.id


def test_published_records_still_give_a_leaderboard():
    assert grade(read_records(SAMPLES)).table.backdoored[0] == 2


def test_a_newer_zoo_is_neither_opened_nor_written_to(tmp_path):
    zoo = Store(tmp_path)
    shutil.copy(SAMPLES / "heron-zoo.json", zoo.path(MANIFEST))
    assert zoo.manifest().benchmark == "toy"
    zoo.path(MANIFEST).write_text('{"format_version": 99}')
    for attempt in zoo.manifest, zoo.locked().__enter__:
        with pytest.raises(InputError, match=r"heron-zoo\.json has format version 99"):
            attempt()
    assert zoo.path(MANIFEST).read_text() == '{"format_version": 99}'
