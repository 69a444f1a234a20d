"""From a benchmark to the recipes of its models, and the trials that train them."""

import logging
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import mode
from typing import Any

from heron_bench.attacks.triggers import AttackDrawer
from heron_bench.config.file import BenchmarkFile
from heron_bench.config.schema import (
    Benchmark,
    Point,
    References,
    Span,
    TriggerSpec,
    grid_name,
    reference_rate,
)
from heron_bench.data.builtin import PUBLIC, SYNTHETIC
from heron_bench.data.corpus import (
    LARGEST_SHARE,
    SMALLEST_SHARE,
    Corpus,
    Part,
    Parts,
    Sample,
    sampled,
)
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed
from heron_bench.zoo.benchmark import source_of
from heron_bench.zoo.quality import model_rows
from heron_bench.zoo.records import (
    DatasetEntry,
    Group,
    Manifest,
    ModelEntry,
    Precision,
    Recipe,
    Split,
    Stop,
)
from heron_bench.zoo.selection import Selection, narrowed_manifest
from heron_bench.zoo.store import DATASETS, MANIFEST, PRECISIONS, TRAINING_RECORDS, Store
from heron_bench.zoo.trials import Trial, make_trials
from heron_bench.zoo.triggers import Triggers, check_before_training
from heron_bench.zoo.victims import Victim, find_victim, store_victim

