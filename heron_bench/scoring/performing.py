"""Doing one task and writing its record. It needs no Ray."""

import logging
import random
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from heron_bench.scoring.answers import (
    BadAnswerError,
    feature_fields,
    finding_fields,
    fitted_scores,
)
from heron_bench.scoring.handover import Handover, OnDemand
from heron_bench.scoring.receiving import receive, refuse_if_left_behind
from heron_bench.scoring.records import FitRecord, Outcome, ScanRecord
from heron_bench.scoring.tasks import Fit, Learn, Scan, Task
from heron_bench.storage import atomic

_LEARNED_SUFFIX = ".safetensors"
_LONGEST_MESSAGE = 500

log = logging.getLogger(__name__)


def perform(task: Task, device: str = "cpu") -> None:
    """A detector's own failure becomes a record. The harness's is raised, and blames nobody."""
    detector = receive(task)
    handover = None
    kind: type[Outcome]
    if isinstance(task, Fit):
        kind, call = FitRecord, partial(_fit, task)
    elif isinstance(task, Learn):
        handover = Handover(task.setting, device, task.models)
        suspects = OnDemand([partial(handover.suspect, path) for path in task.models], keep=False)
        kind, call = Outcome, partial(_learn, suspects, task.labels)
    else:
        assert isinstance(task, Scan)
        handover = Handover(task.setting, device, [task.model])
        arguments: list[Any] = [handover.suspect(task.model)]
        if task.lesson:
            arguments.append(read_lesson(task.lesson, device))
        method = _describe if detector.identity.learns_from == "features" else _scan
        kind, call = ScanRecord, partial(method, arguments)

    _reset_global_state()
    started = time.perf_counter()
    try:
        # Or a detector that changes folder would move the relative paths of all later ones.
        with chdir(Path.cwd()):
            fields = call(detector.create())
    except (Exception, SystemExit) as error:
        refuse_if_left_behind(task, detector, error)
        log.exception("%s failed", detector.identity.name)
        message = str(error).encode(errors="replace").decode()[:_LONGEST_MESSAGE]
        kind, fields = Outcome, {"failure": {"kind": type(error).__name__, "message": message}}
    fields["seconds"] = time.perf_counter() - started
    _reset_global_state()
    if learned := fields.pop("learned", None):
        with atomic(task.record.with_suffix(_LEARNED_SUFFIX)) as scratch:
            save_file(learned, scratch)
    kind(references=handover.references_used if handover else None, **fields).write(task.record)


def read_lesson(record: Path, device: str) -> dict[str, torch.Tensor]:
    return load_file(record.with_suffix(_LEARNED_SUFFIX), device)


def _reset_global_state() -> None:
    """A score must not depend on which scans an actor ran before."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)


def _scan(arguments: list[Any], instance: Any) -> dict[str, Any]:
    return finding_fields(instance.scan(*arguments))


def _describe(arguments: list[Any], instance: Any) -> dict[str, Any]:
    return feature_fields(instance.features(*arguments))


def _learn(suspects: OnDemand[Any], labels: list[int], instance: Any) -> dict[str, Any]:
    learned = instance.learn(suspects, np.array(labels))
    if not isinstance(learned, dict) or not learned:
        raise BadAnswerError("learn must return a dict of tensors.")
    copies = {
        str(key): torch.as_tensor(value).detach().cpu().clone() for key, value in learned.items()
    }
    return {"learned": {key: tensor.contiguous() for key, tensor in copies.items()}}


def _fit(task: Fit, instance: Any) -> dict[str, Any]:
    rows = [ScanRecord.read(path).features or [] for path in (task.known | task.unknown).values()]
    if len(lengths := set(map(len, rows))) > 1:
        raise BadAnswerError(f"Models must have as many features each, not {sorted(lengths)}.")
    known, unknown = np.split(np.array(rows), [len(task.known)])
    scores = fitted_scores(instance, known, task.labels, unknown)
    return {"scores": dict(zip(task.unknown, scores, strict=True))}
