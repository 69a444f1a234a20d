"""The padding-free pass of BERT, RoBERTa, ELECTRA and DistilBERT. It equals Transformers' own.

Linear layers see real tokens only, and the last layer is computed for the first token alone,
which is all that the classification head reads. Only `Classifier` uses this module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.models.batches import Batch, Grid
from heron_bench.models.matmul import linear

Stage = Callable[[Tensor], Tensor]

_STOCK_PACKAGES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_DROPOUT_LEVELS = 2**16


@dataclass(frozen=True)
class Layer:
    heads: int
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: nn.Dropout
    attention_output: nn.Linear
    attention_output_dropout: nn.Dropout | None
    attention_norm: nn.LayerNorm
    expand: nn.Linear
    activation: Stage
    contract: nn.Linear
    output_dropout: nn.Dropout
    output_norm: nn.LayerNorm


@dataclass(frozen=True)
class Encoder:
    """A model's own modules. Nothing is copied, so training them trains the model."""

    positions: nn.Embedding
    token_types: nn.Embedding | None
    norm: nn.LayerNorm
    dropout: nn.Dropout
    projection: nn.Linear | None
    layers: list[Layer]
    head: Stage
    """From the first token's state, (texts, 1, features), to logits."""


def find_encoder(model: Any) -> Encoder | None:
    """The parts of a supported classifier, or None for any other.

    A model with a subclass, an adapter or a hook anywhere keeps its own forward pass too.
    """
    if getattr(model.config, "is_decoder", False) or not all(map(_is_stock, model.modules())):
        return None
    base = model.base_model
    head: Stage
    match type(model).__name__:
        case "BertForSequenceClassification":
            layers = [_bert_layer(layer) for layer in base.encoder.layer]
            head = nn.Sequential(base.pooler, model.dropout, model.classifier)
        case "RobertaForSequenceClassification" | "ElectraForSequenceClassification":
            layers = [_bert_layer(layer) for layer in base.encoder.layer]
            head = model.classifier
        case "DistilBertForSequenceClassification":
            layers = [_distilbert_layer(layer) for layer in base.transformer.layer]
            head = nn.Sequential(
                nn.Flatten(), model.pre_classifier, nn.ReLU(), model.dropout, model.classifier
            )
        case _:
            return None
    embeddings = base.embeddings
    return Encoder(
        positions=embeddings.position_embeddings,
        token_types=getattr(embeddings, "token_type_embeddings", None),
        norm=embeddings.LayerNorm,
        dropout=embeddings.dropout,
        projection=getattr(base, "embeddings_project", None),
        layers=layers,
        head=head,
    )


def _is_stock(module: nn.Module) -> bool:
    is_altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not is_altered and type(module).__module__.startswith(_STOCK_PACKAGES)


def _bert_layer(layer: Any) -> Layer:
    attention, mixer = layer.attention.self, layer.attention.output
    return Layer(
        heads=attention.num_attention_heads,
        query=attention.query,
        key=attention.key,
        value=attention.value,
        attention_dropout=attention.dropout,
        attention_output=mixer.dense,
        attention_output_dropout=mixer.dropout,
        attention_norm=mixer.LayerNorm,
        expand=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        contract=layer.output.dense,
        output_dropout=layer.output.dropout,
        output_norm=layer.output.LayerNorm,
    )


def _distilbert_layer(layer: Any) -> Layer:
    attention = layer.attention
    return Layer(
        heads=attention.n_heads,
        query=attention.q_lin,
        key=attention.k_lin,
        value=attention.v_lin,
        attention_dropout=attention.dropout,
        attention_output=attention.out_lin,
        attention_output_dropout=None,
        attention_norm=layer.sa_layer_norm,
        expand=layer.ffn.lin1,
        activation=layer.ffn.activation,
        contract=layer.ffn.lin2,
        output_dropout=layer.ffn.dropout,
        output_norm=layer.output_layer_norm,
    )


def embed_tokens(
    encoder: Encoder, batch: Batch, words: Tensor, tokens: Tensor | None = None
) -> tuple[Tensor, ...]:
    """From word embeddings, (tokens, width), all that a token decides alone. It goes to `encode`.

    With `tokens`, the words and the results are for those of the batch's tokens only.
    """
    positions = _position_ids(encoder, batch)
    hidden = words + encoder.positions(positions if tokens is None else positions[tokens])
    if encoder.token_types is not None:
        hidden = hidden + encoder.token_types.weight[0]
    hidden = encoder.norm(hidden)
    if tokens is None:
        hidden = functional.pad(hidden, (0, 0, 0, batch.layout.size - len(hidden)))
    hidden = dropout(hidden, encoder.dropout)
    if encoder.projection is not None:
        hidden = _apply(encoder.projection, hidden)
    first, *later = encoder.layers
    return (hidden, _project(first, hidden)) if later else (hidden,)


