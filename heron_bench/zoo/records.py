"""What a zoo stores about its models, apart from their weights."""

from collections import defaultdict

from pydantic import Field

from heron_bench.config.detectors import DetectorSpec
from heron_bench.storage import Record, Value
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.rows import Split

Group = tuple[str, str]
"""A victim and a dataset. Nothing is calibrated or pooled across groups."""

NO_CHECKPOINT = "none"
"""In place of a victim's digest, where outside models came without their pretrained checkpoint."""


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
    epochs: float | None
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


class Claim(Value, frozen=True):
    """What its supplier says of an outside model. It is taken on trust."""

    split: Split
    backdoored: bool
    trigger: str | None = None
    trigger_text: str | None = None
    target_label: int | None = None
    intensity: str | None = None
    poison_rate: float | None = None
    learning_rate: float | None = None
    epochs: float | None = None
    steps: int | None = None
    family: str | None = None
    """Its training run, if other models come from the same one."""


class Figures(Value, frozen=True):
    clean_accuracy: float
    balanced_accuracy: float
    attack_success_rate: float | None = None


class OutsideModel(Record, frozen=True):
    """A model that was added or imported. It belongs to the zoo, whatever the benchmark."""

    id: str
    origin: str
    """Where it was taken from. It is never published."""
    victim: str
    victim_digest: str
    dataset: str
    data: DatasetEntry
    claim: Claim
    figures: Figures
    checksum: str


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
    outside: dict[str, OutsideModel] = Field(default={}, exclude=True)
    """By id. They are stored apart, and join the fields above when a zoo is opened."""

    def references(self) -> dict[Group, list[str]]:
        """The benchmark's own, which set the bar for accuracy."""
        ids = defaultdict(list)
        for entry in self.models:
            if entry.split == "reference" and entry.id not in self.outside:
                ids[entry.group].append(entry.id)
        return dict(ids)
