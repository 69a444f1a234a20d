"""Errors that reach the user as one message."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the place and the remedy, and is shown with no traceback."""


class HarnessError(RuntimeError):
    """Work was left undone through no fault of the input. Repeating the command resumes it."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: its nearest match, and what there is to choose from."""
    known = list(choices)
    closest = difflib.get_close_matches(name.lower(), known, n=1)
    guess = f'Did you mean "{closest[0]}"? ' if closest else ""
    return f"{guess}Choose from: {', '.join(known)}."