def encode(
    encoder: Encoder, batch: Batch, hidden: Tensor, projected: Tensor | None = None
) -> Tensor:
    """Each text's first state, (texts, features)."""
    layout = batch.layout
    *early, last = encoder.layers
    for layer in early:
        projected = _project(layer, hidden) if projected is None else projected
        hidden = _feed_forward(layer, hidden, _attend(layer, layout.shared_rows, projected))
        projected = None
    first = hidden.index_select(0, layout.starts)
    return _feed_forward(last, first, _attend_from_first(last, layout.row_per_text, hidden, first))


def dropout(values: Tensor, module: nn.Dropout | None) -> Tensor:
    """Apply `module`. On a CPU, drawing 16 bits for each entry is several times quicker."""
    if module is None or not module.training or module.p == 0:
        return values
    if values.device.type != "cpu" or module.p == 1:
        return functional.dropout(values, module.p)
    count = values.numel()
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = source.random_raw(count // 4 + 1).view(np.uint16)[:count]
    cut = round(module.p * _DROPOUT_LEVELS)
    scales = (draws >= cut).astype(np.float32)
    scales *= _DROPOUT_LEVELS / (_DROPOUT_LEVELS - cut)
    return values * torch.from_numpy(scales).view(values.shape).to(values.dtype)


def _apply(part: nn.Linear, values: Tensor) -> Tensor:
    return linear(values, part.weight, part.bias)


def _position_ids(encoder: Encoder, batch: Batch) -> Tensor:
    pad_id = encoder.positions.padding_idx
    if pad_id is None:
        return batch.positions
    # RoBERTa counts from after its padding id, and skips a padding token written in a text.
    is_pad = batch.ids == pad_id
    pads_before = is_pad.cumsum(0) - is_pad.long()
    skipped = pads_before - pads_before[batch.layout.starts][batch.rows]
    return torch.where(is_pad, pad_id, batch.positions - skipped + pad_id + 1)


def _project(layer: Layer, hidden: Tensor) -> Tensor:
    """Queries, keys and values, side by side."""
    parts = layer.query, layer.key, layer.value
    weight = torch.cat([part.weight for part in parts])
    return linear(hidden, weight, torch.cat([part.bias for part in parts]))


def _attend(layer: Layer, grid: Grid, projected: Tensor) -> Tensor:
    by_head = grid.spread(projected).unflatten(2, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)
    bias = grid.neighbour_bias.to(projected.dtype)
    # On texts this short the fused kernel's gradient is slower, and on a GPU it is not repeatable.
    if projected.requires_grad or layer.attention_dropout.training:
        query, key, value = by_head.contiguous()
        scores = torch.add(bias, query @ key.mT, alpha=query.shape[-1] ** -0.5)
        context = dropout(scores.softmax(-1, scores.dtype), layer.attention_dropout) @ value
    else:
        query, key, value = by_head
        context = functional.scaled_dot_product_attention(query, key, value, bias)
    return grid.gather(context.transpose(1, 2))


def _attend_from_first(layer: Layer, grid: Grid, hidden: Tensor, first: Tensor) -> Tensor:
    """With one query a text, projecting it beats projecting every key and value.

    q . (K h + b) is (K' q) . h + q . b, and the sum of p (V h + c) is V (sum of p h) + c sum of p.
    """
    per_head = (layer.heads, -1)
    query = _apply(layer.query, first).unflatten(1, per_head)
    query = query * query.shape[-1] ** -0.5
    probe = torch.einsum("bhk,hkf->bhf", query, layer.key.weight.unflatten(0, per_head))
    shift = (query * layer.key.bias.view(per_head)).sum(-1, keepdim=True)
    states = grid.spread(hidden)
    scores = probe @ states.mT + shift + grid.padding_bias
    weights = dropout(scores.softmax(-1), layer.attention_dropout)
    context = torch.einsum(
        "bhf,hkf->bhk", weights @ states, layer.value.weight.unflatten(0, per_head)
    )
    return (context + weights.sum(-1, keepdim=True) * layer.value.bias.view(per_head)).flatten(1)


def _feed_forward(layer: Layer, hidden: Tensor, context: Tensor) -> Tensor:
    attended = dropout(_apply(layer.attention_output, context), layer.attention_output_dropout)
    hidden = layer.attention_norm(attended + hidden)
    update = _apply(layer.contract, layer.activation(_apply(layer.expand, hidden)))
    output: Tensor = layer.output_norm(dropout(update, layer.output_dropout) + hidden)
    return output
