"""What the user may choose. Each field is the flag of the same name."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError

from heron_bench.config.training import Count, Epochs, Number, Rate
from heron_bench.errors import InputError
from heron_bench.storage import Value

Share = Annotated[Number, Field(ge=0, le=1)]


def _from_zero(ratios: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted({0.0, *ratios}))


class Settings(Value, frozen=True):
    """None takes the value that the zoo's reference models were trained with."""

    ratios: Annotated[tuple[Share, ...], AfterValidator(_from_zero)]
    epochs: Epochs
    learning_rate: Rate | None = None
    batch_size: Count | None = None
    weight_decay: Share | None = None
    schedule: Literal["constant", "linear"] | None = None
    cumulative: bool = False
    disjoint: bool = False
    seed: int = 0

    @classmethod
    def from_flags(cls, ratios: str, **flags: object) -> Self:
        try:
            return cls.model_validate({"ratios": [r.strip() for r in ratios.split(",")], **flags})
        except ValidationError as error:
            problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        example = " Write shares with commas between, as in 0,0.5,1." * (flag == "ratios")
        raise InputError(f'--{flag} has "{problem["input"]}". {problem["msg"]}.{example}')
