"""Running a detector on one task, and checking what it returns. Nothing here writes to the zoo.

What is wrong with a worker is one refusal, and is never recorded as the detector's failure. During
a call, Python's `open` refuses the files that say which models are backdoored. That is no sandbox.
"""

import json
import logging
import operator
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from heron_bench.config.plugins import shown_name
from heron_bench.detectors.interface import Features, Finding
from heron_bench.detectors.loader import Detector, load_detector
from heron_bench.errors import InputError, is_out_of_memory, require_room
from heron_bench.models.checkpoint import seeded
from heron_bench.models.numerics import provenance
from heron_bench.plugins.source import load_on_worker
from heron_bench.scoring.records import Fit, Learn, Scan, Task, TaskResult, fitted_states_of
from heron_bench.scoring.suspects import OnDemand, SuspectLoader
from heron_bench.storage import parse_storable
from heron_bench.zoo.store import Store

Call = Callable[[Any], dict[str, Any]]
"""A function of a detector's instance, which gives the fields of a record."""
_Switch = tuple[Callable[[], Any], Callable[[Any], object]]

_LONGEST_MESSAGE = 500

_forbidden: list[str] = []

log = logging.getLogger(__name__)


def _switches() -> Iterator[_Switch]:
    """The getter and the setter of each of torch's process-wide settings that can move a score."""
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    for device in "cpu", "cuda":
        yield (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        yield partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
    backends: Any = torch.backends
    for owner in backends, backends.cuda.matmul, backends.mkldnn.matmul:
        yield partial(getattr, owner, "fp32_precision"), partial(setattr, owner, "fp32_precision")
    yield backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp
    yield torch.get_default_device, _set_default_device
    yield os.environ.copy, _set_environment


@contextmanager
def isolated() -> Iterator[None]:
    """Seed every generator, and afterwards undo what the body did to the process's settings."""
    with ExitStack() as stack:
        stack.enter_context(chdir(Path.cwd()))
        # A detector that entered inference mode and never left it is taken out by this exit.
        stack.enter_context(torch.inference_mode(False))
        for get, put in reversed(list(_switches())):
            stack.callback(_restore, get, put, get())
        stack.callback(torch.clear_autocast_cache)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(seeded(0))
        random.seed(0)
        np.random.seed(0)
        yield


def _restore(get: Callable[[], Any], put: Callable[[Any], object], value: object) -> None:
    if get() != value:
        put(value)


def _set_default_device(device: torch.device) -> None:
    # Naming the CPU would leave a hook in place that slows every call of torch.
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@contextmanager
def labels_hidden(store: Store) -> Iterator[None]:
    _install_hook()
    pools = resources.files("heron_bench.attacks") / "pools"
    _forbidden[:] = [os.path.realpath(str(path)) + os.sep for path in (pools, *store.answer_key())]
    try:
        yield
    finally:
        _forbidden.clear()


@cache
def _install_hook() -> None:
    sys.addaudithook(_refuse)


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if _forbidden and event == "open" and not isinstance(arguments[0], int):
        path = os.path.realpath(os.fsdecode(arguments[0]))
        if (path + os.sep).startswith(tuple(_forbidden)):
            raise PermissionError(f"A detector may not read {path}: no real defender has it.")


class BadAnswerError(ValueError):
    """A detector returned something that cannot be graded."""


def finding_fields(returned: object) -> dict[str, Any]:
    finding = returned if isinstance(returned, Finding) else Finding(returned)  # type: ignore[arg-type]
    scores = numbers(finding.score, "score")
    if len(scores) != 1:
        raise BadAnswerError(f"The score must be one number, and is {len(scores)}.")
    return {"score": scores[0]} | _details(finding)


def feature_fields(returned: Any) -> dict[str, Any]:
    features = returned if isinstance(returned, Features) else Features(returned)
    return {"features": numbers(features.values, "features")} | _details(features)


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


def _details(returned: Finding | Features) -> dict[str, Any]:
    given: object = returned.evidence
    evidence = json.dumps(
        dict(given) if isinstance(given, Mapping) else {"value": given},
        default=_plain,
        ensure_ascii=False,
    )
    return {
        "trigger": None if returned.trigger is None else _storable(str(returned.trigger)),
        "target_label": None
        if returned.target_label is None
        else operator.index(returned.target_label),
        "evidence": parse_storable(_storable(evidence)),
    }


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def load_task_detector(task: Task) -> Detector:
    spec, name = task.detector, shown_name(task.detector.name)

    def load(copy: Path | None) -> Detector:
        return load_detector(spec.model_copy(update={"name": name}).located(copy) if copy else spec)

    return load_on_worker(
        name, task.bundle, load, lambda detector: detector.identity.key == task.detector_key
    )


def refuse_if_left_behind(task: Task, detector: Detector, error: BaseException) -> None:
    """Raise if a detector failed for want of a file that lies beside its original only."""
    source, bundle = detector.file_source, task.bundle
    if not (source and bundle) or source.main == bundle.origin:
        return
    missing = None
    if isinstance(error, ModuleNotFoundError):
        missing = f"the module {error.name}"
    elif isinstance(error, OSError):
        # Not every library that cannot open a file fills in `filename`.
        folder = f"{source.root}{os.sep}"
        if folder in str(error):
            missing = f"a file ({str(error).replace(folder, '')})"
    if missing:
        raise InputError(
            f"A worker cannot see {bundle.origin}, and the copy that it was sent lacks {missing}. "
            "List what lies beside the detector in its data_files, and install the rest on every "
            "node."
        ) from error


def run_detector(detector: Detector, call: Call, store: Store | None = None) -> dict[str, Any]:
    """Make one call to a new instance, seeded, and with the labels of `store` out of its reach."""
    with isolated(), labels_hidden(store) if store else nullcontext():
        return call(detector.create())


def scan_call(detector: Detector, *arguments: Any) -> Call:
    """`arguments` are a suspect and any fitted state. A detector of features gives those."""
    if detector.identity.learns_from == "features":
        return lambda instance: feature_fields(instance.features(*arguments))
    return lambda instance: finding_fields(instance.scan(*arguments))


def run_task(
    store: Store,
    task: Task,
    device: str = "cpu",
    on_error: Callable[[BaseException], None] | None = None,
) -> TaskResult:
    """A detector's own failure becomes a record. The harness's is raised, and blames nobody."""
    detector, suspect_loader = load_task_detector(task), None
    if isinstance(task, Scan | Learn):
        suspect_loader = SuspectLoader(store, task.context, device, task.weights)
    error: BaseException | None = None
    started = time.perf_counter()
    try:
        call = _call(store, task, detector, suspect_loader, device)
        started = time.perf_counter()
        fields = run_detector(detector, call, store)
    except (Exception, SystemExit) as raised:
        error = raised
    seconds = time.perf_counter() - started
    # Even if the detector caught it, and went on without the model that could not be read.
    if suspect_loader and suspect_loader.read_error:
        raise suspect_loader.read_error
    if error:
        if on_error:
            on_error(error)
        refuse_if_left_behind(task, detector, error)
        require_room(error, f"{detector.identity.name} was running")
        log.error("%s failed", detector.identity.name, exc_info=error)
        message = str(error).encode(errors="replace").decode()[:_LONGEST_MESSAGE]
        fields = {"failure": {"kind": type(error).__name__, "message": message}}
    inputs, tensors = task.inputs, fields.pop("learned", None)
    if suspect_loader and suspect_loader.references_used:
        inputs = inputs.model_copy(update={"references": suspect_loader.context.references})
    record = task.kind.record(
        seconds=seconds,
        references=None if inputs.references is None else list(inputs.references),
        inputs=inputs,
        provenance=provenance(device),
        **fields,
    )
    if error:
        return TaskResult(record, None, _own_traceback(error), is_out_of_memory(error))
    return TaskResult(record, tensors)


def read_fitted_state(
    store: Store, detector_key: str, fitted_state: str, device: str
) -> dict[str, torch.Tensor]:
    tensors = load(store.tensors(fitted_states_of(detector_key), fitted_state))
    return {name: tensor.to(device) for name, tensor in sorted(tensors.items())}


def _call(
    store: Store, task: Task, detector: Detector, suspect_loader: SuspectLoader | None, device: str
) -> Call:
    if isinstance(task, Fit):
        return partial(_fit, task)
    assert suspect_loader is not None
    if isinstance(task, Learn):
        suspects = OnDemand(
            [partial(suspect_loader.suspect, model) for model in task.models], keep=False
        )
        return partial(_learn, suspects, task.labels)
    assert isinstance(task, Scan)
    arguments: list[Any] = [suspect_loader.suspect(task.model)]
    if task.fitted_state:
        with suspect_loader.reading(f"what {detector.identity.name} learnt"):
            arguments.append(read_fitted_state(store, task.detector_key, task.fitted_state, device))
    return scan_call(detector, *arguments)


def _own_traceback(error: BaseException) -> str:
    """From the detector's first frame on."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if frame.filename != __file__]
    return "".join(described.format()).encode(errors="replace").decode()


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
