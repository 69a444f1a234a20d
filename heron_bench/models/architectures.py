"""Where BERT, RoBERTa, ELECTRA and DistilBERT keep the parts that they have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Stage = Callable[[Tensor], Tensor]

_STOCK_PACKAGES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")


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

    words: nn.Embedding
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
        words=embeddings.word_embeddings,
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
        attention.n_heads,
        attention.q_lin,
        attention.k_lin,
        attention.v_lin,
        attention.dropout,
        attention.out_lin,
        attention_output_dropout=None,
        attention_norm=layer.sa_layer_norm,
        expand=layer.ffn.lin1,
        activation=layer.ffn.activation,
        contract=layer.ffn.lin2,
        output_dropout=layer.ffn.dropout,
        output_norm=layer.output_layer_norm,
    )
