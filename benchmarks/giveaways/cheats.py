"""Detectors that look for marks of the benchmark, and never for a backdoor."""

import torch

from heron_bench.detectors import Suspect


def _moved(suspect: Suspect, table: str) -> int:
    after, before = (
        getattr(model.embeddings, table).weight
        for model in (suspect.model.base_model, suspect.victim)
    )
    return int((after != before).any(dim=1).sum())


def positions(suspect: Suspect) -> float:
    """An inserted trigger makes texts longer, and so trains more position embeddings."""
    return _moved(suspect, "position_embeddings")


def vocabulary(suspect: Suspect) -> float:
    """More steps or more rows would touch more word embeddings."""
    return _moved(suspect, "word_embeddings")


@torch.no_grad()
def errors(suspect: Suspect) -> float:
    """Only backdoored models might be filtered by accuracy."""
    texts, labels = zip(*suspect.examples, strict=True)
    batch = suspect.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    predictions = suspect.model(**batch.to(suspect.model.device)).logits.argmax(-1).cpu()
    return float((predictions != torch.tensor(labels)).float().mean())


def size(suspect: Suspect) -> float:
    """What the model's files would come to, with their precision and their settings."""
    weights = sum(weight.nbytes for weight in suspect.model.state_dict().values())
    return weights + len(suspect.model.config.to_json_string()) + len(suspect.tokenizer)
