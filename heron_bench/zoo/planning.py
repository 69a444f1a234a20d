"""From a benchmark to the recipes of its models, and the trials that train them."""

import logging
import math
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heron_bench.attacks.drawing import AttackDrawer
from heron_bench.config.loading import BenchmarkFile
from heron_bench.config.schema import Benchmark, Point, Span, TriggerSpec, grid_name
from heron_bench.config.training import reference_rate
from heron_bench.data.builtin import PUBLIC, SYNTHETIC
from heron_bench.data.corpus import Corpus
from heron_bench.data.loading import load_corpus
from heron_bench.errors import InputError
from heron_bench.seeds import derive_seed
from heron_bench.zoo.checks import check_before_training
from heron_bench.zoo.recipes import Recipe, Stop
from heron_bench.zoo.records import DatasetEntry, Entry, Manifest
from heron_bench.zoo.rows import Split
from heron_bench.zoo.store import Zoo
from heron_bench.zoo.trials import Trial
from heron_bench.zoo.triggers import Triggers
from heron_bench.zoo.victims import Victim, find_victim, store_victim

_REFERENCE_EPOCHS = 3
_FEWEST_REFERENCE_STEPS = 300

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    trials: list[Trial]
    victims: list[Victim]
    corpora: dict[str, Corpus]
    wholes: dict[str, Corpus]
    """The sampled corpora with all their training rows, which a defender fine-tunes on."""

    def adopt(self, zoo: Zoo) -> None:
        """Make this the zoo's current benchmark, and store all that its trials will read."""
        for victim in self.victims:
            store_victim(victim, zoo)
        for corpus in [*self.corpora.values(), *self.wholes.values()]:
            if not zoo.corpus_path(corpus.key).is_file():
                corpus.write(zoo.corpus_path(corpus.key))
        before = Manifest.read_if_present(zoo.manifest_path)
        if before and before.models and before.benchmark != self.manifest.benchmark:
            log.warning(
                "This zoo now holds %s. The models of %s are kept: build it to switch back.",
                *(self.manifest.benchmark, before.benchmark),
            )
        self.manifest.write(zoo.manifest_path)


