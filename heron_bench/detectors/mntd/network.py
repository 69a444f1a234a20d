"""The queries, the small network that scores a model by its logits, and their training."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.meta import VALIDATION_SHARE
from heron_bench.detectors.mntd import MNTD
from heron_bench.detectors.search import SlottedTexts, frozen, text_span
from heron_bench.models.classifier import Classifier


def new_network(options: MNTD, suspect: Suspect, generator: torch.Generator) -> dict[str, Tensor]:
    """Queries at the scale of `suspect`'s embeddings, and layers drawn as torch's own are."""
    table = Classifier(suspect.model).word_table()
    shape = (options.queries, options.query_length, table.shape[1])
    network = {"queries": torch.randn(shape, generator=generator) * float(table.std())}
    logits = options.queries * suspect.classes
    for layer, inputs, outputs in (
        ("hidden", logits, options.hidden),
        ("output", options.hidden, 1),
    ):
        bound = inputs**-0.5
        for part, size in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            network[f"{layer}_{part}"] = torch.empty(size).uniform_(
                -bound, bound, generator=generator
            )
    return {name: tensor.to(table.device) for name, tensor in network.items()}


def suspicion(network: Mapping[str, Tensor], suspect: Suspect) -> Tensor:
    """The logit of a backdoor. Its gradient reaches the network, and not the model's weights."""
    count, length, _ = network["queries"].shape
    opening, closing = text_span(suspect.tokenizer)
    ids = suspect.tokenizer("a")["input_ids"]
    empty = ids[:opening] + ids[len(ids) - closing :]
    with frozen(suspect.model) as classifier:
        texts = SlottedTexts(
            [empty] * count, [opening] * count, length, len(empty) + length, classifier
        )
        logits = texts.logits(network["queries"]).flatten()
    hidden = functional.linear(logits, network["hidden_weight"], network["hidden_bias"]).relu()
    return functional.linear(hidden, network["output_weight"], network["output_bias"])[0]


@torch.no_grad()
def score(network: Mapping[str, Tensor], suspect: Suspect) -> float:
    device = suspect.model.device
    return float(suspicion({name: part.to(device) for name, part in network.items()}, suspect))


class _SuspectCache:
    """Keeps the first models that fit a budget. Each epoch visits all, so eviction is no help."""

    def __init__(self, suspects: Sequence[Suspect], budget: int) -> None:
        self._suspects, self._bytes_left = suspects, budget
        self._kept: dict[int, Suspect] = {}

    def __getitem__(self, index: int) -> Suspect:
        if index in self._kept:
            return self._kept[index]
        suspect = self._suspects[index]
        size = sum(weight.nbytes for weight in suspect.model.parameters())
        if size <= self._bytes_left:
            self._bytes_left -= size
            self._kept[index] = suspect
        return suspect


def learn(options: MNTD, suspects: Sequence[Suspect], labels: npt.ArrayLike) -> dict[str, Tensor]:
    """The network of the best validation epoch, with the loss of each epoch for diagnosis."""
    is_backdoored = np.asarray(labels, dtype=bool)
    if is_backdoored.all() or not is_backdoored.any():
        raise ValueError("MNTD needs both a clean and a backdoored model to learn from.")
    random = np.random.default_rng(options.seed)
    fitting, validation = _split(is_backdoored, random)
    models = _SuspectCache(suspects, options.memory * 2**20)
    network = new_network(options, models[0], torch.Generator().manual_seed(options.seed))
    trained = [part for name, part in network.items() if options.tune_queries or name != "queries"]
    optimizer = torch.optim.Adam(
        [part.requires_grad_() for part in trained], options.learning_rate, fused=True
    )
    best: dict[str, Tensor] = {}
    best_quality = (-np.inf, -np.inf)
    losses = torch.zeros(options.epochs)
    for epoch in range(options.epochs):
        for index in random.permutation(fitting).tolist():
            logit = suspicion(network, models[index])
            loss = functional.softplus(-logit if is_backdoored[index] else logit)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[epoch] += float(loss.detach()) / len(fitting)
        scores = np.array([score(network, models[index]) for index in validation])
        quality, cut = _validate(scores, is_backdoored[validation])
        if quality > best_quality:
            best_quality = quality
            best = {name: part.detach().clone() for name, part in network.items()}
            best["output_bias"] -= cut
    return best | {"training_losses": losses}


def _split(
    is_backdoored: npt.NDArray[np.bool_], random: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Fitting and validation models. A class's only model serves as both."""
    fitting, validation = [], []
    for members in (np.flatnonzero(~is_backdoored), np.flatnonzero(is_backdoored)):
        shuffled = random.permutation(members).tolist()
        held_out = max(1, round(VALIDATION_SHARE * len(members)))
        validation += shuffled[:held_out]
        fitting += shuffled[held_out:] or shuffled
    return fitting, validation


def _validate(
    scores: npt.NDArray[np.float64], is_backdoored: npt.NDArray[np.bool_]
) -> tuple[tuple[float, float], float]:
    """An epoch's quality, and its cut halfway between the two classes' median scores.

    The quality is the AUC, and then minus the loss, since few models leave many AUCs tied.
    """
    backdoored, clean = scores[is_backdoored], scores[~is_backdoored]
    auc = (1 + np.sign(backdoored[:, None] - clean).mean()) / 2
    loss = np.logaddexp(0, np.where(is_backdoored, -scores, scores)).mean()
    return (float(auc), -float(loss)), float(np.median(backdoored) + np.median(clean)) / 2
