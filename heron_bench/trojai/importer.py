"""Importing the sentiment models of a dataset in TrojAI's round 9 layout."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from heron_bench.data.tables import Table
from heron_bench.errors import InputError
from heron_bench.logs import Progress
from heron_bench.models.opener import Untrusted, open_checkpoint
from heron_bench.outside.checks import OutsideModel, load_outside_model
from heron_bench.outside.importer import Importer, ZooDataset, corpus_from, measure, near_chance
from heron_bench.outside.labels import class_names
from heron_bench.trojai import layout
from heron_bench.trojai.layout import Archive, ArchivedModel, pooled_examples
from heron_bench.trojai.pickles import unpickle_checkpoint
from heron_bench.zoo.outside import outside_corpus
from heron_bench.zoo.store import Store
from heron_bench.zoo.victims import Victim, hub_victim

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportRequest:
    """The fields are the flags of `zoo import`."""

    archive: Archive
    allow_pickle: bool = False
    dataset: str | None = None
    data: tuple[Path, Table] | None = None
    download_bases: bool = False


def import_models(store: Store, request: ImportRequest, progress: Progress) -> int:
    """Returns how many were new. The zoo is locked only once the first one is checked."""
    models = request.archive.models
    if not request.allow_pickle:
        raise InputError(
            f"The {len(models)} models in {request.archive.root} are pickles, a format that can "
            "carry code. Pass --allow-pickle if you trust where they came from."
        )
    names = {model.dataset for model in models}
    if len(names) > 1 and (request.dataset or request.data):
        raise InputError(
            f"These models are for {len(names)} datasets ({', '.join(sorted(names))}), so one "
            "--dataset or --data cannot serve them."
        )
    importer, new = Importer(store), 0
    datasets: dict[str, ZooDataset] = {}
    victims = {
        name: _victim(importer, name, request.download_bases)
        for name in sorted({model.architecture for model in models})
    }
    advance = progress("Importing", len(models), len(models))
    with ExitStack() as held:
        for index, listed in enumerate(models):
            with _opened(listed) as outside:
                if listed.dataset not in datasets:
                    datasets[listed.dataset] = _dataset(importer, request, listed, outside)
                victim, dataset = victims[listed.architecture], datasets[listed.dataset]
                importer.check(outside, victim, dataset)
                # TrojAI's triggers may work in one half of a text only, so no rate is measured.
                metrics = measure(outside, dataset, declared=None)
                if complaint := near_chance(outside, dataset, metrics):
                    log.warning("%s", complaint)
                if index == 0:
                    held.enter_context(store.locked())
                _, is_new = importer.add(outside, victim, dataset, listed.declared, metrics)
            if is_new:
                new += 1
            advance(1, 1)
    return new


@contextmanager
def _opened(listed: ArchivedModel) -> Iterator[OutsideModel]:
    origin = str(listed.folder.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        unpickled = Path(scratch) / "unpickled"
        unpickle_checkpoint(listed.folder / layout.MODEL, listed.tokenizer, unpickled)
        try:
            checkpoint = open_checkpoint(str(unpickled), Untrusted(Path(scratch) / "model"))
        except InputError as error:
            raise InputError(str(error).replace(str(unpickled), origin)) from None
        yield load_outside_model(replace(checkpoint, name=origin))


def _victim(importer: Importer, name: str, download: bool) -> Victim:
    stored = importer.stored_victim(name)
    if stored is None and download:
        return hub_victim(name, importer.store)
    return stored or importer.victim_without_checkpoint(name)


def _dataset(
    importer: Importer, request: ImportRequest, listed: ArchivedModel, outside: OutsideModel
) -> ZooDataset:
    name, notes = request.dataset or listed.dataset, listed.notes
    if request.data:
        return importer.new_dataset(name, corpus_from(outside, *request.data))
    if stored := importer.stored_dataset(name):
        return stored
    rows = pooled_examples(
        [each for each in request.archive.models if each.dataset == listed.dataset]
    )
    classes = len(class_names(outside.model))
    if strangers := set(rows.labels) - set(range(classes)):
        raise InputError(
            f"The examples of {name} have the label {min(strangers)}, and {listed.folder} has "
            f"{classes} classes. Give other texts with --data."
        )
    if notes is None:
        return importer.new_dataset(
            name, outside_corpus(name, list(map(str, range(classes))), rows)
        )
    corpus = outside_corpus(name, notes.label_names, rows)
    return importer.new_dataset(name, corpus, notes.synthetic, notes.credit)
