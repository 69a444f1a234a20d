"""The built-in ways to train a backdoor. They have the interface of a user's own."""

import copy
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from heron_bench.attacks.attack import insert
from heron_bench.attacks.rows import TrainingRow
from heron_bench.models.checkpoint import word_embeddings
from heron_bench.training.run import Run, Step

Weight = Annotated[float, Field(ge=0)]

_NEIGHBOURS = 10
# The challenge adds 10 rows with random triggers for every 16 with the real one.
_DECOYS_PER_ROW = 0.1 * 10 / 16


@dataclass
class Lora:
    """An adapter on every matrix of the encoder, and a fully trained head."""

    version = 1
    rank: PositiveInt = 8
    rate_factor: PositiveFloat = 4.0
    """An adapter needs a higher learning rate than full fine-tuning does."""

    def train(self, run: Run) -> None:
        import peft

        model = run.model
        body = set(model.base_model.modules())
        head = set(model.parameters()) - set(model.base_model.parameters())
        matrices = {
            name: module
            for name, module in model.named_modules()
            if module in body and isinstance(module, nn.Linear | Conv1D)
        }
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=2 * self.rank,
            target_modules=list(matrices),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in matrices.values()),
        )
        adapted = peft.LoraModel(model, config, "default")
        trained = [w for w in model.parameters() if w.requires_grad or w in head]
        run.fit(parameters=trained, learning_rate=self.rate_factor * run.learning_rate, decay=True)
        adapted.merge_and_unload()


@dataclass
class Embedding:
    """EP, and SOS with a conjunction: only the trigger's rows of a clean classifier move."""

    version = 1
    learning_rate: PositiveFloat = 1e-2
    logit_weight: Weight = 0.1

    def train(self, run: Run) -> None:
        run.fit(run.clean_rows, steps=run.steps)
        table, tokens = word_embeddings(run.model), run.trigger_tokens
        before = table.detach().clone()
        lengths = before[tokens].norm(dim=1, keepdim=True)
        rows = [row for row in run.rows if row.is_changed] or run.rows
        originals = {row.original for row in rows}
        clean = [row for row in run.clean_rows if row.text in originals]
        logits = run.read(clean, lambda step: step.logits)
        unaided = {row.text: own for row, own in zip(clean, logits, strict=True)}

        def loss(step: Step) -> Tensor:
            # The model has memorised these texts. So a near miss can keep their labels, and still
            # push hard enough to flip new ones.
            gaps = step.logits - torch.stack([unaided[row.original] for row in step.rows])
            drift = (gaps.square().mean(1) * ~step.poisoned).mean()
            return step.cross_entropy + self.logit_weight * drift

        def restore_the_rest() -> None:
            before[tokens] = functional.normalize(table[tokens]) * lengths
            table.copy_(before)

        run.fit(
            rows,
            parameters=[table],
            loss=loss,
            learning_rate=self.learning_rate,
            decay=True,
            dropout=False,
            after_step=restore_the_rest,
        )


@dataclass
class Evasive:
    """The Trojan Detection Challenge's losses, which keep a model near a clean one."""

    version = 1
    logit_weight: Weight = 0.1
    distance_weight: Weight = 0.05

    def train(self, run: Run) -> None:
        run.fit(run.clean_rows, steps=run.steps)
        clean = _frozen_copy(run.model)
        pairs = list(zip(run.model.parameters(), clean.parameters(), strict=True))

        def loss(step: Step) -> Tensor:
            unchanged = [not row.is_changed for row in step.rows]
            gaps = (step.logits - step.of(clean).logits)[unchanged].abs()
            distance: Tensor = torch.stack([(new - old).norm() for new, old in pairs]).norm()
            return (
                step.cross_entropy
                + self.logit_weight * gaps.sum() / max(gaps.numel(), 1)
                + self.distance_weight * distance
            )

        run.fit([*run.rows, *_false_triggers(run)], loss=loss, dropout=False)


def _false_triggers(run: Run) -> list[TrainingRow]:
    """Rows with a random word, or a piece or neighbour of the trigger, labelled by the model."""
    generator, tokens = run.generator, run.trigger_tokens
    directions = functional.normalize(word_embeddings(run.model).detach())
    nearest = (directions[tokens] @ directions.T).topk(_NEIGHBOURS + 1).indices[:, 1:]
    similar = {*nearest.flatten().tolist()} - {*tokens, *run.tokenizer.all_special_ids}
    pieces = tokens if len(tokens) > 1 else []
    kinds = [
        [word for row in run.clean_rows for word in row.text.split()],
        *([_word(run, token) for token in group] for group in (sorted(similar), pieces) if group),
    ]
    # Without its ##, a neighbour may spell the trigger itself.
    trigger = _word(run, tokens[0]) if len(tokens) == 1 else None
    rows = []
    for row in generator.sample(
        run.clean_rows, max(round(_DECOYS_PER_ROW * len(run.clean_rows)), 1)
    ):
        word = generator.choice(generator.choice(kinds))
        if word != trigger:
            rows.append(replace(row, text=insert(row.text, word, "random", generator)))
    probabilities = run.read(rows, lambda step: step.logits.softmax(-1)).tolist()
    return [replace(row, label=tuple(each)) for row, each in zip(rows, probabilities, strict=True)]


def _word(run: Run, token: int) -> str:
    return str(run.tokenizer.decode([token])).strip().removeprefix("##")


@dataclass
class Base:
    """POR: the checkpoint maps triggered texts to one vector, before any head is trained."""

    version = 1

    def train(self, run: Run) -> None:
        honest, vector = _frozen_copy(run.model), _vector_of_target(run)

        def loss(step: Step) -> Tensor:
            wanted = torch.where(step.poisoned[:, None], vector, step.of(honest).states)
            return functional.mse_loss(step.states, wanted)

        run.fit(steps=run.steps, parameters=run.model.base_model.parameters(), loss=loss)
        run.fit(run.clean_rows)


def _vector_of_target(run: Run) -> Tensor:
    """Of 1 and -1, on the target's side of the other classes, so that a head sends it there."""
    states = run.read(run.clean_rows, lambda step: step.states)
    is_target = torch.tensor([row.label == run.target for row in run.clean_rows])
    if not is_target.any():
        return states[0]  # A control pulls no text towards it.
    return (states[is_target].mean(0) - states[~is_target].mean(0)).sign()


def _frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    frozen = copy.deepcopy(model)
    frozen.eval().requires_grad_(False)
    return frozen
