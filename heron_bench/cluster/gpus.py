"""How much of a GPU a task gets by default, and whether the GPU works."""

import math
import socket
from collections.abc import Iterable

from heron_bench.cluster.sharing import Resources
from heron_bench.errors import InputError

# Estimates for PICCOLO on long texts, which needs the most, by the most bytes in the victim.
_TASK_GIGABYTES = {150 * 10**6: 4, 600 * 10**6: 12, math.inf: math.inf}
# Ray tells a GPU's type, and not its memory. This is the least that each type is sold with.
_GPU_GIGABYTES = {
    **dict.fromkeys(["T4", "V100"], 16),
    **dict.fromkeys(["A10", "A10G", "L4", "GeForce-RTX-3090", "GeForce-RTX-4090"], 22),
    "GeForce-RTX-5090": 32,
    "A100": 40,
    **dict.fromkeys(["A40", "L40", "L40S", "RTX-A6000"], 45),
    **dict.fromkeys(["H100", "H200", "B200", "B300", "GB200", "GB300", "RTX-PRO-6000"], 80),
}
_UNKNOWN_GPU_GIGABYTES = 8
# Small models leave a GPU idle between launches, so several tasks on one pay.
_SHARES = (1 / 8, 1 / 4, 1 / 2)


def default_gpu_share(model_bytes: int, nodes: Iterable[Resources]) -> float:
    """The least share that holds a task on each of the nodes' GPUs, or 0 if they have none."""
    if not (memories := [_gigabytes(node) for node in nodes if node.get("GPU")]):
        return 0
    needed = next(size for most, size in _TASK_GIGABYTES.items() if model_bytes <= most)
    return next((share for share in _SHARES if share * min(memories) >= needed), 1)


def _gigabytes(node: Resources) -> int:
    known = (size for kind, size in _GPU_GIGABYTES.items() if f"accelerator_type:{kind}" in node)
    return next(known, _UNKNOWN_GPU_GIGABYTES)


def gpu_device() -> str:
    """The device of a task that was given a GPU. It is never the CPU."""
    import torch

    from heron_bench.models.numerics import best_device

    try:
        # `is_available` also holds for a GPU that this build of torch has no kernels for.
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        # A GPU that other tasks have filled does work, and may have room at the next try.
        if "out of memory" not in cause:
            raise InputError(
                f"A task on {socket.gethostname()} was given a GPU, and torch {torch.__version__} "
                f"cannot use it ({cause}). Install a CUDA build of torch that suits the GPU and "
                "its driver, or pass --gpus-per-task 0 to work on the CPU."
            ) from None
    return best_device()
