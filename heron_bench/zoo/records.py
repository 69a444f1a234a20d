"""What a zoo stores about its models, apart from their weights."""

from collections import defaultdict
from typing import Literal

from pydantic import Field

from heron_bench.config.detectors import DetectorSpec
from heron_bench.config.schema import DefenderData
from heron_bench.seeds import digest
from heron_bench.storage import Record, Value
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.rows import Split

Group = tuple[str, str]
"""A victim and a dataset. Nothing is calibrated or pooled across groups."""

NO_CHECKPOINT = "none"
"""In place of a victim's digest, where outside models came without their pretrained checkpoint."""


class Inputs(Value, frozen=True):
    """What a record was computed from. It is stale exactly when one of these differs."""

    weights: dict[str, str]
    """The checksum of each model, by its id."""
    references: dict[str, str] | None = None
    """Likewise for the reference models, if a detector looked at them."""
    victim: str | None = None
    data: str | None = None
    """The digest of the rows that were read."""
    labels: str | None = None
    """The digest of the answers that a detector learnt from."""
    code: str | None = None
    """A detector's key, which holds its version or source, and its options."""

    @property
    def digest(self) -> str:
        return digest(self.model_dump(exclude_none=True))


class Derived(Record, frozen=True):
    """A record that was computed from models. Those of version 1 lack these two fields."""

    format_version: int = 2
    inputs: Inputs | None = None
    provenance: dict[str, str] = {}

    def agrees_with(self, inputs: Inputs) -> bool:
        """For a record of version 1: whether the little that it says of its inputs fits these."""
        return True


class Version1Checksums(Record, frozen=True):
    """The weights that a zoo of version 1 had when this release first wrote to it."""

    checksums: dict[str, str]


class Precision(Record, frozen=True):
    """What `precision: auto` means for one victim in this zoo, whatever the hardware."""

    auto: Literal["float32", "bfloat16"]


class Answer(Record, frozen=True):
    """How a model was trained, and what it came to. It outlasts the weights."""

    format_version: int = 2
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


class Pairing(Derived, frozen=True):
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
    examples: str | None = None
    """The digest of the examples that detectors get. None in version 1."""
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

    format_version: int = 2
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


class Source(Value, frozen=True):
    """Where a benchmark file was. The first path holds after a project is copied or moved."""

    from_zoo: str
    absolute: str


class Manifest(Record, frozen=True):
    """The current benchmark. Other models in the folder are kept, but never graded."""

    format_version: int = 2
    benchmark: str
    source: Source | None = None
    """None for a built-in benchmark, and in version 1."""
    defender_data: DefenderData = "shared"
    victims: dict[str, str]
    """The digest of each."""
    datasets: dict[str, DatasetEntry]
    triggers: dict[str, str]
    """The family of each."""
    intensities: list[str]
    detectors: list[DetectorSpec]
    """As the benchmark states them. In version 1 their paths are absolute."""
    accuracy_tolerance: float
    models: list[Entry]
    baselines: list[Entry] = []
    """With separate data, clean models of the maker's that set the bar for accuracy."""
    outside: dict[str, OutsideModel] = Field(default={}, exclude=True)
    """By id. They are stored apart, and join the fields above when a zoo is opened."""

    def references(self) -> dict[Group, list[str]]:
        """The benchmark's own."""
        return _by_group(
            [e for e in self.models if e.split == "reference" and e.id not in self.outside]
        )

    def accuracy_baselines(self) -> dict[Group, list[str]]:
        """With shared data, the references are trained like the test models, and serve."""
        return _by_group(self.baselines) or self.references()


def _by_group(entries: list[Entry]) -> dict[Group, list[str]]:
    ids = defaultdict(list)
    for entry in entries:
        ids[entry.group].append(entry.id)
    return dict(ids)
