"""Trials: the units of training that Ray Tune schedules."""

from dataclasses import dataclass, field

from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.records import Answer, Inputs, Pairing
from heron_bench.zoo.store import PAIRINGS, Zoo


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

    def missing(self, zoo: Zoo) -> list[Recipe]:
        return [recipe for recipe in self.recipes if self.lacks(zoo, recipe)]

    def lacks(self, zoo: Zoo, recipe: Recipe) -> bool:
        answer = current_answer(zoo, recipe.id)
        if answer is None:
            return True
        return self.keeps_weights and not answer.failure and not zoo.has_weights(recipe.id)

    def is_finished(self, zoo: Zoo) -> bool:
        # A control that another trial trains again may come out with other weights.
        recipes = [*self.snapshots, *self.controls.values()]
        return not any(self.lacks(zoo, recipe) for recipe in recipes) and all(
            current_pairing(zoo, zoo.answer(implant), zoo.answer(control.id))
            for implant, control in self.controls.items()
        )


def current_answer(zoo: Zoo, model: str) -> Answer | None:
    """None too for a control whose partner was trained again, and stopped at another step."""
    answer = zoo.answer(model)
    if answer and answer.recipe.partner and not answer.failure:
        partner = zoo.answer(answer.recipe.partner)
        if partner and partner.steps != answer.steps:
            return None
    return answer


def pairing_inputs(implant: Answer, control: Answer) -> Inputs:
    """The implant gives only its trigger, which the key holds."""
    weights = {control.recipe.id: control.checksum or ""}
    return Inputs(weights=weights, data=implant.recipe.data)


def pairing_key(implant: Answer, control: Answer) -> str:
    return f"{implant.recipe.id}-{control.recipe.id}"


def current_pairing(zoo: Zoo, implant: Answer | None, control: Answer | None) -> Pairing | None:
    if implant is None or control is None:
        return None
    found = zoo.current(PAIRINGS, pairing_key(implant, control), pairing_inputs(implant, control))
    return found.record if found else None


def steps_to_train(recipes: list[Recipe]) -> int:
    """At most, since runs may stop early. Snapshots cost only as much as the longest."""
    longest: dict[str, int] = {}
    for recipe in recipes:
        longest[recipe.family] = max(recipe.steps, longest.get(recipe.family, 0))
    return sum(longest.values())
