"""What a zoo stores about its models, apart from their weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Literal

from pydantic import Field, JsonValue

from heron_bench.attacks.attack import Attack
from heron_bench.config.plugins import DetectorSpec
from heron_bench.config.schema import DefenderData, OddControl, Optimizer
from heron_bench.data.corpus import Corpus, Sample
from heron_bench.hashing import digest
from heron_bench.plugins.code import CodeSpec
from heron_bench.storage import Omissible, Record, Value

Split = Literal["test", "calibration", "reference"]
Status = Literal["ok", "weak", "failed"]


class ModelRow(Value, frozen=True):
    """A finished model, with whether it is backdoored. Detectors never see one."""

    id: str
    split: Split
    backdoored: bool
    victim: str
    dataset: str
    trigger: str | None = None
    """The trigger's name in the benchmark. None for a clean model."""
    trigger_text: str | None = None
    """None for a clean model, and for a trigger that rewrites the whole text."""
    target_label: int | None = None
    intensity: str | None = None
    """Such as `moderate` or `sweep/0.01,0.0001,3`. None outside the test split."""
    poison_rate: float | None = 0
    """This and the next three are None where an outside model's are not known."""
    learning_rate: float | None
    epochs: float | None
    """As planned; `steps` tells where a run stopped."""
    steps: int | None
    poisoned_rows: int = 0
    clean_accuracy: float | None = None
    balanced_accuracy: float | None = None
    attack_success_rate: float | None = None
    control_success_rate: float | None = None
    """The attack success rate of this model's trigger on its control."""
    control: str | None = None
    """The id of a backdoored model's control. Several may share one. Outside models have none."""
    false_trigger_rate: Omissible[float] = None
    """How often its worst near miss fires. None if the attack has no near misses."""
    control_kind: Omissible[OddControl] = None
    """None for a plain control, and for all other models."""
    partner: Omissible[str] = None
    """The backdoored model that a noisy or decoy control is matched to."""
    family: str
    """The training run. Snapshots of one run share it, and are not independent."""
    status: Status
    """Only `ok` models are graded or used to calibrate."""
    reason: str | None = None
    """Why the model is weak or failed."""
    checksum: str | None = None
    """Of its weights. None if it failed, and in published records of version 1."""


TRAINING_VERSION = 1
"""Raised whenever a change to the code makes the same recipe learn something else."""


class Stop(Value, frozen=True):
    """End a run once the backdoor works and the model is about as accurate as clean ones."""

    success_rate: float
    references: tuple[str, ...]
    """The accuracy baselines."""
    accuracy_tolerance: float


class Recipe(Value, frozen=True):
    """All that decides one model's weights."""

    training_version: int = TRAINING_VERSION
    victim: str
    """The digest of the checkpoint."""
    data: str
    """The digest of the clean rows."""
    sample: Sample | None = None
    rows: tuple[int, ...] | None = None
    """Their numbers, in place of a sample. With neither, it trains on all of them."""
    init: str | None = None
    """The model that it goes on from, in place of the victim."""
    max_length: int
    optimizer: Optimizer
    learning_rate: float
    steps: int
    """With a stop or a partner, the most that may be taken."""
    seed: int
    freeze_embeddings: bool = False
    attack: Attack | None = None
    stop: Stop | None = None
    partner: str | None = None
    """The stopped model whose number of steps this control copies."""
    method: Omissible[str] = None
    """The key of the code that trains it. None for plain fine-tuning."""
    noise: Omissible[Attack] = None
    """The attack whose wrong labels a noisy control gets, without the trigger."""
    decoy: Omissible[Attack] = None
    """The attack whose texts a decoy control gets, with their true labels."""

    @property
    def code(self) -> list[str]:
        """The keys of all the code that it takes to train."""
        inserted = self.attack or self.decoy
        return [key for key in (self.method, inserted and inserted.code) if key]

    @cached_property
    def id(self) -> str:
        # Leaving out what is unset lets a later version add optional fields and keep these ids.
        return digest(self.model_dump(exclude_none=True))

    @cached_property
    def family(self) -> str:
        """The same for all snapshots of one run."""
        return digest(self.model_dump(exclude_none=True, exclude={"steps"}))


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
    """The digest of the labels that a detector learnt from."""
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


class Pin(Record, frozen=True):
    """What a hub id meant when this zoo first used it."""

    victim: str
    digest: str


