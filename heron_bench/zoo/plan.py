"""From a benchmark to the recipes of its models, and the trials that train them."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import mode

from heron_bench.config.file import BenchmarkFile
from heron_bench.data.builtin import PUBLIC, SYNTHETIC
from heron_bench.data.corpus import (
    Corpus,
    sampled,
)
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError
from heron_bench.zoo.benchmark import source_of
from heron_bench.zoo.quality import model_rows
from heron_bench.zoo.recipes import GroupPlanner
from heron_bench.zoo.records import (
    DatasetEntry,
    Group,
    Manifest,
    Precision,
    Recipe,
    Stop,
)
from heron_bench.zoo.selection import Selection, narrowed_manifest
from heron_bench.zoo.store import DATASETS, MANIFEST, PRECISIONS, TRAINING_RECORDS, Store
from heron_bench.zoo.trials import Trial, make_trials
from heron_bench.zoo.triggers import Triggers, check_before_training
from heron_bench.zoo.victims import Victim, find_victim, store_victim

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildPlan:
    manifest: Manifest
    recipes: dict[str, Recipe]
    """By id."""
    victims: list[Victim]
    corpora: dict[str, Corpus]
    wholes: dict[str, Corpus]
    """The sampled corpora with all their training rows, which a defender fine-tunes on."""
    selection: Selection = field(default_factory=Selection)

    @cached_property
    def trials(self) -> list[Trial]:
        return make_trials(self.selection.of(self.manifest), self.recipes)

    def part(self, selection: Selection, store: Store) -> "BuildPlan":
        """Trains only what is selected. The zoo also keeps the other parts that it has finished."""
        whole, part = self.manifest, selection.of(self.manifest)
        if part is whole:
            return self
        finished = {row.id for row in model_rows(store, whole)}
        lacking = {(e.group, e.split) for e in whole.models if e.id not in finished}
        unfinished_partners = {e.partner for e in whole.models if e.id not in finished}
        earlier = {
            entry.id
            for entry in whole.models
            if entry.control
            and entry.id in finished
            and entry.id not in unfinished_partners
            and (entry.group, "reference") not in lacking
            and (entry.split == "test" or (entry.group, "calibration") not in lacking)
        }
        manifest = narrowed_manifest(whole, earlier | {entry.id for entry in part.models})
        return replace(self, manifest=manifest, selection=selection)

    def save(self, store: Store) -> None:
        """Make this the zoo's current benchmark, and store all that its trials will read."""
        for victim in self.victims:
            store_victim(victim, store)
        for corpus in [*self.corpora.values(), *self.wholes.values()]:
            if not store.has(DATASETS, corpus.key):
                store.put(DATASETS, corpus.key, corpus)
        before = store.get(MANIFEST)
        if before and before.models and before.benchmark != self.manifest.benchmark:
            log.warning(
                "This zoo now holds %s. The models of %s are kept: build it to switch back.",
                *(self.manifest.benchmark, before.benchmark),
            )
        if before and before.format_version == 1:
            _settle_precisions(store)
        store.put(MANIFEST, "", self.manifest)


def _settle_precisions(store: Store) -> None:
    """A zoo of version 1 did not note what `auto` meant, so most of its models decide."""
    used: dict[str, Counter[str]] = defaultdict(Counter)
    for record in (
        store.training_record(key) for key in store.keys(TRAINING_RECORDS) if "-" not in key
    ):
        if record and record.recipe.optimizer.precision == "auto":
            used[record.recipe.victim][record.versions["precision"]] += 1
    for victim, counts in used.items():
        store.put_first(
            PRECISIONS, victim, Precision.model_validate({"auto": mode(counts.elements())})
        )


