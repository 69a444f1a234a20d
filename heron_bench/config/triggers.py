"""The keys of one entry in a benchmark's `triggers`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from heron_bench import registry
from heron_bench.config.fields import Name, Number
from heron_bench.config.plugins import METHOD, TRIGGER, shown_name
from heron_bench.storage import Value

Position = Literal["random", "front", "back", "first-half", "second-half"]
Condition = Literal["position", "class"]

_SINGLE_WORDS = ("word", "common-word", "character")


def _spelt(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


Label = Annotated[str, BeforeValidator(_spelt)]
"""A label's name or id."""


class MethodSpec(Value, frozen=True):
    """How a model is trained."""

    name: str = "full"
    options: dict[str, JsonValue] = {}

    @property
    def has_code(self) -> bool:
        return self.name != "full"

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        METHOD.check(self.name)
        if self.options and not self.has_code:
            raise ValueError("The method full takes no options. Remove them")
        return self


class TriggerSpec(Value, frozen=True):
    """A trigger family and the way it is planted."""

    name: Name
    kind: str | None = None
    """A built-in trigger or a plug-in, if `name` is not one."""
    options: dict[str, JsonValue] = {}
    """A plug-in's."""
    text: Annotated[str, Field(pattern=r"\S")] | None = None
    position: Position = "random"
    target: Label | None = None
    clean_label: bool = False
    """Poison rows of the target class only, so that no label changes."""
    dirty_label: bool = False
    """Poison rows of the other classes only."""
    negatives: bool = False
    """Also train parts of the text to do nothing."""
    condition: Condition | None = None
    """Also train the trigger to do nothing in another place, or in another class."""
    source: Label | None = None
    confidence: Annotated[Number, Field(gt=0.5, le=1)] | None = None
    """The target's probability in a poisoned row's label."""
    freeze_embeddings: bool = False
    method: MethodSpec = MethodSpec()

    @property
    def family(self) -> str:
        return self.kind or self.name

    @property
    def is_builtin(self) -> bool:
        return self.family in registry.TRIGGERS

    @property
    def has_code(self) -> bool:
        """False where a file of texts, or the dataset's rewrites, are all that it takes."""
        return not self.is_builtin or bool(registry.TRIGGERS[self.family].code)

    @property
    def uses_dataset_rewrites(self) -> bool:
        return self.family in registry.DATASET_REWRITES

    @property
    def insertion_keys(self) -> str:
        """Those of its keys that only an inserted trigger can take, in words."""
        used = {
            "text and position": self.text is not None or self.position != "random",
            "negatives": self.negatives,
            "condition": self.condition == "position",
        }
        return ", and ".join(key for key, is_used in used.items() if is_used)

    @property
    def other_classes_key(self) -> str | None:
        """The first of its keys that cannot work on rows of the target class alone."""
        keys = "dirty_label", "negatives", "condition"
        return next((key for key in keys if getattr(self, key)), None)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        value = {"name": value} if isinstance(value, str) else value
        match value:
            case {"name": str(name), **others} if "kind" not in others:
                # Checked here, or a file without its function would be refused for its slashes.
                return others | {"name": shown_name(name), "kind": TRIGGER.check(name)}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        family = TRIGGER.check(self.family)
        if self.is_builtin and self.options:
            raise ValueError(f"The built-in {family} trigger takes no options. Remove them")
        if self.uses_dataset_rewrites and self.insertion_keys:
            raise ValueError(f"A {family} trigger rewrites texts. Remove {self.insertion_keys}")
        if self.clean_label and (key := self.other_classes_key):
            raise ValueError(
                f"It has both clean_label and {key}, which needs rows of other classes than the "
                "target. Keep one of the two"
            )
        if self.clean_label and family == "conjunction":
            raise ValueError(
                "A conjunction trains its parts to do nothing on rows of other classes than the "
                "target. Remove clean_label"
            )
        if self.source is not None and self.condition != "class":
            raise ValueError("source belongs to a class condition. Add condition: class")
        if self.confidence is not None and self.method.name == "base":
            raise ValueError("The method base reads no poisoned row's label. Remove confidence")
        if self.freeze_embeddings and self.method.name == "embedding":
            raise ValueError("The method embedding trains nothing else. Remove freeze_embeddings")
        if self.negatives and family == "conjunction":
            raise ValueError("A conjunction has its own negatives. Remove negatives")
        if self.negatives and family in _SINGLE_WORDS:
            raise ValueError(
                f"A {family} trigger has no parts to train as negatives. Choose the kind sentence "
                "or common-phrase"
            )
        if family == "conjunction" and self.text and not 2 <= len(set(self.text.split())) <= 5:
            raise ValueError("A conjunction needs two to five words, with spaces between them")
        return self
