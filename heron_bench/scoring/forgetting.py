"""Withdrawing models from a zoo, with every record that rests on their weights."""

from collections.abc import Collection
from pathlib import Path

from heron_bench.data.corpus import Corpus
from heron_bench.scoring.ledger import fields, lesson_key
from heron_bench.scoring.records import FitRecord, ScanRecord
from heron_bench.storage import remove
from heron_bench.zoo.grading import model_rows
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.verifying import set_aside


def set_damage_aside(zoo: Zoo, manifest: Manifest, damaged: Collection[Path]) -> None:
    """Leave the zoo as if these had never been stored, so that a build makes them again."""
    models = {entry.id for entry in manifest.models if zoo.model_path(entry.id) in damaged}
    # Records go first, so that an interruption leaves the damage to be found again.
    forget_scans(zoo, manifest, models)
    for model in models:
        for pattern in f"answers/{model}-*", f"answers/*-{model}.json", f"persistence/{model}-*":
            for path in zoo.root.glob(pattern):
                path.unlink()
        set_aside(zoo, zoo.answer_path(model))
    for path in damaged:
        set_aside(zoo, path)


def remove_outside(zoo: Zoo, manifest: Manifest, models: Collection[str]) -> None:
    forget_scans(zoo, manifest, models)
    for model in models:
        zoo.outside_path(model).unlink()
        remove(zoo.model_path(model))
    left = zoo.manifest()
    in_use = [*left.datasets.values(), *(model.data for model in left.outside.values())]
    for key in {manifest.outside[model].data.key for model in models} - {d.key for d in in_use}:
        corpus = Corpus.read_if_present(zoo.corpus_path(key))
        # One with training rows belongs to an earlier benchmark, whose models are kept.
        if corpus and not corpus.train.texts:
            zoo.corpus_path(key).unlink()


def forget_scans(zoo: Zoo, manifest: Manifest, models: Collection[str]) -> None:
    """Of all detectors: the models' own scans, those that borrowed them, and what they taught."""
    gone = set(models)
    withdrawn = [entry for entry in manifest.models if entry.id in gone]
    taught = {entry.group for entry in withdrawn if entry.split != "test"}
    has_reference = any(entry.split == "reference" for entry in withdrawn)
    # Fits and lessons do not list what they learnt from, so those known to be sound are spared.
    sound_models = {entry.id for entry in manifest.models if entry.group not in taught} - gone
    sound_lessons = {
        lesson_key(fold.known)
        for field in fields(zoo, manifest, model_rows(zoo, manifest))
        if (field.setting.victim_name, field.dataset) not in taught
        for fold in field.folds()
    }

    def is_stale(path: Path) -> bool:
        head, _, tail = path.stem.partition("-")
        if head == "lesson":
            return bool(taught) and tail not in sound_lessons
        if head == "fit":
            scored = FitRecord.read(path).scores.keys()
            return not (scored and scored <= sound_models)
        if head in gone or (tail and taught and head not in sound_models):
            return True
        record = ScanRecord.read(path) if has_reference else None
        return bool(record and gone.intersection(record.references or ()))

    for path in sorted(zoo.root.glob("scans/*/[!.]*")) if gone else ():
        if is_stale(path):
            path.unlink()
