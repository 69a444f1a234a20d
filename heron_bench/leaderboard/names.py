"""The names under which victims, detectors and figures are published. None holds a local path."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

from pydantic import JsonValue

from heron_bench.detectors.loader import Identity, shown_option
from heron_bench.errors import InputError, suggest
from heron_bench.scoring.results import DetectorNote, Results
from heron_bench.zoo.store import Store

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
_LABEL_SIGN = re.compile(r"=(?![^\[]*\])")  # Outside the brackets of dbs[steps=40].
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")


def victim_names(store: Store) -> dict[str, str]:
    """The published name of each of a zoo's victims."""
    victims = store.manifest().victims
    # `models/small` could be a hub id, but the zoo keeps a pin for each that it downloaded.
    folders = [
        name
        for name, checksum in victims.items()
        if store.has_victim(checksum) and not store.pin(name)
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


def choose_detectors(results: Results, choices: Sequence[str] | Mapping[str, str]) -> Results:
    """Keep the chosen detectors, in that order: `NAME` or `NAME=LABEL`, or labels by name."""
    known = {detector.name: detector for detector in results.study.detectors}
    if isinstance(choices, Mapping):
        pairs = list(choices.items())
    else:
        pairs = [_name_and_label(choice, known) for choice in choices]
    labels: dict[str, str] = {}
    for name, label in pairs:
        if name not in known:
            raise InputError(f'The leaderboard has no detector "{name}". {suggest(name, known)}')
        if name in labels:
            raise InputError(f'The detector "{name}" is chosen twice. Name it once.')
        if not label.strip():
            raise InputError(f'The label of "{name}" is empty. Write NAME=LABEL, or NAME alone.')
        if label in labels.values():
            raise InputError(f'Two detectors would be called "{label}". Give each its own label.')
        labels[name] = label
    detectors = [known[name].model_copy(update={"name": label}) for name, label in labels.items()]
    scans = [
        scan.model_copy(update={"detector": labels[scan.detector]})
        for scan in results.scans
        if scan.detector in labels
    ]
    return Results(results.study.model_copy(update={"detectors": detectors}), results.models, scans)


def _name_and_label(choice: str, names: Collection[str]) -> tuple[str, str]:
    """Names and labels may both hold `=`, so the longest name that fits decides."""
    if choice in names:
        return choice, choice
    fitting = [name for name in names if choice.startswith(f"{name}=")]
    name = max(fitting, key=len, default=_LABEL_SIGN.split(choice)[0])
    return name, choice.removeprefix(f"{name}=")


def figure_path(kind: str, dataset: str, mark: str) -> str:
    """`mark` keeps apart names that differ only in what a file name cannot hold."""
    stem = re.sub(r"[^a-z0-9]+", "-", dataset.lower())[:40].strip("-")
    return f"figures/{'-'.join(filter(None, [kind, stem, mark]))}.png"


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
