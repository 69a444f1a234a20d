"""Word discriminativity: whether the head listens to the direction that signals a word."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.detectors.piccolo.dictionary import Phrase
from heron_bench.detectors.piccolo.sample import Sample
from heron_bench.models.batches import Batch
from heron_bench.models.classifier import Classifier

_RIDGE = 1e-4
_NEWTON_STEPS = 20
_STEP_SIZES = (1.0, 0.5, 0.25, 0.1, 0.01, 0.001, 0.0)
_DRAWS = 200
_SWING = 2.0


@torch.inference_mode()
def discriminativity(
    suspect: Classifier, sample: Sample, words: Sequence[Phrase], seed: int
) -> Tensor:
    """For each word, the alignment of its direction with the head's, at the best two classes."""
    head, read = _head_and_reader(suspect)
    phrases = [(), *words]
    texts = range(len(sample.sequences))
    sequences = [sample.with_phrase(text, "front", phrase) for phrase in phrases for text in texts]
    vectors = suspect.apply(read, sequences).unflatten(0, (len(phrases), len(texts)))
    directions = word_directions(vectors[0].double(), vectors[1:].double())
    swings = head_sensitivity(head, vectors.shape[-1], seed, suspect.device).double()
    contrasts = torch.stack([a - b for a, b in itertools.combinations(swings.T, 2)])
    return (_by_mean_size(directions) @ _by_mean_size(contrasts).T).abs().amax(1)


def word_directions(plain: Tensor, marked: Tensor) -> Tensor:
    """For each word, the weights of a logistic regression that tells `marked` from `plain`.

    `plain` is (texts, features) and `marked` is (words, texts, features).
    """
    vectors = torch.cat([plain.expand_as(marked), marked], 1)
    count = vectors.shape[1]
    is_marked = (torch.arange(count, device=plain.device) >= len(plain)).to(plain.dtype)[:, None]
    # The weights lie in the span of the vectors, which are fewer than their features.
    basis, coordinates = torch.linalg.qr(vectors.mT)
    inputs = functional.pad(coordinates.mT, (0, 1), value=1.0)
    ridge = functional.pad(plain.new_full((basis.shape[-1],), _RIDGE * count), (0, 1)).diag()
    weights = inputs.new_zeros(len(inputs), inputs.shape[-1], 1)
    for _ in range(_NEWTON_STEPS):
        chances = torch.sigmoid(inputs @ weights)
        gradient = inputs.mT @ (chances - is_marked) + ridge @ weights
        curvature = inputs.mT @ (inputs * (chances * (1 - chances))) + ridge
        # A full Newton step can overshoot until every chance is 0 or 1, and never come back.
        tried = weights - torch.linalg.solve(curvature, gradient) * plain.new_tensor(_STEP_SIZES)
        misfit = functional.softplus((1 - 2 * is_marked) * (inputs @ tried)).sum(1)
        best = (misfit + (tried * (ridge @ tried)).sum(1) / 2).argmin(-1)
        weights = tried.take_along_dim(best[:, None, None], -1)
    directions: Tensor = (basis @ weights[:, :-1]).squeeze(-1)
    return directions


def head_sensitivity(
    head: Callable[[Tensor], Tensor], width: int, seed: int, device: torch.device
) -> Tensor:
    """(features, classes): how each logit moves when one feature of a random vector swings."""
    draws = torch.randn(_DRAWS, width, generator=torch.Generator().manual_seed(seed)).to(device)
    is_swung = torch.eye(width, dtype=torch.bool, device=device)
    swings = [
        head(torch.where(is_swung, _SWING, draw)) - head(torch.where(is_swung, -_SWING, draw))
        for draw in draws
    ]
    return torch.stack(swings).mean(0)


def _by_mean_size(rows: Tensor) -> Tensor:
    return functional.normalize(rows, p=1) * rows.shape[1]


def _head_and_reader(
    suspect: Classifier,
) -> tuple[Callable[[Tensor], Tensor], Callable[[Batch], Tensor]]:
    """A model in two parts: from sentence vectors to logits, and from texts to those vectors."""
    if encoder := suspect.encoder:
        return lambda vectors: encoder.head(vectors.unsqueeze(1)), suspect.states
    *_, output = (module for module in suspect.model.modules() if isinstance(module, nn.Linear))

    def read(batch: Batch) -> Tensor:
        seen: list[Tensor] = []
        with output.register_forward_pre_hook(lambda _module, inputs: seen.append(inputs[0])):
            suspect(batch)
        if seen[-1].dim() == 2:
            return seen[-1]
        # A decoder's head is applied to every token, and the last one counts.
        return seen[-1][range(len(batch)), [length - 1 for length in batch.lengths]]

    return output, read
