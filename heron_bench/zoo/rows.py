"""One line of the table of models."""

from typing import Literal

from heron_bench.storage import Value

Split = Literal["test", "calibration", "reference"]
Status = Literal["ok", "weak", "failed"]


class ModelRow(Value, frozen=True):
    """A finished model with its answer. Detectors never see one."""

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
    family: str
    """The training run. Snapshots of one run share it, and are not independent."""
    status: Status
    """Only `ok` models are graded or used to calibrate."""
    reason: str | None = None
    """Why the model is weak or failed."""
