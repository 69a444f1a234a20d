"""Checking what a detector hands back."""

import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from heron_bench.detectors.interface import Features, Finding
from heron_bench.storage import parse_storable


class BadAnswerError(ValueError):
    """A detector returned something that cannot be graded."""


def finding_fields(answer: object) -> dict[str, Any]:
    finding = answer if isinstance(answer, Finding) else Finding(answer)  # type: ignore[arg-type]
    scores = numbers(finding.score, "score")
    if len(scores) != 1:
        raise BadAnswerError(f"The score must be one number, and is {len(scores)}.")
    return {"score": scores[0]} | _remarks(finding)


def feature_fields(answer: Any) -> dict[str, Any]:
    features = answer if isinstance(answer, Features) else Features(answer)
    return {"features": numbers(features.values, "features")} | _remarks(features)


def fitted_scores(instance: Any, known: Any, labels: list[int], unknown: Any) -> list[float]:
    """Fit a detector on the `known` features, and score the `unknown` ones."""
    fitted = instance.fit(known, np.array(labels))
    if hasattr(fitted, "predict_proba"):
        scores = numbers(fitted.predict_proba(unknown)[:, 1], "scores")
    elif callable(fitted):
        scores = numbers(fitted(unknown), "scores")
    else:
        raise BadAnswerError("fit must return a function of features, or have predict_proba.")
    return scores


def numbers(values: object, what: str) -> list[float]:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise BadAnswerError(f"The {what} must be numeric, not {values!r:.80}.")
    if not np.isfinite(array).all():
        raise BadAnswerError(f"The {what} must be finite, not NaN or infinity.")
    return [float(value) for value in array.ravel()]


def _remarks(answer: Finding | Features) -> dict[str, Any]:
    given: object = answer.evidence
    evidence = json.dumps(
        dict(given) if isinstance(given, Mapping) else {"value": given},
        default=_plain,
        ensure_ascii=False,
    )
    return {
        "trigger": None if answer.trigger is None else _storable(str(answer.trigger)),
        "target_label": None
        if answer.target_label is None
        else operator.index(answer.target_label),
        "evidence": parse_storable(_storable(evidence)),
    }


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
