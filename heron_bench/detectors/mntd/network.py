"""The queries, and the small network that judges a model by its answers to them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.frozen import frozen
from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.mntd import MNTD
from heron_bench.detectors.slots import SlottedTexts, text_span
from heron_bench.models.classifier import Classifier


def new_network(options: MNTD, suspect: Suspect, generator: torch.Generator) -> dict[str, Tensor]:
    """Queries at the scale of `suspect`'s embeddings, and layers drawn as torch's own are."""
    table = Classifier(suspect.model).word_table()
    shape = (options.queries, options.query_length, table.shape[1])
    network = {"queries": torch.randn(shape, generator=generator) * float(table.std())}
    answers = options.queries * suspect.classes
    for layer, inputs, outputs in (
        ("hidden", answers, options.hidden),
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
        answers = texts.logits(network["queries"]).flatten()
    hidden = functional.linear(answers, network["hidden_weight"], network["hidden_bias"]).relu()
    return functional.linear(hidden, network["output_weight"], network["output_bias"])[0]


@torch.no_grad()
def score(network: Mapping[str, Tensor], suspect: Suspect) -> float:
    device = suspect.model.device
    return float(suspicion({name: part.to(device) for name, part in network.items()}, suspect))
