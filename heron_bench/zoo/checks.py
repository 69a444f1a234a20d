"""Mistakes in a benchmark that only a victim's weights or tokenizer can show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from heron_bench.attacks.attack import Attack
from heron_bench.config.document import Place
from heron_bench.config.loading import BenchmarkFile
from heron_bench.config.schema import Benchmark, victim_name
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError
from heron_bench.models.tokens import require_readable_texts, require_readable_trigger
from heron_bench.zoo.recipes import Recipe
from heron_bench.zoo.victims import Victim, weight_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def check_before_training(
    source: BenchmarkFile, victim: Victim, dataset: str, corpus: Corpus, recipes: Sequence[Recipe]
) -> None:
    """`recipes` are the untrained ones. With none, nothing is loaded, so that a rerun is quick."""
    if not recipes:
        return
    # These import torch.
    from heron_bench.models.loading import load_tokenizer, longest_input, meta_classifier

    benchmark, prefix = source.benchmark, f"With {victim.name}: "
    with source.blaming(_victim_place(benchmark, victim)):
        weights = weight_files(victim.folder) if victim.has_weights else []
        model, tokenizer = meta_classifier(victim.folder, weights), load_tokenizer(victim.folder)
        _require_own_tokenizer(victim, model, tokenizer)
        max_length = min(benchmark.max_length, longest_input(model))
    datasets = [spec.name for spec in benchmark.datasets]
    with source.blaming(("datasets", datasets.index(dataset)), prefix):
        require_readable_texts(tokenizer, corpus.train.texts)
        if model.config.is_encoder_decoder:
            _refuse_end_token(str(tokenizer.eos_token), corpus)
    attacks = {r.attack.text: r.attack for r in recipes if r.attack and r.attack.text}
    for text, attack in attacks.items():
        with source.blaming(_trigger_place(benchmark, attack), prefix):
            require_readable_trigger(tokenizer, text, max_length)


def _require_own_tokenizer(
    victim: Victim, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    from heron_bench.models.embeddings import word_embeddings
    from heron_bench.models.loading import require_vocabulary

    require_vocabulary(tokenizer, victim.name)
    try:
        rows = len(word_embeddings(model))
    except (NotImplementedError, AttributeError):
        raise InputError(
            f"The architecture {model.config.model_type} has no table of word embeddings, "
            "so it is not supported."
        ) from None
    if len(tokenizer) > rows:
        raise InputError(
            f"{victim.name} has {len(tokenizer):,} tokens and only {rows:,} embeddings. After "
            "adding tokens, call model.resize_token_embeddings(len(tokenizer)) and save it again."
        )


def _refuse_end_token(token: str, corpus: Corpus) -> None:
    """The head of BART or T5 fails on a batch whose texts do not have as many of it each."""
    texts = [text for rows in corpus.splits for text in rows.texts if token in text]
    if texts:
        raise InputError(
            f"The model takes {token} for the end of a text, and {len(texts):,} of the texts "
            f"hold it, such as {texts[0]!r:.60}. Remove it from them."
        )


def _victim_place(benchmark: Benchmark, victim: Victim) -> Place:
    names = [(stated, victim_name(stated)) for stated in benchmark.victims]
    return "victims", next(index for index, pair in enumerate(names) if victim.name in pair)


def _trigger_place(benchmark: Benchmark, attack: Attack) -> Place:
    """The trigger that pins the text, or else the first whose family drew it, or else them all."""
    triggers = list(enumerate(benchmark.triggers))
    pinning = [index for index, trigger in triggers if trigger.text == attack.text]
    drawing = [index for index, trigger in triggers if trigger.family == attack.kind]
    return "triggers", *(pinning or drawing)[:1]
