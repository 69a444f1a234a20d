"""Borrowing a model for a search over its inputs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from transformers import PreTrainedModel

from heron_bench.detectors.interface import Suspect
from heron_bench.models.classifier import Classifier
from heron_bench.models.numerics import flushing_denormals


@contextmanager
def frozen(model: PreTrainedModel) -> Iterator[Classifier]:
    """A classifier that computes no gradients for its weights. They are thawed afterwards."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        with flushing_denormals():
            yield Classifier(model)
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def frozen_with_reference(
    suspect: Suspect, wants_reference: bool
) -> Iterator[tuple[Classifier, Classifier | None]]:
    """The suspect's model, and its first reference if it has one."""
    has_one = wants_reference and bool(suspect.references)
    with (
        frozen(suspect.model) as classifier,
        frozen(suspect.references[0]) if has_one else nullcontext() as reference,
    ):
        yield classifier, reference