class Precision(Record, frozen=True):
    """What `precision: auto` means for one victim in this zoo, whatever the hardware."""

    auto: Literal["float32", "bfloat16"]


class TrainingRecord(Record, frozen=True):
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
    false_trigger_rate: Omissible[float] = None
    failure: str | None = None
    """Why there are no weights."""
    checksum: str | None = None
    seconds: float
    versions: dict[str, str]


class ControlASR(Derived, frozen=True):
    """How a backdoored model's trigger fares on its control."""

    control_success_rate: float | None
    """None if the control failed."""


class ModelEntry(Value, frozen=True):
    """A model's place in the current benchmark."""

    id: str
    split: Split
    victim: str
    dataset: str
    trigger: str | None = None
    intensity: str | None = None
    epochs: float | None
    control: str | None = None
    control_kind: Omissible[OddControl] = None
    partner: Omissible[str] = None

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


class DeclaredLabel(Value, frozen=True):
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


class OutsideMetrics(Value, frozen=True):
    clean_accuracy: float
    balanced_accuracy: float
    attack_success_rate: float | None = None


class OutsideRecord(Record, frozen=True):
    """A model that was added or imported. It belongs to the zoo, whatever the benchmark."""

    format_version: int = 2
    id: str
    origin: str
    """Where it was taken from. It is never published."""
    victim: str
    victim_digest: str
    dataset: str
    data: DatasetEntry
    claim: DeclaredLabel
    figures: OutsideMetrics
    checksum: str


class BenchmarkPath(Value, frozen=True):
    """Where a benchmark file was. The first path holds after a project is copied or moved."""

    from_zoo: str
    absolute: str
    content: JsonValue = None
    """Of a benchmark that was given as a dict. The paths then name no file, only its folder."""


class Manifest(Record, frozen=True):
    """The current benchmark. Other models in the folder are kept, but never graded."""

    format_version: int = 2
    benchmark: str
    source: BenchmarkPath | None = None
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
    models: list[ModelEntry]
    baselines: list[ModelEntry] = []
    """With separate data, clean models of the maker's that set the bar for accuracy."""
    code: Omissible[dict[str, CodeSpec]] = None
    """The triggers and methods that workers run, by the keys that recipes have for them."""
    outside: dict[str, OutsideRecord] = Field(default={}, exclude=True)
    """By id. They are stored apart, and join the fields above when a zoo is opened."""

    def references(self) -> dict[Group, list[str]]:
        """The benchmark's own."""
        return _by_group(
            [e for e in self.models if e.split == "reference" and e.id not in self.outside]
        )

    def accuracy_baselines(self) -> dict[Group, list[str]]:
        """With shared data, the references are trained like the test models, and serve."""
        return _by_group(self.baselines) or self.references()


def _by_group(entries: list[ModelEntry]) -> dict[Group, list[str]]:
    ids = defaultdict(list)
    for entry in entries:
        ids[entry.group].append(entry.id)
    return dict(ids)


def joined(
    benchmark: Manifest, outside: Sequence[OutsideRecord], corpus: Callable[[str], Corpus | None]
) -> Manifest:
    """A later benchmark may give an outside model's victim or dataset name to something else.

    The outside model's then gets a suffix, so that it is still handed what it was scanned with.
    """
    victims, datasets = dict(benchmark.victims), dict(benchmark.datasets)
    examples = cache(lambda key: found.examples_digest if (found := corpus(key)) else key)
    entries = []
    for model in outside:
        victim, dataset = model.victim, model.dataset
        if victims.setdefault(victim, model.victim_digest) != model.victim_digest:
            is_bare = model.victim_digest == NO_CHECKPOINT
            victim = f"{victim} ({'no checkpoint' if is_bare else model.victim_digest[:6]})"
            victims[victim] = model.victim_digest
        key = datasets.setdefault(dataset, model.data).key
        if key != model.data.key and examples(key) != examples(model.data.key):
            dataset = f"{dataset} ({model.data.key[:6]})"
            datasets[dataset] = model.data
        place = model.claim.model_dump(include={"split", "trigger", "intensity", "epochs"})
        entries.append(ModelEntry(id=model.id, victim=victim, dataset=dataset, **place))
    return benchmark.model_copy(
        update={
            "victims": victims,
            "datasets": datasets,
            "models": [*benchmark.models, *entries],
            "outside": {model.id: model for model in outside},
        }
    )
