"""Devices, precision and memory settings, and the record of where a result was computed."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from heron_bench import __version__

_NARROWEST_FOR_BFLOAT16 = 128
_DENORMAL = 1e-40
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def fast_path_enabled() -> bool:
    """With `HERON_FAST_PATH=0`, models run by Transformers' own pass and torch's public calls."""
    return os.environ.get("HERON_FAST_PATH") != "0"


def keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def release_freed_memory() -> None:
    """Between tasks. Each leaves other gaps in the heap, which would add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def best_device() -> str:
    """A GPU if there is one, set up for repeatable results and float32 on its tensor cores."""
    if not torch.cuda.is_available():
        return "cpu"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high")
    # It compiles a kernel for each new shape, which takes longer than a short run.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return "cuda"


def prefers_bfloat16(device: torch.device, width: int) -> bool:
    """Whether the device has instructions for it, and the model is wide enough to repay casts."""
    if width < _NARROWEST_FOR_BFLOAT16:
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Treat numbers under 1e-38 as zero, since many CPUs slow down badly on them.

    Adam's moments of rare tokens and a cold softmax are full of such numbers.
    """
    was_flushing = bool(torch.tensor(_DENORMAL) * 1 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def provenance(device: str) -> dict[str, str]:
    """The libraries and the hardware, either of which can change the last digits of a result."""
    versions = {
        "heron-bench": __version__,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
    if not fast_path_enabled():
        versions["fast_path"] = "off"
    return versions
