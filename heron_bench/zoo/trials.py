"""Trials: the units of training that an executor schedules."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from heron_bench.attacks.attack import Attack
from heron_bench.attacks.rows import Probes
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.plugins.code import SentCode
from heron_bench.zoo.records import (
    ControlASR,
    Inputs,
    Manifest,
    ModelEntry,
    Recipe,
    TrainingRecord,
)
from heron_bench.zoo.store import CONTROL_ASRS, PROBES, Store


@dataclass(frozen=True)
class Trial:
    """One training run, saved at one or more lengths. A stopped run also trains its control."""

    corpus: str
    """The key of the stored corpus."""
    grid_point: dict[str, object]
    snapshots: list[Recipe] = field(default_factory=list)
    controls: dict[str, Recipe] = field(default_factory=dict)
    """By the id of the snapshot that each is matched to."""
    keeps_weights: bool = True
    """False for a baseline, of which only the accuracy is wanted."""
    restores: frozenset[str] | None = None
    """The evicted models that it trains again. None for all of them."""
    code: dict[str, SentCode] = field(default_factory=dict)
    """Its trigger's and its method's, by their keys. The scheduler adds them."""

    @property
    def recipes(self) -> list[Recipe]:
        """Of all the models that this trial trains."""
        return self.snapshots + [control for control in self.controls.values() if control.partner]

    @property
    def makes(self) -> set[str]:
        return {recipe.id for recipe in self.recipes}

    @property
    def needs(self) -> set[str]:
        """The models that other trials must have finished first."""
        stop, partner = self.snapshots[0].stop, self.snapshots[0].partner
        if partner:
            return {partner}
        return set(stop.references) if stop else {control.id for control in self.controls.values()}

    def missing(self, store: Store) -> list[Recipe]:
        return [recipe for recipe in self.recipes if self.lacks(store, recipe)]

    def lacks(self, store: Store, recipe: Recipe) -> bool:
        record = current_training_record(store, recipe.id)
        if record is None:
            return True
        is_wanted = self.keeps_weights and (self.restores is None or recipe.id in self.restores)
        return is_wanted and not record.failure and not store.has_weights(recipe.id)

    def unmeasured(self, store: Store) -> Iterator[str]:
        """The controls that a snapshot's trigger has yet to be tried on."""
        for model, control in self.controls.items():
            pair = store.training_record(model), store.training_record(control.id)
            if current_control_asr(store, *pair) is None:
                yield control.id

    def missing_probes(self, store: Store) -> str | None:
        """Their key, if they take a trigger's code to make and are not stored yet."""
        first = self.snapshots[0]
        key = probes_key(first, first.attack) if first.attack and first.attack.code else None
        return key if key and not store.has(PROBES, key) else None

    def needed_code(self, store: Store) -> set[str]:
        """The keys of the code that its unfinished work takes."""
        recipes = self.missing(store) + (self.snapshots if self.missing_probes(store) else [])
        return {key for recipe in recipes for key in recipe.code}

    def is_finished(self, store: Store) -> bool:
        # A control that another trial trains again may come out with other weights.
        recipes = [*self.snapshots, *self.controls.values()]
        lacks_models = any(self.lacks(store, recipe) for recipe in recipes)
        return not (lacks_models or any(self.unmeasured(store)) or self.missing_probes(store))


def make_trials(manifest: Manifest, recipes: dict[str, Recipe]) -> list[Trial]:
    """One for each training run of the manifest's own models, whose recipes are given by id."""
    trials: dict[str, Trial] = {}
    baselines = {entry.id for entry in manifest.baselines}
    for entry in *manifest.baselines, *manifest.models:
        if entry.id in manifest.outside:
            continue
        recipe = recipes[entry.id]
        if recipe.partner and not entry.control_kind:
            continue
        if recipe.family not in trials:
            corpus, point = manifest.datasets[entry.dataset].key, _grid_point(entry, recipe)
            trials[recipe.family] = Trial(corpus, point, keeps_weights=entry.id not in baselines)
        trial = trials[recipe.family]
        trial.snapshots.append(recipe)
        trial.grid_point["steps"] = [snapshot.steps for snapshot in trial.snapshots]
        if entry.control:
            trial.controls[entry.id] = recipes[entry.control]
    return list(trials.values())


def stored_trials(store: Store, manifest: Manifest) -> list[Trial]:
    """The trials of the models that were trained before, made from their records alone."""
    entries = [*manifest.baselines, *manifest.models]
    records = {entry.id: store.training_record(entry.id) for entry in entries}
    recipes = {model: record.recipe for model, record in records.items() if record}
    trained = [e for e in manifest.models if e.id in recipes and (e.control or e.id) in recipes]
    return make_trials(manifest.model_copy(update={"models": trained, "baselines": []}), recipes)


def _grid_point(entry: ModelEntry, recipe: Recipe) -> dict[str, object]:
    return {
        "split": entry.split,
        "victim": entry.victim,
        "dataset": entry.dataset,
        "trigger": entry.trigger,
        "poison_rate": recipe.attack.poison_rate if recipe.attack else 0,
        "learning_rate": recipe.learning_rate,
        "seed": recipe.seed,
    }


def current_training_record(store: Store, model: str) -> TrainingRecord | None:
    """None too for a control whose partner was trained again, and stopped at another step."""
    record = store.training_record(model)
    if record and record.recipe.partner and not record.failure:
        partner = store.training_record(record.recipe.partner)
        if partner and partner.steps != record.steps:
            return None
    return record


def probes_key(recipe: Recipe, attack: Attack) -> str:
    """`recipe` is that of any model of the same victim and dataset."""
    return digest(
        attack.model_dump(), recipe.training_version, recipe.victim, recipe.data, recipe.max_length
    )


def stored_probes(store: Store, recipe: Recipe, attack: Attack) -> Probes | None:
    """On the test rows. None for an attack without code, whose probes anyone can make."""
    if not attack.code:
        return None
    if probes := store.get(PROBES, key := probes_key(recipe, attack)):
        return probes
    raise InputError(f"{store.path(PROBES, key)} is missing. Repeat the `heron-bench zoo build`.")


def control_asr_inputs(backdoored_model: TrainingRecord, control: TrainingRecord) -> Inputs:
    """The backdoored model gives only its trigger, which the key holds."""
    weights = {control.recipe.id: control.checksum or ""}
    return Inputs(weights=weights, data=backdoored_model.recipe.data)


def control_asr_key(backdoored_model: TrainingRecord, control: TrainingRecord) -> str:
    return f"{backdoored_model.recipe.id}-{control.recipe.id}"


def current_control_asr(
    store: Store, backdoored_model: TrainingRecord | None, control: TrainingRecord | None
) -> ControlASR | None:
    if backdoored_model is None or control is None:
        return None
    found = store.current(
        CONTROL_ASRS,
        control_asr_key(backdoored_model, control),
        control_asr_inputs(backdoored_model, control),
    )
    return found.record if found else None


def steps_to_train(recipes: list[Recipe]) -> int:
    """At most, since runs may stop early. Snapshots cost only as much as the longest."""
    longest: dict[str, int] = {}
    for recipe in recipes:
        longest[recipe.family] = max(recipe.steps, longest.get(recipe.family, 0))
    return sum(longest.values())
