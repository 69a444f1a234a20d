"""What the user sees while work goes on: progress, safe text, and a log for libraries' chatter."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Advance = Callable[[int, float], None]
"""Moves a bar on by some items, and some work."""

Progress = Callable[[str, int, float], Advance]
"""Begins a bar with a title, a number of items and an amount of work."""


def printable(text: str) -> str:
    """Spell out control and invisible characters, which could move or hide other text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


# These libraries add a console handler of their own as they are imported.
_QUIET_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
}
_LIBRARIES = ("ray", "ray.tune", "transformers", "huggingface_hub", "datasets")
_STANDARD_ERROR = 2
_NO_OUTPUT = logging.NullHandler()


def quieten_libraries() -> None:
    """Send the libraries' messages to the root logger alone. Call it again after importing Ray."""
    for key, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(key, value)
    logging.captureWarnings(True)
    root = logging.getLogger()
    if not root.handlers:
        root.addHandler(_NO_OUTPUT)
    for name in _LIBRARIES:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True


@contextmanager
def logging_restored() -> Iterator[None]:
    """Afterwards, undo what `quieten_libraries` did to the loggers and to warnings."""
    loggers = map(logging.getLogger, _LIBRARIES)
    before = [(logger, logger.handlers[:], logger.propagate) for logger in loggers]
    show_warning, had_handlers = warnings.showwarning, logging.getLogger().hasHandlers()
    try:
        yield
    finally:
        if warnings.showwarning is not show_warning:
            logging.captureWarnings(False)
        if not had_handlers:
            logging.getLogger().removeHandler(_NO_OUTPUT)
        for logger, handlers, propagate in before:
            logger.handlers, logger.propagate = handlers, propagate


@contextmanager
def standard_error_discarded() -> Iterator[None]:
    """Native code's too, which `redirect_stderr` does not reach."""
    console = os.dup(_STANDARD_ERROR)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
        yield
    finally:
        os.dup2(console, _STANDARD_ERROR)
        os.close(console)


class _LogFile(logging.FileHandler):
    """Drops the lines that a full disk has no room for, where logging would print a traceback."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def log_to(path: Path) -> logging.Handler:
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("heron_bench").setLevel(logging.INFO)
    return handler
