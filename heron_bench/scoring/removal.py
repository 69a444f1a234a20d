"""Removing outside models from a zoo."""

from collections.abc import Collection

from heron_bench.scoring.records import scans_of
from heron_bench.zoo.records import Manifest
from heron_bench.zoo.store import DATASETS, OUTSIDE, Zoo


def remove_outside(zoo: Zoo, manifest: Manifest, models: Collection[str]) -> None:
    """Delete them with their own scans. Whatever else rested on them is only stale."""
    zoo.disown_version_1(models)
    for model in models:
        for detector in zoo.scanned_by():
            for key in zoo.keys(scans_of(detector)):
                if key.startswith(model):
                    zoo.delete(scans_of(detector), key)
        zoo.delete(OUTSIDE, model)
        zoo.evict(model)
    left = zoo.manifest()
    in_use = [*left.datasets.values(), *(model.data for model in left.outside.values())]
    for key in {manifest.outside[model].data.key for model in models} - {d.key for d in in_use}:
        corpus = zoo.get(DATASETS, key)
        # One with training rows belongs to an earlier benchmark, whose models are kept.
        if corpus and not corpus.train.texts:
            zoo.delete(DATASETS, key)