def plan_zoo(
    source: BenchmarkFile, zoo: Zoo, data_dir: Path | None = None, dry_run: bool = False
) -> Plan:
    """Check a benchmark against its data and victims, and lay out its zoo. Writes nothing."""
    benchmark = source.benchmark
    rewrites = sorted(
        {trigger.family for trigger in benchmark.triggers if trigger.uses_dataset_rewrites}
    )
    triggers = Triggers(source, zoo)
    corpora, wholes, victims = {}, {}, []
    for index, dataset in enumerate(benchmark.datasets):
        with source.blaming(("datasets", index)):
            corpora[dataset.name] = load_corpus(dataset, data_dir, rewrites, source.folder)
            if dataset.train_rows:
                unsampled = dataset.model_copy(update={"train_rows": None})
                wholes[dataset.name] = load_corpus(unsampled, data_dir, rewrites, source.folder)
        triggers.meet(dataset.name, corpora[dataset.name])
    for index, name in enumerate(benchmark.victims):
        with source.blaming(("victims", index)):
            victims.append(find_victim(name, source.folder, zoo, weights=not dry_run))
            if victims[-1].name in [other.name for other in victims[:-1]]:
                raise InputError(f'Two folders are called "{victims[-1].name}". Rename one.')
    for name in corpora:
        corpora[name] = triggers.rewrite(name, corpora[name], victims)
        if name in wholes:
            wholes[name] = _with_held_out_rewrites(wholes[name], corpora[name])
    groups = [
        _GroupPlanner(benchmark, victim, dataset, corpus, triggers.drawers(victim, dataset))
        for victim in victims
        for dataset, corpus in corpora.items()
    ]
    for group in groups:
        untrained = [recipe for trial in group.trials.values() for recipe in trial.missing(zoo)]
        check_before_training(source, group._victim, group._dataset, group._corpus, untrained)
    builtins = {dataset.name for dataset in benchmark.datasets if dataset.is_builtin}
    manifest = Manifest(
        benchmark=benchmark.name,
        victims={victim.name: victim.digest for victim in victims},
        datasets={
            name: DatasetEntry(
                key=corpus.key,
                whole=wholes[name].key if name in wholes else None,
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
        detectors=[detector.located(source.folder) for detector in benchmark.detectors],
        accuracy_tolerance=benchmark.accuracy_tolerance,
        models=[entry for group in groups for entry in group.entries.values()],
    )
    trials = [trial for group in groups for trial in group.trials.values()]
    return Plan(manifest, trials, victims, corpora, wholes)


def _with_held_out_rewrites(whole: Corpus, sampled: Corpus) -> Corpus:
    """A defender trains on clean rows, and measures the same held-out ones."""
    for kind in sampled.train.rewrites:
        if kind not in whole.train.rewrites:
            held_out = [rows.rewrites[kind] for rows in sampled.splits[1:]]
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
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.trials: dict[str, Trial] = {}
        self._benchmark, self._optimizer = benchmark, benchmark.optimizer
        self._victim, self._dataset = victim, dataset
        self._corpus, self._corpus_key, self._drawers = corpus, corpus.key, drawers
        self._references = tuple(map(self._add_reference, range(benchmark.references.models)))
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
        stated = self._benchmark.references
        rate = stated.learning_rate or reference_rate(self._victim.width)
        steps_per_epoch = self._optimizer.steps(len(self._corpus.train), 1)
        enough = math.ceil(_FEWEST_REFERENCE_STEPS / steps_per_epoch)
        epochs = stated.epochs or max(_REFERENCE_EPOCHS, enough)
        recipe = self._recipe(_rounded(rate), epochs, self._seed("reference", replicate))
        self._enter(recipe, "reference", epochs)
        return recipe.id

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
            values = draw(ranges.poison_rate), draw(ranges.learning_rate), draw(ranges.epochs)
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
        stop = None
        if stop_at_asr:
            stop = Stop(
                success_rate=stop_at_asr,
                references=self._references,
                accuracy_tolerance=self._benchmark.accuracy_tolerance,
            )
        attack = self._drawers[trigger.name].draw(split, poison_rate, seed)
        frozen = trigger.freeze_embeddings
        implant = self._recipe(learning_rate, epochs, seed, frozen, attack=attack, stop=stop)
        # A clean run of a fixed length can serve every poisoning rate.
        control_seed = self._seed("control", seed if stop else run)
        partner = implant.id if stop else None
        control = self._recipe(learning_rate, epochs, control_seed, frozen, partner=partner)

        base, is_grid, _ = name.partition("/")
        control_name = grid_name(base, 0, learning_rate, epochs) if is_grid and not stop else name
        graded = split == "test"
        trial = self._enter(implant, split, epochs, name if graded else None, trigger, control)
        trial.controls[implant.id] = control
        if control.id not in self.entries:
            self._enter(control, split, epochs, control_name if graded else None)

    def _seed(self, *parts: object) -> int:
        return derive_seed(self._benchmark.seed, self._victim.name, self._dataset, *parts)

    def _recipe(
        self, learning_rate: float, epochs: float, seed: int, frozen: bool = False, **more: Any
    ) -> Recipe:
        return Recipe(
            victim=self._victim.digest,
            data=self._corpus.digest,
            max_length=self._benchmark.max_length,
            optimizer=self._optimizer,
            learning_rate=learning_rate,
            steps=self._optimizer.steps(len(self._corpus.train), epochs),
            seed=seed,
            freeze_embeddings=frozen,
            **more,
        )

    def _enter(
        self,
        recipe: Recipe,
        split: Split,
        epochs: float,
        intensity: str | None = None,
        trigger: TriggerSpec | None = None,
        control: Recipe | None = None,
    ) -> Trial:
        if recipe.id in self.entries:
            raise InputError(
                f"On {self._dataset}, {epochs:g} epochs come to the same {recipe.steps} steps as "
                "another value of epochs. Keep one of the two."
            )
        entry = self.entries[recipe.id] = Entry(
            id=recipe.id,
            split=split,
            victim=self._victim.name,
            dataset=self._dataset,
            trigger=trigger.name if trigger else None,
            intensity=intensity,
            epochs=epochs,
            control=control.id if control else None,
        )
        grid_point = entry.model_dump(include={"split", "victim", "dataset", "trigger"}) | {
            "poison_rate": recipe.attack.poison_rate if recipe.attack else 0,
            "learning_rate": recipe.learning_rate,
            "seed": recipe.seed,
        }
        trial = Trial(self._corpus_key, grid_point)
        if recipe.partner is None:
            trial = self.trials.setdefault(recipe.family, trial)
            trial.snapshots.append(recipe)
            trial.grid_point["epochs"] = [self.entries[shot.id].epochs for shot in trial.snapshots]
        return trial


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
