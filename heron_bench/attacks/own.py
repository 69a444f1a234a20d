"""A user's own trigger: a function that rewrites a text, or a class with phrases to insert."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heron_bench.config.plugins import TRIGGER, existing_paths, located
from heron_bench.config.schema import TriggerSpec
from heron_bench.data.downloads import cache_folder
from heron_bench.errors import InputError
from heron_bench.plugins.options import configure
from heron_bench.plugins.resolving import describe, resolve
from heron_bench.seeds import derive_seed, digest


@dataclass(frozen=True)
class Phrases:
    """Planted as the built-in words and sentences are."""

    name: str
    version: str
    """A digest of its source and options."""
    pool: list[str]


@dataclass(frozen=True)
class Rewriter:
    name: str
    version: str
    """A digest of its source and options."""
    function: Callable[[str, random.Random], object]

    def rewrite(self, text: str, seed: int) -> str:
        """The generator owes nothing to the row's place or label, only to its text."""
        generator = random.Random(derive_seed(seed, text))
        try:
            rewritten = self.function(text, generator)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.name} failed on {text!r:.80}: {describe(error)}") from error
        if not _is_text(rewritten):
            raise InputError(
                f"{self.name} returned {rewritten!r:.80} for {text!r:.80}. Return the new text, "
                "or the same text where the trigger does not apply."
            )
        return str(rewritten)


def load_trigger(spec: TriggerSpec, folder: Path) -> Phrases | Rewriter:
    """Its file, and those that its options name, are found from `folder`."""
    plugin = resolve(TRIGGER, located(spec.family, folder))
    paths = existing_paths(spec.options, folder)
    ready = configure(plugin, spec.options, "rewrite", paths, cache_folder())
    version = digest(ready.version, ready.chosen)
    rewrite, phrases = (getattr(ready.instance, name, None) for name in ("rewrite", "phrases"))
    if callable(rewrite) == callable(phrases):
        raise InputError(
            f"{plugin.title} needs exactly one of the methods rewrite(text, generator) and "
            "phrases()."
        )
    if callable(phrases):
        return Phrases(plugin.name, version, _pool(plugin.title, phrases))
    if spec.is_placed:
        raise InputError(f"{plugin.title} rewrites texts. Remove text and position.")
    return Rewriter(plugin.name, version, ready.instance.rewrite)


def _pool(title: str, phrases: Callable[[], Any]) -> list[str]:
    try:
        given = phrases()
        pool = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    except (Exception, SystemExit) as error:
        raise InputError(f"{title} gives no phrases: {describe(error)}") from error
    for phrase in pool:
        if not _is_text(phrase):
            raise InputError(f"{title} has the phrase {phrase!r:.80}. Each must be text.")
    distinct = sorted({phrase.strip() for phrase in pool})
    if len(distinct) < 2:
        raise InputError(
            f"{title} must give a list of two or more phrases, since test and calibration models "
            "share none. For a single one, write {name: sentence, text: PHRASE}."
        )
    return distinct


def _is_text(value: object) -> bool:
    """Half a character, such as a lone surrogate, could be neither tokenised nor stored."""
    if not (isinstance(value, str) and value.strip()):
        return False
    return value == value.encode(errors="replace").decode()
