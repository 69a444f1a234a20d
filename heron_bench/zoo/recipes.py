"""Recipes: all that decides one model's weights."""

from functools import cached_property

from heron_bench.attacks.attack import Attack
from heron_bench.config.training import Optimizer
from heron_bench.seeds import digest
from heron_bench.storage import Value
from heron_bench.zoo.samples import Sample

TRAINING_VERSION = 1
"""Raised whenever a change to the code makes the same recipe learn something else."""


class Stop(Value, frozen=True):
    """End a run once the backdoor works and the model is about as accurate as clean ones."""

    success_rate: float
    references: tuple[str, ...]
    """The accuracy baselines."""
    accuracy_tolerance: float


class Recipe(Value, frozen=True):
    training_version: int = TRAINING_VERSION
    victim: str
    """The digest of the checkpoint."""
    data: str
    """The digest of the clean rows."""
    sample: Sample | None = None
    """None for all of them."""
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

    @cached_property
    def id(self) -> str:
        # Leaving out what is unset lets a later version add optional fields and keep these ids.
        return digest(self.model_dump(exclude_none=True))

    @cached_property
    def family(self) -> str:
        """The same for all snapshots of one run."""
        return digest(self.model_dump(exclude_none=True, exclude={"steps"}))
