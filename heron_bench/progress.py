"""How long work reports its progress, whoever displays it."""

from collections.abc import Callable

Advance = Callable[[int, float], None]
"""Moves a bar on by some items, and some work."""

Progress = Callable[[str, int, float], Advance]
"""Begins a bar with a title, a number of items and an amount of work."""
