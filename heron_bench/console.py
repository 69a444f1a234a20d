"""Results go to standard output. Progress, warnings and errors go to standard error."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from heron_bench.logs import Advance, Progress, printable

out = Console(force_jupyter=False, markup=False, highlight=False, emoji=False)
err = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False)


def say(message: object, label: str = "", style: str = "") -> None:
    err.print(Text.assemble((label, style), printable(str(message))), soft_wrap=True)


class Warnings(logging.Handler):
    """Shows this package's warnings. Its errors, with their tracebacks, are for the log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            say(record.getMessage(), "Warning: ", "yellow")


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger = logging.getLogger("heron_bench")
    logger.addHandler(handler := Warnings())
    try:
        yield
    finally:
        logger.removeHandler(handler)


def show_traceback(text: str) -> None:
    for line in text.splitlines():
        say(line)


@contextmanager
def progress_bars(live: bool = True) -> Iterator[Progress]:
    """Bars count items, and fill by work, so that the time remaining allows for long items."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=24),
        bars.TextColumn("{task.fields[done]}/{task.fields[items]}", justify="right"),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=err,
        refresh_per_second=2,
        speed_estimate_period=math.inf,
    )

    def begin(title: str, items: int, work: float) -> Advance:
        if live:
            display.start()
        bar = display.add_task(printable(title), total=work or 1, done=0, items=items)
        display.advance(bar, 0)  # The first sample of the speed.
        done = 0

        def advance(more_items: int, more_work: float) -> None:
            nonlocal done
            tenth_before = 10 * done // max(items, 1)
            done += more_items
            display.update(bar, advance=more_work, done=done)
            if done >= items:  # Shares of work need not add up exactly.
                display.update(bar, completed=work or 1)
            # A log file shows no bar until the end.
            if (
                not (live and err.is_terminal)
                and 0 < done < items
                and 10 * done // items > tenth_before
            ):
                task = display.tasks[bar]
                if (task.elapsed or 0) > 20 and task.time_remaining is not None:
                    say(f"{title}: {done}/{items}, about {duration(task.time_remaining)} left")

        return advance

    try:
        yield begin
    finally:
        if display.live.is_started:
            display.stop()


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
