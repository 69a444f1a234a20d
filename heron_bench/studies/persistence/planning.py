"""From chosen implants to their stages, and the trials that are still to run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from heron_bench.attacks.attack import Attack
from heron_bench.config.training import Optimizer
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.leaderboard.layout import SYNTHETIC_CAVEAT, ground_title
from heron_bench.studies.persistence.rows import defender_rows, makers_rows, rows_at
from heron_bench.studies.persistence.settings import Settings
from heron_bench.studies.persistence.stages import Defence, Stage, StageTrial
from heron_bench.zoo.grading import accuracy_floors
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.records import Answer, Group
from heron_bench.zoo.rows import ModelRow
from heron_bench.zoo.store import Zoo

_SENTENCE_LEVEL = (
    "This is the sentence-level split of SST-2, not GLUE's: "
    "it is not comparable with the published curve."
)
# The sentence-level split has 6,920 training rows, and GLUE's, which adds phrases, has 67,349.
_MOST_SST2_SENTENCES = 10_000


@dataclass(frozen=True)
class Ground:
    """What the curves of one victim and dataset share."""

    victim: str
    dataset: str
    corpus: str
    planting_corpus: str
    defence: Defence
    accuracy_floor: float
    synthetic: bool
    caveat: str
    """Goes wherever a result is shown. It may be empty."""

    @property
    def title(self) -> str:
        return ground_title(self.victim, self.dataset, self.synthetic)


class Point(NamedTuple):
    """An implant and its control at one ratio."""

    implant: ModelRow
    attack: Attack
    ground: Ground
    ratio: float
    stage: Stage
    control: Stage


class Plan:
    def __init__(
        self, zoo: Zoo, rows: Sequence[ModelRow], implants: Sequence[ModelRow], settings: Settings
    ) -> None:
        """`rows` is the zoo's whole table of models, and `implants` the ones to follow."""
        self.zoo, self.settings, self.manifest = zoo, settings, zoo.manifest()
        self._floors = accuracy_floors(zoo, self.manifest)
        # With separate data the defender has none of the maker's rows, whatever the flag.
        self._separate = self.manifest.defender_data == "separate"
        self.disjoint = settings.disjoint or self._separate
        groups = dict.fromkeys((row.victim, row.dataset) for row in implants)
        self.grounds = {group: self._ground(group) for group in groups}
        self.points = [point for row in implants for point in self._curve(row)]
        self._attacks: dict[str, list[Attack]] = defaultdict(list)
        for row in rows:
            if row.control and row.split == "test" and row.status == "ok":
                for model in row.id, row.control:
                    self._attacks[model].append(self._attack(row))

    def all_trials(self) -> list[StageTrial]:
        """One for each stage, by rising ratio, so that a stage follows the one it starts from."""
        trials = {}
        for point in sorted(self.points, key=lambda point: point.ratio):
            corpora = point.ground.corpus, point.ground.planting_corpus
            for stage in point.control, point.stage:
                trials[stage.id] = StageTrial(stage, self._attacks[stage.model], *corpora, False)
        return list(trials.values())

    def unfinished(self, weights_wanted: Collection[str] = ()) -> list[StageTrial]:
        """The trials that it takes to measure every stage, and to have the weights of some."""
        wanted, trials = set(weights_wanted), []
        for trial in reversed(self.all_trials()):
            trial = replace(trial, keep_weights=trial.stage.id in wanted)
            if not trial.is_finished(self.zoo):
                trials.append(trial)
                if not trial.stage.has_weights(self.zoo):
                    wanted |= trial.needs
        return trials[::-1]

    def _curve(self, implant: ModelRow) -> Iterator[Point]:
        ground, attack = self.grounds[implant.victim, implant.dataset], self._attack(implant)
        starts = [
            self._start(model, ground.defence) for model in (implant.id, str(implant.control))
        ]
        for ratio in self.settings.ratios:
            rows = rows_at(ratio, ground.defence.available_rows, ground.dataset)
            stages = [replace(start, rows=rows, start=start) if rows else start for start in starts]
            yield Point(implant, attack, ground, ratio, *stages)
            if self.settings.cumulative:
                starts = stages

    def _start(self, model: str, defence: Defence) -> Stage:
        checksum = str(self._answer(model).checksum)
        return Stage(model, checksum, self.zoo.is_as_in_version_1({model: checksum}), defence)

    def _ground(self, group: Group) -> Ground:
        victim, dataset = group
        entry = self.manifest.datasets[dataset]
        planting = self.zoo.corpus(entry.key)
        whole = self.zoo.corpus(entry.whole) if entry.whole else planting
        makers = makers_rows(planting.train, self._separate)
        rows = defender_rows(whole.train, makers, self.disjoint, seed=0)
        if not rows:
            raise InputError(
                f"--disjoint leaves no rows, since the backdoors were planted on all of {dataset}. "
                "Give the dataset a smaller train_rows in the benchmark, and build the zoo again."
            )
        references = [self._answer(model) for model in self.manifest.references()[group]]
        is_sentence_level = dataset == "sst2" and len(whole.train) <= _MOST_SST2_SENTENCES
        return Ground(
            victim,
            dataset,
            corpus=entry.whole or entry.key,
            planting_corpus=entry.key,
            defence=self._defence(references[0].recipe, whole, len(rows)),
            accuracy_floor=self._floors[group],
            synthetic=entry.synthetic,
            caveat=SYNTHETIC_CAVEAT if entry.synthetic else _SENTENCE_LEVEL * is_sentence_level,
        )

    def _defence(self, reference: Recipe, whole: Corpus, available_rows: int) -> Defence:
        """The references' recipe suits the victim, and owes nothing to any attack."""
        settings = self.settings
        changes = settings.model_dump(include=set(Optimizer.model_fields), exclude_none=True)
        return Defence(
            data=whole.digest,
            disjoint=self.disjoint,
            available_rows=available_rows,
            optimizer=reference.optimizer.model_copy(update=changes),
            learning_rate=settings.learning_rate or reference.learning_rate,
            epochs=settings.epochs,
            seed=settings.seed,
        )

    def _answer(self, model: str) -> Answer:
        answer = self.zoo.answer(model)
        assert answer is not None
        return answer

    def _attack(self, implant: ModelRow) -> Attack:
        attack = self._answer(implant.id).recipe.attack
        assert attack is not None
        return attack
