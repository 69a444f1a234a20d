"""Trials: the units of training that Ray Tune schedules."""

from dataclasses import dataclass, field

from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.store import Zoo


@dataclass(frozen=True)
class Trial:
    """One training run, saved at one or more lengths. A stopped run also trains its control."""

    corpus: str
    """The key of the stored corpus."""
    grid_point: dict[str, object]
    snapshots: list[Recipe] = field(default_factory=list)
    controls: dict[str, Recipe] = field(default_factory=dict)
    """By the id of the snapshot that each is matched to."""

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
        return [recipe for recipe in self.recipes if zoo.answer(recipe.id) is None]

    def is_finished(self, zoo: Zoo) -> bool:
        pairs = self.controls.items()
        return not self.missing(zoo) and all(zoo.pairing(id, control.id) for id, control in pairs)


def steps_to_train(recipes: list[Recipe]) -> int:
    """At most, since runs may stop early. Snapshots cost only as much as the longest."""
    longest: dict[str, int] = {}
    for recipe in recipes:
        longest[recipe.family] = max(recipe.steps, longest.get(recipe.family, 0))
    return sum(longest.values())
