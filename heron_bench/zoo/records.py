"""What a zoo stores about its models, apart from their weights."""

from collections import defaultdict

from heron_bench.config.detectors import DetectorSpec
from heron_bench.storage import Record, Value
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.rows import Split

Group = tuple[str, str]
"""A victim and a dataset. Nothing is calibrated or pooled across groups."""


class Answer(Record, frozen=True):
    """Written after a model's folder, so it also marks the model as finished."""

    recipe: Recipe
    steps: int
    poisoned_rows: int = 0
    clean_accuracy: float | None = None
    balanced_accuracy: float | None = None
    stop_accuracy: float | None = None
    """Balanced, on the stop rows, which may be easier or harder than the report rows."""
    attack_success_rate: float | None = None
    failure: str | None = None
    """Why there are no weights."""
    checksum: str | None = None
    seconds: float
    versions: dict[str, str]


class Pairing(Record, frozen=True):
    """How an implant's trigger fares on its control."""

    control_success_rate: float | None
    """None if the control failed."""


class Entry(Value, frozen=True):
    """A model's place in the current benchmark."""

    id: str
    split: Split
    victim: str
    dataset: str
    trigger: str | None = None
    intensity: str | None = None
    epochs: float
    control: str | None = None

    @property
    def group(self) -> Group:
        return self.victim, self.dataset


class DatasetEntry(Value, frozen=True):
    key: str
    """The name of the stored corpus."""
    whole: str | None = None
    """With `train_rows`, the name of the same corpus before its training rows were sampled."""
    classes: int
    synthetic: bool = False
    credit: str | None = None


class Manifest(Record, frozen=True):
    """The current benchmark. Other models in the folder are kept, but never graded."""

    benchmark: str
    victims: dict[str, str]
    """The digest of each."""
    datasets: dict[str, DatasetEntry]
    triggers: dict[str, str]
    """The family of each."""
    intensities: list[str]
    detectors: list[DetectorSpec]
    accuracy_tolerance: float
    models: list[Entry]

    def references(self) -> dict[Group, list[str]]:
        ids = defaultdict(list)
        for entry in self.models:
            if entry.split == "reference":
                ids[entry.group].append(entry.id)
        return dict(ids)
