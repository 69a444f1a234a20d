"""Keeping a detector from opening the files that hold the answers.

It stops Python's own `open`, which is enough for a mistake or a lazy cheat. It is no sandbox.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import Any

from heron_bench.zoo.store import Zoo

_forbidden: list[str] = []


@contextmanager
def answers_hidden(zoo: Zoo) -> Iterator[None]:
    _install_hook()
    pools = resources.files("heron_bench.attacks") / "pools"
    _forbidden[:] = [os.path.realpath(str(path)) + os.sep for path in (pools, *zoo.answer_key())]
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
