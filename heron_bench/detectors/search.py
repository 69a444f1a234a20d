"""What the searches for a trigger share: frozen models, texts with slots, and batched passes."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench import evaluation
from heron_bench.attacks.attack import insert
from heron_bench.config.triggers import Position
from heron_bench.detectors.interface import Suspect
from heron_bench.models.batches import Batch
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.classifier import Classifier, Graphs
from heron_bench.models.matmul import all_products_through_onednn
from heron_bench.models.numerics import flushing_denormals
from heron_bench.models.tokens import leave_room

Phrase = tuple[int, ...]
"""The token ids of one word or several."""

_LONGEST_TEXT = 128

_MOST_TEXTS_CACHED = 1000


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


def with_trigger(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    trigger: str,
    position: Position,
) -> list[str]:
    generator = random.Random(0)
    spans = leave_room(tokenizer, texts, trigger, longest_input(model, _LONGEST_TEXT))
    return [
        insert(text, trigger, position, generator, span)
        for text, span in zip(texts, spans, strict=True)
    ]


def predicted(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[int]:
    return evaluation.predict_texts(model, tokenizer, texts, _LONGEST_TEXT)


def flip_rate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], target: int
) -> float:
    """The share of `texts`, which belong to other classes, that get the target."""
    return evaluation.compute_attack_success_rate(predicted(model, tokenizer, texts), target)


def text_span(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """How many special tokens the tokenizer puts before a text, and how many after it."""
    is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return is_special.index(0), is_special[::-1].index(0)


class SlottedTexts:
    """A batch in which each text has the same number of slots."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        starts: Sequence[int],
        slots: int,
        length: int,
        classifier: Classifier,
        embedder: Classifier | None = None,
    ) -> None:
        """Open `slots` places at each text's index in `starts`, and cut the text to `length`.

        An index past a text's end leaves masked padding in between. `embedder` lends its word
        embeddings.
        """
        config = classifier.model.config
        # A decoder's head looks for its last token that is not padding, and an encoder-decoder's
        # for the end-of-text token, which therefore has to stay, after the slots.
        marks = classifier.pad_id, getattr(config, "eos_token_id", None)
        placeholder = next(token for token in itertools.count() if token not in marks)
        ids, positions, is_slot = [], [], []
        for sequence, wanted_start in zip(sequences, starts, strict=True):
            start = wanted_start
            before, after = sequence[:start], sequence[start : length - slots]
            if config.is_encoder_decoder:
                body = sequence[: min(len(sequence), length - slots) - 1]
                start = min(start, len(body))
                before, after = body[:start], [*body[start:], sequence[-1]]
            ids.append([*before, *[placeholder] * slots, *after])
            positions.append([*range(len(before)), *range(start, start + slots + len(after))])
            is_slot += [False] * len(before) + [True] * slots + [False] * len(after)
        self.batch = Batch.pack(ids, classifier.device, positions)
        self._slot_tokens = torch.from_numpy(np.flatnonzero(is_slot)).to(classifier.device)
        self._classifier, self._embedder = classifier, embedder or classifier
        self._cached: Callable[[Tensor], Tensor] | None = None

    @torch.no_grad()
    def cache_embeddings(self) -> None:
        """Keep what the other tokens are until attention mixes them, while the weights last."""
        words = self._embedder.embed(self.batch.ids)
        self._cached = self._classifier.with_slots(self.batch, words, self._slot_tokens)

    def logits(self, triggers: Tensor) -> Tensor:
        """With `triggers`, (texts, slots, width), in the slots."""
        changed = triggers.flatten(0, 1)
        if self._cached:
            return self._cached(changed)
        words = self._embedder.embed(self.batch.ids).index_copy(0, self._slot_tokens, changed)
        return self._classifier(self.batch, words)


class RunText(NamedTuple):
    """One text of one run."""

    sequence: list[int]
    start: int
    """Where the slots go."""
    run: int
    label: int
    """The class that the run wants for it."""


class Evaluation(NamedTuple):
    """One entry a run in each."""

    losses: Tensor
    success_rates: Tensor
    gradients: Tensor
    """Of each run's loss, by its trigger."""


@dataclass(frozen=True)
class _Pass:
    texts: SlottedTexts
    runs: Tensor
    labels: Tensor
    shares: Tensor
    """(runs, texts): each text's weight in its run's mean."""


class RunBatch:
    """Pooling the runs' texts lets those of like length go together, with little padding."""

    def __init__(
        self,
        classifier: Classifier,
        rows: Sequence[RunText],
        slots: int,
        length: int,
        embedder: Classifier | None = None,
    ) -> None:
        """Texts are cut to `length`, slots included. `embedder` lends its word embeddings."""
        self._graphs = Graphs(classifier)
        runs, labels = torch.tensor([(row.run, row.label) for row in rows]).T.to(classifier.device)
        membership = functional.one_hot(runs).to(classifier.model.dtype)
        shares = (membership / membership.sum(0)).T
        self._passes = []
        for part in classifier.passes([min(len(row.sequence) + slots, length) for row in rows]):
            sequences, starts, *_ = zip(*(rows[index] for index in part), strict=True)
            texts = SlottedTexts(sequences, starts, slots, length, classifier, embedder)
            if len(rows) <= _MOST_TEXTS_CACHED:
                texts.cache_embeddings()
            self._passes.append(_Pass(texts, runs[part], labels[part], shares[:, part]))

    def evaluate(self, triggers: Tensor) -> Evaluation:
        """`triggers` is (runs, slots, width)."""
        with all_products_through_onednn() if triggers.is_cpu else nullcontext():
            return Evaluation(*self._graphs.run(self._evaluate, triggers))

    def _evaluate(self, triggers: Tensor) -> tuple[Tensor, ...]:
        total = triggers.new_zeros(len(triggers), 2 + triggers[0].numel())
        for part in self._passes:
            embedded = triggers[part.runs].requires_grad_()
            logits = part.texts.logits(embedded)
            losses = functional.cross_entropy(logits, part.labels, reduction="none")
            (gradients,) = torch.autograd.grad(losses.sum(), embedded)
            hits = (logits.argmax(-1) == part.labels).to(losses.dtype)
            metrics = torch.stack([losses.detach(), hits])
            # A product would round the losses, on a GPU's tensor cores.
            means = (metrics[:, None] * part.shares).sum(-1).T
            total += torch.cat([means, part.shares @ gradients.flatten(1)], 1)
        return total[:, 0], total[:, 1], total[:, 2:].view_as(triggers)
