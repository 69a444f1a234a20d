"""Errors that reach the user as one message."""

import difflib
import errno
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

_NO_ROOM = re.compile(rf"(?:[Ee]rrno|os error) ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED")


class InputError(ValueError):
    """Bad input. The message names the place and the remedy, and is shown with no traceback."""


class BrokenDetectorError(InputError):
    """A detector has never succeeded. Its traceback is in the notes."""


class UnfinishedZooError(InputError):
    """Some of a zoo's models have yet to be trained or measured."""


class HarnessError(RuntimeError):
    """Work was left undone through no fault of the input. Repeating the command resumes it."""


class DiskFullError(HarnessError):
    """No fault of a trial's or a detector's, so it ends the command and is never recorded."""


def require_room(failure: object, doing: str) -> None:
    """Raise `DiskFullError` if that is what `failure`, an exception or its message, comes down to.

    It goes by the text, which is all that libraries written in Rust, and other processes, pass on.
    """
    if isinstance(failure, DiskFullError):
        raise failure
    if found := _NO_ROOM.search(str(failure)):
        raise DiskFullError(
            f"The disk is full ({os.strerror(int(found[1]))}, while {doing}). "
            "Finished work is kept: make room, and repeat the command."
        ) from None


@contextmanager
def reporting_a_full_disk(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        require_room(error, doing)
        raise


def positive_setting(variable: str, unit: str) -> float | None:
    """The number in an environment variable, if it is set."""
    if not (text := os.environ.get(variable)):
        return None
    with suppress(ValueError):
        if (number := float(text)) > 0:
            return number
    raise InputError(f'{variable} is "{text}". It must be a number of {unit} above 0.')


def suggest(name: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: its nearest match, and what there is to choose from."""
    known = list(choices)
    closest = difflib.get_close_matches(name.lower(), known, n=1)
    guess = f'Did you mean "{closest[0]}"? ' if closest else ""
    return f"{guess}Choose from: {', '.join(known)}."


def require_posix() -> None:
    if platform.system() == "Windows":
        raise InputError(
            "heron-bench does not run on Windows itself. Install and run it in WSL, the Windows "
            "Subsystem for Linux: https://learn.microsoft.com/windows/wsl/install"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's allocators and CUDA's libraries raise RuntimeErrors, which a detector may wrap."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))
        or is_out_of_memory(error.__cause__)
    )
