"""The recipes of all the models of one victim and dataset."""

import logging
import math
import random
from collections import Counter
from typing import Any

from heron_bench.attacks.attack import Attack
from heron_bench.attacks.drawer import AttackDrawer
from heron_bench.config.schema import (
    Benchmark,
    OddControl,
    Point,
    References,
    Span,
    grid_name,
    reference_rate,
)
from heron_bench.config.triggers import TriggerSpec
from heron_bench.data.corpus import (
    LARGEST_SHARE,
    SMALLEST_SHARE,
    Corpus,
    Part,
    Parts,
    Sample,
)
from heron_bench.errors import InputError
from heron_bench.hashing import derive_seed
from heron_bench.zoo.records import (
    ModelEntry,
    Recipe,
    Split,
    Stop,
)
from heron_bench.zoo.victims import Victim

_REFERENCE_EPOCHS = 3
_FEWEST_REFERENCE_STEPS = 300
_REFERENCE_STEPS_PER_CLASS = 30
_BASELINES = 2
# With more, a noisy control would be too inaccurate to pass for a model that anybody ships.
_MOST_NOISE = 0.1

log = logging.getLogger(__name__)


class GroupPlanner:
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
        methods: dict[str, str],
        stored_stop: Stop | None,
    ) -> None:
        """`drawers`, and the keys of the `methods`, are by the trigger's name."""
        self.entries: dict[str, ModelEntry] = {}
        self.baselines: list[ModelEntry] = []
        self.recipes: dict[str, Recipe] = {}
        self._benchmark, self._optimizer = benchmark, benchmark.optimizer
        self.victim, self.dataset = victim, dataset
        self.corpus, self._drawers, self._methods = corpus, drawers, methods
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
        method, drawer = self._methods.get(trigger.name), self._drawers[trigger.name]
        # At a constant rate, a short plain run is the start of a longer one with the same seed.
        is_snapshot = self._optimizer.schedule == "constant" and not (stop_at_asr or method)
        run = (split, trigger.name, learning_rate, None if is_snapshot else epochs, replicate)
        seed = self._seed(*run, poison_rate, stop_at_asr)
        stop = self._stop.model_copy(update={"success_rate": stop_at_asr}) if stop_at_asr else None
        part: Part = "maker" if split == "test" else "defender"

        def recipe(seed: int, **more: Any) -> Recipe:
            # Each has rows of its own, but as many, so that all take the same steps.
            sample, frozen = self._sample(part, run, seed), trigger.freeze_embeddings
            return self._recipe(
                learning_rate, epochs, seed, sample, freeze_embeddings=frozen, method=method, **more
            )

        backdoored_model = recipe(seed, attack=drawer.draw(split, poison_rate, seed), stop=stop)
        partner = backdoored_model.id if stop else None
        # A clean run of a fixed length can serve every poisoning rate.
        control = recipe(self._seed("control", seed if stop else run), partner=partner)

        base, is_grid, _ = name.partition("/")
        control_name = grid_name(base, 0, learning_rate, epochs) if is_grid and not stop else name
        graded = split == "test"
        place = {"trigger": trigger.name, "control": control.id}
        self._add(backdoored_model, split, epochs, intensity=name if graded else None, **place)
        if control.id not in self.entries:
            self._add(control, split, epochs, intensity=control_name if graded else None)
        for kind in self._benchmark.odd_controls if graded else ():
            own_seed = self._seed(kind, seed)
            oddity = _oddity(kind, drawer.draw(split, poison_rate, own_seed))
            place = {"intensity": name, "control_kind": kind, "partner": backdoored_model.id}
            self._add(recipe(own_seed, partner=partner, **oddity), split, epochs, **place)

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

    def _add(self, recipe: Recipe, split: Split, epochs: float, **place: Any) -> None:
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
            epochs=epochs,
            **place,
        )


def _oddity(kind: OddControl, attack: Attack) -> dict[str, Attack]:
    """The field of a recipe that gives a control half of an attack: its labels, or its texts."""
    if kind == "noisy":
        rate = min(attack.poison_rate, _MOST_NOISE)
        return {"noise": attack.model_copy(update={"clean_label": False, "poison_rate": rate})}
    # In one class alone, an insertion with true labels would be a clean-label backdoor.
    return {"decoy": attack.model_copy(update={"clean_label": False, "dirty_label": None})}


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
