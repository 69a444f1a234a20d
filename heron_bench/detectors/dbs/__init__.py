"""DBS, dynamic bound-scaling (Shen et al., ICML 2022), re-implemented."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from heron_bench.detectors.interface import Finding, Suspect


@dataclass(frozen=True)
class DBS:
    """The defaults are the released scanner's."""

    version: ClassVar[str] = "1"
    threshold: ClassVar[float] = 3.0
    """Scores are minus the logarithm of the loss, so this is the published loss of 0.001."""

    steps: PositiveInt = 200
    slots: PositiveInt = 10
    examples: PositiveInt = 20
    """Texts of the victim class in each run."""
    length: Annotated[int, Field(ge=16)] = 100
    """Tokens in a text, slots included."""
    learning_rate: PositiveFloat = 0.5
    heating: Annotated[float, Field(gt=1)] = 2.0
    """The release is configured with 5, but heats by 2."""
    back: Literal["released", "before_end"] = "released"
    """Where the second search goes: index 50 whatever the text, or before its end token."""
    reference: bool = True
    """Discourage triggers that also flip a clean reference model."""
    seed: NonNegativeInt = 1

    def __post_init__(self) -> None:
        if 2 * self.slots > self.length:
            raise ValueError("slots may take up half of length at most")

    def scan(self, suspect: Suspect) -> Finding:
        # Naming the detector should not cost an import of torch.
        from heron_bench.detectors.dbs.scan import scan

        return scan(self, suspect)
