"""The published records, which alone suffice to redraw a leaderboard, and hold no local path."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from pydantic import JsonValue

from heron_bench.detectors.loader import Identity, shown_option
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.scoring.results import DetectorNote, Results, ScanRow, Study
from heron_bench.storage import Record, Value
from heron_bench.zoo.records import ModelRow
from heron_bench.zoo.store import Store

STUDY, MODELS, SCANS = "study.json", "models.jsonl", "scans.jsonl"
_REMEDY = f"Use {STUDY}, {MODELS} and {SCANS} as one run of `heron-bench leaderboard` wrote them."


class StudyFile(Study, frozen=True):
    model_count: int
    scan_count: int
    """The counts expose a file that was cut between two lines."""


class Line(Record, frozen=True):
    zoo_digest: str


class ModelLine(ModelRow, Line, frozen=True):
    pass


class ScanLine(ScanRow, Line, frozen=True):
    detector_identity: str


LineT = TypeVar("LineT", bound=Line)
ValueT = TypeVar("ValueT", bound=Value)


def render_records(results: Results) -> dict[str, str]:
    """The content of each file. Lines are sorted, so equal results give equal bytes."""
    study = results.study
    identities = {detector.name: detector.identity for detector in study.detectors}
    models = [
        ModelLine(zoo_digest=study.zoo_digest, **dict(model))
        for model in sorted(results.models, key=lambda model: model.id)
    ]
    scans = [
        ScanLine(
            zoo_digest=study.zoo_digest, detector_identity=identities[scan.detector], **dict(scan)
        )
        for scan in sorted(results.scans, key=lambda scan: (scan.detector, scan.model))
    ]
    header = StudyFile(model_count=len(models), scan_count=len(scans), **dict(study))
    # Records from before this key was added are redrawn byte for byte.
    absent = {"defender_data"} - study.model_fields_set
    return {
        STUDY: header.model_dump_json(indent=2, exclude=absent) + "\n",
        MODELS: "".join(line.model_dump_json() + "\n" for line in models),
        SCANS: "".join(line.model_dump_json() + "\n" for line in scans),
    }


def read_records(folder: Path) -> Results:
    """Read a published folder. Mixed, repeated or missing records are an InputError."""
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


Described = TypeVar("Described", Identity, DetectorNote)

_ROOT = r"(?:~\w*|\.\.?)?/"
# From the start of a path to its last slash. Folders' names may hold spaces, so only the start of
# another path, or of a flag, ends it sooner.
_ROOTED_FOLDERS = re.compile(
    rf"""(?:^|(?<=[\s,;=:"'(\[@])|(?<=://)){_ROOT}(?=[^\s/])"""
    rf"""(?:(?:(?![\s,;=:"']+(?:{_ROOT}|--?\w)).)*/(?=[^\s/]))?"""
)
_WORD = re.compile(r"""[^\s,;="'()\[\]]+""")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")


def victim_names(store: Store) -> dict[str, str]:
    """The published name of each of a zoo's victims."""
    victims = store.manifest().victims
    # `models/small` could be a hub id, but the zoo keeps a pin for each that it downloaded.
    folders = [
        name
        for name, checksum in victims.items()
        if store.victim_path(checksum).is_dir()
        and not store.victim_path(f"pin-{digest(name)}.json").is_file()
    ]
    return _victim_names(list(victims), folders)


def public_detectors(detectors: Sequence[Described]) -> dict[str, Described]:
    """Each detector as it is published, by the name that it has in the zoo."""
    cleaned = {detector.name: _public_detector(detector) for detector in detectors}
    names = _distinct({name: detector.name for name, detector in cleaned.items()})
    return {name: each.model_copy(update={"name": names[name]}) for name, each in cleaned.items()}


def public_results(results: Results, store: Store | None = None) -> Results:
    """Results that have been through here come out as they are."""
    study = results.study
    named = list(dict.fromkeys([*study.victims, *(model.victim for model in results.models)]))
    victims = victim_names(store) if store else _victim_names(named, folders=())
    detectors = public_detectors(study.detectors)
    names = {name: detector.name for name, detector in detectors.items()}
    return Results(
        study.model_copy(
            update={
                "victims": [victims[name] for name in study.victims],
                "detectors": list(detectors.values()),
            }
        ),
        [
            model.model_copy(
                update={"victim": victims[model.victim], "reason": _without_folders(model.reason)}
            )
            for model in results.models
        ],
        [
            scan.model_copy(update={"detector": names.get(scan.detector, scan.detector)})
            for scan in results.scans
        ],
    )


def _victim_names(victims: Sequence[str], folders: Collection[str]) -> dict[str, str]:
    def shortened(name: str) -> str:
        if _HUB_ID.fullmatch(name) and name not in folders:
            return name
        return PurePath(name).name or "victim"

    return _distinct({name: shortened(name) for name in victims})


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """Number the new names that are taken. A name that did not change is never numbered."""
    distinct = {old: new for old, new in names.items() if old == new}
    for old, new in names.items():
        number = 1
        while old not in distinct:
            numbered = new if number == 1 else f"{new} ({number})"
            if numbered not in distinct.values():
                distinct[old] = numbered
            number += 1
    return distinct


def _public_detector(detector: Described) -> Described:
    has_files = "+" in detector.version
    name, options = detector.name, {}
    for key, value in detector.options.items():
        options[key] = _without_folders(value, has_files)
        name = name.replace(shown_option(key, value), shown_option(key, options[key]))
    return detector.model_copy(update={"name": name, "options": options})


def _without_folders(value: JsonValue, has_files: bool = False) -> JsonValue:
    """Each path in `value` becomes its last part. The files need not exist any more.

    `owner/name` is taken for a hub id, unless it exists or the detector is known to read files.
    """

    def shortened(match: re.Match[str]) -> str:
        word = match[0]
        is_hub_id = _HUB_ID.fullmatch(word) and not (has_files or _FILE_SUFFIX.search(word))
        if is_hub_id or "://" in word or not re.search(r"\w/+[^/]", word):
            return word
        return PurePath(word).name

    match value:
        case str() if os.path.exists(value):  # noqa: PTH110 (Path.exists raises on a long text)
            return PurePath(value).name or value
        case str():
            return _WORD.sub(shortened, _ROOTED_FOLDERS.sub("", value))
        case list():
            return [_without_folders(each, has_files) for each in value]
        case dict():
            keys = _distinct({key: str(_without_folders(key, has_files)) for key in value})
            return {keys[key]: _without_folders(each, has_files) for key, each in value.items()}
    return value