def plan_zoo(
    source: BenchmarkFile, store: Store, data_dir: Path | None = None, dry_run: bool = False
) -> BuildPlan:
    """Check a benchmark against its data and victims, and lay out its zoo. Writes nothing."""
    benchmark = source.benchmark
    rewrites = sorted(
        {trigger.family for trigger in benchmark.triggers if trigger.uses_dataset_rewrites}
    )
    triggers, before = Triggers(source, store), store.get(MANIFEST)
    separate = benchmark.defender_data == "separate"
    corpora, wholes, victims = {}, {}, []
    for index, dataset in enumerate(benchmark.datasets):
        with source.blaming(("datasets", index)):
            unsampled = dataset.model_copy(update={"train_rows": None})
            corpus = load_corpus(unsampled, data_dir, rewrites, source.folder, separate)
            if dataset.train_rows:
                wholes[dataset.name] = corpus
                corpus = sampled(dataset.name, corpus, dataset.train_rows, separate)
        corpora[dataset.name] = corpus
        if seen := len(corpus.report) - len(corpus.unseen_report):
            log.warning(
                "%s: %d of %d test rows are training rows too, and are left out of the test set.",
                *(dataset.name, seen, len(corpus.report)),
            )
        triggers.prepare(dataset.name, corpora[dataset.name])
    for index, name in enumerate(benchmark.victims):
        with source.blaming(("victims", index)):
            victims.append(find_victim(name, source.folder, store, weights=not dry_run))
            if victims[-1].name in [other.name for other in victims[:-1]]:
                raise InputError(f'Two folders are called "{victims[-1].name}". Rename one.')
    for name in corpora:
        corpora[name] = triggers.rewrite(name, corpora[name], victims)
        if name in wholes:
            wholes[name] = _with_held_out_rewrites(wholes[name], corpora[name])
    groups = [
        GroupPlanner(
            benchmark,
            victim,
            dataset,
            corpus,
            triggers.drawers(victim, dataset),
            triggers.methods,
            _stored_stop(store, before, (victim.name, dataset)),
        )
        for victim in victims
        for dataset, corpus in corpora.items()
    ]
    for group in groups:
        untrained = [r for r in group.recipes.values() if store.training_record(r.id) is None]
        check_before_training(source, group.victim, group.dataset, group.corpus, untrained)
    builtins = {dataset.name for dataset in benchmark.datasets if dataset.is_builtin}
    manifest = Manifest(
        benchmark=benchmark.name,
        source=source_of(source, store),
        defender_data=benchmark.defender_data,
        victims={victim.name: victim.digest for victim in victims},
        datasets={
            name: DatasetEntry(
                key=corpus.key,
                whole=wholes[name].key if name in wholes else None,
                examples=corpus.examples_digest,
                classes=len(corpus.label_names),
                synthetic=name in builtins and name == SYNTHETIC,
                credit=PUBLIC[name].credit if name in builtins & set(PUBLIC) else None,
            )
            for name, corpus in corpora.items()
        },
        triggers=triggers.families,
        intensities=list(
            dict.fromkeys(
                p.name for trigger in benchmark.triggers for p in benchmark.points(trigger)
            )
        ),
        detectors=list(benchmark.detectors),
        accuracy_tolerance=benchmark.accuracy_tolerance,
        models=[entry for group in groups for entry in group.entries.values()],
        code=triggers.code or None,
        baselines=[entry for group in groups for entry in group.baselines],
    )
    was_shared = before and (before.benchmark, before.defender_data) == (benchmark.name, "shared")
    if separate and was_shared:
        log.warning(
            "The models of this zoo were trained with shared data, and the benchmark now has "
            "separate data, so new ones are needed. The old ones are kept: to go on with them, "
            "add `defender_data: shared` to %s.",
            "the benchmark" if manifest.source else "a copy of the benchmark",
        )
    recipes = {model: recipe for group in groups for model, recipe in group.recipes.items()}
    return BuildPlan(manifest, recipes, victims, corpora, wholes)


def _stored_stop(store: Store, before: Manifest | None, group: Group) -> Stop | None:
    """The stop that the zoo's models of one victim and dataset were trained with."""
    for entry in before.models if before else ():
        record = store.training_record(entry.id) if entry.group == group and entry.control else None
        if record and (stop := record.recipe.stop):
            return stop if all(map(store.training_record, stop.references)) else None
    return None


def _with_held_out_rewrites(whole: Corpus, sample: Corpus) -> Corpus:
    """A defender trains on clean rows, and measures the same held-out ones."""
    for kind in sample.train.rewrites:
        if kind not in whole.train.rewrites:
            held_out = [rows.rewrites[kind] for rows in sample.splits[1:]]
            whole = whole.with_rewrites(kind, [[None] * len(whole.train), *held_out])
    return whole
