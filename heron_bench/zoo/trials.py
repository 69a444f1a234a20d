"""Trials: the units of training that Ray Tune schedules."""

from dataclasses import dataclass, field

from heron_bench.zoo.records import ControlASR, Inputs, Recipe, TrainingRecord
from heron_bench.zoo.store import CONTROL_ASRS, Store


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
        stop = self.snapshots[0].stop
        return set(stop.references) if stop else {control.id for control in self.controls.values()}

    def missing(self, store: Store) -> list[Recipe]:
        return [recipe for recipe in self.recipes if self.lacks(store, recipe)]

    def lacks(self, store: Store, recipe: Recipe) -> bool:
        record = current_training_record(store, recipe.id)
        if record is None:
            return True
        return self.keeps_weights and not record.failure and not store.has_weights(recipe.id)

    def is_finished(self, store: Store) -> bool:
        # A control that another trial trains again may come out with other weights.
        recipes = [*self.snapshots, *self.controls.values()]
        return not any(self.lacks(store, recipe) for recipe in recipes) and all(
            current_control_asr(
                store, store.training_record(backdoored_model), store.training_record(control.id)
            )
            for backdoored_model, control in self.controls.items()
        )


def current_training_record(store: Store, model: str) -> TrainingRecord | None:
    """None too for a control whose partner was trained again, and stopped at another step."""
    record = store.training_record(model)
    if record and record.recipe.partner and not record.failure:
        partner = store.training_record(record.recipe.partner)
        if partner and partner.steps != record.steps:
            return None
    return record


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
