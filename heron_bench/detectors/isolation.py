"""Keeping one call of a detector from affecting the next."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

_Switch = tuple[Callable[[], Any], Callable[[Any], object]]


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
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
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
