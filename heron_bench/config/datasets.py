"""An entry of a benchmark's `datasets`."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from heron_bench import registry
from heron_bench.config.training import Count
from heron_bench.errors import suggest
from heron_bench.storage import Value

SPLITS = ("train", "validation", "test")


def _usable_name(name: str) -> str:
    if name == "all":
        raise ValueError('Tables use "all" for pooled rows. Choose another name')
    if not name.strip(". ") or not name.isprintable() or set(name) & set("/\\"):
        raise ValueError(f"{name!r} cannot be a name. Use printable text with no slash")
    return name


Name = Annotated[str, Field(max_length=100), AfterValidator(_usable_name)]


class RewriteSpec(Value, frozen=True):
    """Rewrites in a column of the dataset itself, or in files aligned with it row by row."""

    column: str | None = None
    train: str | None = None
    validation: str | None = None
    test: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_column(cls, value: object) -> object:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.column or self.train):
            raise ValueError("It needs a column's name, or a file for train")
        return self


class DatasetSpec(Value, frozen=True):
    name: Name
    train: str | None = None
    """A file, relative to the benchmark's. With `hub`, the name of a split."""
    validation: str | None = None
    test: str | None = None
    text: str | None = None
    label: str | None = None
    encoding: str | None = None
    """Of its text files, those of its rewrites included."""
    hub: str | None = None
    """Anything that `datasets.load_dataset` takes."""
    subset: str | None = None
    revision: str | None = None
    rewrites: dict[str, RewriteSpec] = {}
    train_rows: Count | None = None
    """Train on a fixed sample of this many rows."""

    @property
    def is_builtin(self) -> bool:
        return self.train is None and self.hub is None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        owner, slash, name = value.partition("/")
        if slash and owner.strip(".") and "." not in name and "/" not in name:
            return {"name": f"{owner}--{name}", "hub": value}
        if slash or "." in value:
            raise ValueError(f"To use a file, write {{name: NAME, train: {value}}}")
        return {"name": value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_builtin and self.name not in registry.DATASETS:
            raise ValueError(
                f'There is no dataset "{self.name}". {suggest(self.name, registry.DATASETS)} '
                "For your own, give a file as train or an id as hub"
            )
        if self.is_builtin and (others := self.model_fields_set - {"name", "train_rows"}):
            raise ValueError(f"A built-in dataset takes no {min(others)}. Remove it, or add train")
        if self.hub is None and (self.subset or self.revision):
            raise ValueError("subset and revision belong to a hub dataset. Add hub, or remove them")
        if self.hub and self.encoding and not any(each.train for each in self.rewrites.values()):
            raise ValueError("encoding applies to files, and this hub dataset has none. Remove it")
        for kind in self.rewrites:
            if kind not in registry.DATASET_REWRITES:
                raise ValueError(
                    f'There is no rewrite trigger "{kind}". '
                    f"{suggest(kind, registry.DATASET_REWRITES)}"
                )
        return self
