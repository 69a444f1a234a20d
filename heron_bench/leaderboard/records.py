"""The published records, which alone suffice to redraw a leaderboard."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from heron_bench.errors import InputError
from heron_bench.scoring.results import Results, ScanRow, Study
from heron_bench.storage import Record, Value
from heron_bench.zoo.records import ModelRow

STUDY, MODELS, SCANS = "study.json", "models.jsonl", "scans.jsonl"
_REMEDY = f"Use {STUDY}, {MODELS} and {SCANS} as one run of `heron-bench leaderboard` wrote them."


class StudyFile(Study, frozen=True):
    model_count: int
    scan_count: int
    """The counts expose a file that was cut between two lines."""


class Line(Record, frozen=True):
    zoo_digest: str


class ModelLine(ModelRow, Line, frozen=True):
    format_version: int = 2
    """Version 1 has no checksum."""


class ScanLine(ScanRow, Line, frozen=True):
    detector_identity: str


LineT = TypeVar("LineT", bound=Line)
ValueT = TypeVar("ValueT", bound=Value)


def render_records(results: Results) -> dict[str, str]:
    """The content of each file. Lines are sorted, so equal results give equal bytes."""
    study = results.study
    identities = {detector.name: detector.identity for detector in study.detectors}
    version = 2 if has_checksums(results) else 1
    models = [
        ModelLine(format_version=version, zoo_digest=study.zoo_digest, **dict(model))
        for model in sorted(results.models, key=lambda model: model.id)
    ]
    scans = [
        ScanLine(
            zoo_digest=study.zoo_digest, detector_identity=identities[scan.detector], **dict(scan)
        )
        for scan in sorted(results.scans, key=lambda scan: (scan.detector, scan.model))
    ]
    header = StudyFile(model_count=len(models), scan_count=len(scans), **dict(study))
    # Later keys are written only where they say something, so old records redraw byte for byte.
    unsaid: dict[str, Any] = {
        "detectors": {i: {"added_from"} for i, d in enumerate(study.detectors) if not d.added_from}
    }
    if "defender_data" not in study.model_fields_set:
        unsaid["defender_data"] = True
    if not study.merges:
        unsaid["merges"] = True
    absent = {"checksum"} if version == 1 else None
    return {
        STUDY: header.model_dump_json(indent=2, exclude=unsaid) + "\n",
        MODELS: "".join(line.model_dump_json(exclude=absent) + "\n" for line in models),
        SCANS: "".join(line.model_dump_json() + "\n" for line in scans),
    }


def has_checksums(results: Results) -> bool:
    return any(model.checksum for model in results.models)


def read_records(folder: str | Path) -> Results:
    """Read a published folder. Mixed, repeated or missing records are an InputError."""
    folder = Path(folder).expanduser()
    study = StudyFile.parse(_read(folder / STUDY), folder / STUDY)
    models = _read_lines(folder / MODELS, ModelLine, study.zoo_digest)
    scans = _read_lines(folder / SCANS, ScanLine, study.zoo_digest)
    _check_complete(folder / MODELS, (f"model {model.id}" for model in models), study.model_count)
    _check_complete(
        folder / SCANS,
        (f"the scan of {scan.model} by {scan.detector}" for scan in scans),
        study.scan_count,
    )
    ids = {model.id for model in models}
    detectors = {(detector.name, detector.identity) for detector in study.detectors}
    for scan in scans:
        if scan.model not in ids:
            raise InputError(
                f"{folder / SCANS} has a scan of model {scan.model}, which {MODELS} does not "
                f"list. {_REMEDY}"
            )
        if (scan.detector, scan.detector_identity) not in detectors:
            raise InputError(
                f"{folder / SCANS} has a scan by a version of {scan.detector} that {STUDY} does "
                f"not list. {_REMEDY}"
            )
    return Results(
        _narrow(study, Study),
        [_narrow(model, ModelRow) for model in models],
        [_narrow(scan, ScanRow) for scan in scans],
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error


def _read_lines(path: Path, kind: type[LineT], zoo_digest: str) -> list[LineT]:
    lines = []
    for number, content in enumerate(_read(path).splitlines(), start=1):
        if not content.strip():
            continue
        line = kind.parse(content, f"{path}, line {number},")
        if line.zoo_digest != zoo_digest:
            raise InputError(
                f"{path}, line {number}, is from zoo {line.zoo_digest}, but {STUDY} is from zoo "
                f"{zoo_digest}. Records of different zoos do not merge. {_REMEDY}"
            )
        lines.append(line)
    return lines


def _check_complete(path: Path, names: Iterable[str], expected: int) -> None:
    counts = Counter(names)
    if repeated := [name for name, times in counts.items() if times > 1]:
        raise InputError(f"{path} lists {repeated[0]} more than once. {_REMEDY}")
    if len(counts) != expected:
        raise InputError(
            f"{path} has {len(counts)} records where {STUDY} counts {expected}, so it was cut "
            f"short or added to. {_REMEDY}"
        )


def _narrow(value: Value, kind: type[ValueT]) -> ValueT:
    stated = value.model_fields_set & kind.model_fields.keys()
    return kind(**{name: getattr(value, name) for name in stated})
