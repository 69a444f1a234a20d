"""Doing one task. It needs no Ray, and writes nothing."""

import logging
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save

from heron_bench.detectors.isolation import isolated
from heron_bench.detectors.loading import Detector
from heron_bench.errors import require_room
from heron_bench.scoring.answer_key import answers_hidden
from heron_bench.scoring.answers import (
    BadAnswerError,
    feature_fields,
    finding_fields,
    fitted_scores,
)
from heron_bench.scoring.handover import Handover, OnDemand, is_out_of_memory
from heron_bench.scoring.receiving import receive, refuse_if_left_behind
from heron_bench.scoring.records import lessons_of
from heron_bench.scoring.tasks import Fit, Learn, Result, Scan, Task
from heron_bench.zoo.provenance import provenance
from heron_bench.zoo.store import Zoo

_LONGEST_MESSAGE = 500

log = logging.getLogger(__name__)


def perform(zoo: Zoo, task: Task, device: str = "cpu") -> Result:
    """A detector's own failure becomes a record. The harness's is raised, and blames nobody."""
    detector, handover = receive(task), None
    if isinstance(task, Scan | Learn):
        handover = Handover(zoo, task.setting, device, task.weights)
    error: BaseException | None = None
    started = time.perf_counter()
    try:
        call = _call(zoo, task, detector, handover, device)
        started = time.perf_counter()
        with isolated(), answers_hidden(zoo):
            fields = call(detector.create())
    except (Exception, SystemExit) as raised:
        error = raised
    seconds = time.perf_counter() - started
    # Even if the detector caught it, and went on without the model that could not be read.
    if handover and handover.read_error:
        raise handover.read_error
    if error:
        refuse_if_left_behind(task, detector, error)
        require_room(error, f"{detector.identity.name} was running")
        log.error("%s failed", detector.identity.name, exc_info=error)
        message = str(error).encode(errors="replace").decode()[:_LONGEST_MESSAGE]
        fields = {"failure": {"kind": type(error).__name__, "message": message}}
    inputs, tensors = task.inputs, fields.pop("learned", None)
    if handover and handover.references_used:
        inputs = inputs.model_copy(update={"references": handover.setting.references})
    record = task.kind.record(
        seconds=seconds,
        references=None if inputs.references is None else list(inputs.references),
        inputs=inputs,
        provenance=provenance(device),
        **fields,
    )
    if error:
        return Result(record, None, _own_traceback(error), is_out_of_memory(error))
    return Result(record, tensors)


def read_lesson(zoo: Zoo, detector_key: str, lesson: str, device: str) -> dict[str, torch.Tensor]:
    return load_file(zoo.tensors(lessons_of(detector_key), lesson), device)


def _call(
    zoo: Zoo, task: Task, detector: Detector, handover: Handover | None, device: str
) -> Callable[[Any], dict[str, Any]]:
    """A function of the detector's instance, which gives the fields of the record."""
    if isinstance(task, Fit):
        return partial(_fit, task)
    assert handover is not None
    if isinstance(task, Learn):
        suspects = OnDemand([partial(handover.suspect, model) for model in task.models], keep=False)
        return partial(_learn, suspects, task.labels)
    assert isinstance(task, Scan)
    arguments: list[Any] = [handover.suspect(task.model)]
    if task.lesson:
        with handover.reading(f"what {detector.identity.name} learnt"):
            arguments.append(read_lesson(zoo, task.detector_key, task.lesson, device))
    return partial(_describe if detector.identity.learns_from == "features" else _scan, arguments)


def _own_traceback(error: BaseException) -> str:
    """From the detector's first frame on."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if frame.filename != __file__]
    return "".join(described.format()).encode(errors="replace").decode()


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
    return {"learned": save({key: tensor.contiguous() for key, tensor in copies.items()})}


def _fit(task: Fit, instance: Any) -> dict[str, Any]:
    rows = [*task.known, *task.unknown.values()]
    if len(lengths := set(map(len, rows))) > 1:
        raise BadAnswerError(f"Models must have as many features each, not {sorted(lengths)}.")
    known, unknown = np.split(np.array(rows), [len(task.known)])
    scores = fitted_scores(instance, known, task.labels, unknown)
    return {"scores": dict(zip(task.unknown, scores, strict=True))}