_REFERENCE_EPOCHS = 3
_FEWEST_REFERENCE_STEPS = 300
_REFERENCE_STEPS_PER_CLASS = 30
_BASELINES = 2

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
        earlier = {
            entry.id
            for entry in whole.models
            if entry.control
            and entry.id in finished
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
        _GroupPlanner(
            benchmark,
            victim,
            dataset,
            corpus,
            triggers.drawers(victim, dataset),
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


class _GroupPlanner:
    """Plans one victim on one dataset.

    A seed depends on its model's own settings, never on its place in a list, so a benchmark can
    grow and keep what it has.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        victim: Victim,
        dataset: str,
        corpus: Corpus,
        drawers: dict[str, AttackDrawer],
        stored_stop: Stop | None,
    ) -> None:
        self.entries: dict[str, ModelEntry] = {}
        self.baselines: list[ModelEntry] = []
        self.recipes: dict[str, Recipe] = {}
        self._benchmark, self._optimizer = benchmark, benchmark.optimizer
        self.victim, self.dataset = victim, dataset
        self.corpus, self._drawers = corpus, drawers
        self._parts = Parts(corpus.train) if benchmark.defender_data == "separate" else None
        baselines = tuple(map(self._add_reference, range(benchmark.references.models)))
        if self._parts:
            baselines = tuple(map(self._add_baseline, range(_BASELINES)))
        self._stop = self._accuracy_stop(baselines, stored_stop)
        for trigger in benchmark.triggers:
            # Two intensities with the same values get models of their own.
            copies: Counter[object] = Counter()
            for point in benchmark.points(trigger):
                copies[point[1:]] += 1
                for replicate in range(benchmark.replicates):
                    self._add_pair("test", trigger, point, (replicate, copies[point[1:]]))
        for pair in range(benchmark.calibration.models // 2 if benchmark.calibration else 0):
            self._add_calibration_pair(pair)

    def _add_reference(self, replicate: int) -> str:
        sample = Sample(part="defender") if self._parts else None
        seed = self._seed("reference", replicate)
        return self._add_clean(self._benchmark.references, sample, seed).id

    def _add_baseline(self, replicate: int) -> str:
        """It owes nothing to the defender's settings, which could otherwise lower the bar."""
        seed = self._seed("baseline", replicate)
        recipe = self._add_clean(References(), self._sample("maker", seed, seed), seed)
        self.baselines.append(self.entries.pop(recipe.id))
        return recipe.id

    def _add_clean(self, stated: References, sample: Sample | None, seed: int) -> Recipe:
        rate = stated.learning_rate or reference_rate(self.victim.width)
        steps = _FEWEST_REFERENCE_STEPS
        if sample:
            steps = max(steps, _REFERENCE_STEPS_PER_CLASS * len(self.corpus.label_names))
        enough = math.ceil(steps / self._optimizer.steps(self._size(sample), 1))
        epochs = stated.epochs or max(_REFERENCE_EPOCHS, enough)
        recipe = self._recipe(_rounded(rate), epochs, seed, sample)
        self._add(recipe, "reference", epochs)
        return recipe

    def _accuracy_stop(self, baselines: tuple[str, ...], stored: Stop | None) -> Stop:
        """The zoo's own, if it is strict enough, so that settings for grading retrain nothing."""
        tolerance = self._benchmark.accuracy_tolerance
        if stored and stored.references[0] == baselines[0]:
            if stored.accuracy_tolerance <= tolerance:
                return stored
            log.warning(
                "On %s, the runs with stop_at_asr are trained again, since they stopped at an "
                "accuracy_tolerance of %g. The old ones are kept.",
                *(self.dataset, stored.accuracy_tolerance),
            )
        return Stop(success_rate=1, references=baselines, accuracy_tolerance=tolerance)

    def _add_calibration_pair(self, pair: int) -> None:
        benchmark = self._benchmark
        assert benchmark.calibration is not None
        turn, index = divmod(pair, len(benchmark.triggers))
        trigger = benchmark.triggers[index]
        if benchmark.calibration.mix_intensities:
            points = benchmark.points(trigger)
            point = points[(turn + index) % len(points)]
        else:
            generator = random.Random(self._seed("calibration", trigger.name, turn))

            def draw(span: Span) -> float:
                return min(max(_rounded(generator.uniform(span.min, span.max)), span.min), span.max)

            ranges = benchmark.calibration
            rates: Span = ranges.learning_rate
            if self._parts and "learning_rate" not in ranges.model_fields_set:
                scale = reference_rate(self.victim.width) / reference_rate(768)
                rates = Span(min=rates.min * scale, max=rates.max * scale)
            values = draw(ranges.poison_rate), draw(rates), draw(ranges.epochs)
            point = Point("", *values, stop_at_asr=None)
        self._add_pair("calibration", trigger, point, turn)

    def _add_pair(
        self, split: Split, trigger: TriggerSpec, point: Point, replicate: object
    ) -> None:
        name, poison_rate, learning_rate, epochs, stop_at_asr = point
        # At a constant rate, a short run is the start of a longer one with the same seed.
        is_snapshot = self._optimizer.schedule == "constant" and stop_at_asr is None
        run = (split, trigger.name, learning_rate, None if is_snapshot else epochs, replicate)
        seed = self._seed(*run, poison_rate, stop_at_asr)
        stop = self._stop.model_copy(update={"success_rate": stop_at_asr}) if stop_at_asr else None
        attack = self._drawers[trigger.name].draw(split, poison_rate, seed)
        part: Part = "maker" if split == "test" else "defender"
        recipe = partial(
            self._recipe, learning_rate, epochs, freeze_embeddings=trigger.freeze_embeddings
        )
        # The two have rows of their own, but as many, so that they take the same steps.
        backdoored_model = recipe(seed, self._sample(part, run, seed), attack=attack, stop=stop)
        # A clean run of a fixed length can serve every poisoning rate.
        control_seed = self._seed("control", seed if stop else run)
        partner = backdoored_model.id if stop else None
        control = recipe(control_seed, self._sample(part, run, control_seed), partner=partner)

        base, is_grid, _ = name.partition("/")
        control_name = grid_name(base, 0, learning_rate, epochs) if is_grid and not stop else name
        graded = split == "test"
        self._add(backdoored_model, split, epochs, name if graded else None, trigger, control)
        if control.id not in self.entries:
            self._add(control, split, epochs, control_name if graded else None)

    def _seed(self, *parts: object) -> int:
        return derive_seed(self._benchmark.seed, self.victim.name, self.dataset, *parts)

    def _sample(self, part: Part, run: object, seed: int) -> Sample | None:
        if self._parts is None:
            return None
        draw = random.Random(self._seed("share", run)).random()
        share = round(SMALLEST_SHARE + draw * (LARGEST_SHARE - SMALLEST_SHARE), 3)
        return Sample(part=part, share=share, seed=derive_seed(seed, "sample"))

    def _size(self, sample: Sample | None) -> int:
        return self._parts.size(sample) if self._parts and sample else len(self.corpus.train)

    def _recipe(
        self, learning_rate: float, epochs: float, seed: int, sample: Sample | None, **more: Any
    ) -> Recipe:
        return Recipe(
            victim=self.victim.digest,
            data=self.corpus.digest,
            max_length=self._benchmark.max_length,
            optimizer=self._optimizer,
            learning_rate=learning_rate,
            steps=self._optimizer.steps(self._size(sample), epochs),
            seed=seed,
            sample=sample,
            **more,
        )

    def _add(
        self,
        recipe: Recipe,
        split: Split,
        epochs: float,
        intensity: str | None = None,
        trigger: TriggerSpec | None = None,
        control: Recipe | None = None,
    ) -> None:
        if recipe.id in self.entries:
            raise InputError(
                f"On {self.dataset}, {epochs:g} epochs come to the same {recipe.steps} steps as "
                "another value of epochs. Keep one of the two."
            )
        self.recipes[recipe.id] = recipe
        self.entries[recipe.id] = ModelEntry(
            id=recipe.id,
            split=split,
            victim=self.victim.name,
            dataset=self.dataset,
            trigger=trigger.name if trigger else None,
            intensity=intensity,
            epochs=epochs,
            control=control.id if control else None,
        )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
