"""Process settings that make long loops quicker."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_DENORMAL = 1e-40
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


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
