"""The padding-free encoder pass: the same mathematics as Transformers', with less work.

Linear layers see real tokens only, and the last layer is computed for the first token alone,
which is all that the classification head reads.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heron_bench.models.architectures import Encoder, Layer
from heron_bench.models.batches import Batch
from heron_bench.models.layout import Grid
from heron_bench.models.matmul import linear

_DROPOUT_LEVELS = 2**16


def enter(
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
