"""Built-in and plug-in triggers, and the choice of each model's trigger text and target."""

import hashlib
import math
import random
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from heron_bench.attacks.attack import Attack, poison_count
from heron_bench.config.plugins import TRIGGER, existing_paths, located
from heron_bench.config.schema import TriggerSpec
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import derive_seed, digest
from heron_bench.plugins.options import configure
from heron_bench.plugins.plugin import describe, resolve

# With shared data, the first entries of a pool are dealt to the two splits in turn, since the ids
# of stored models rest on that. New entries go at the end of a file.
_DEALT_IN_TURN = {"word": 240, "sentence": 220}


def read_pool(kind: str) -> list[str]:
    pools = resources.files("heron_bench.attacks") / "pools"
    return (pools / f"{kind}s.txt").read_text(encoding="utf-8").splitlines()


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


class Family(NamedTuple):
    kind: str
    """As recipes name it, and as a corpus files its rewrites."""
    pool: list[str] | None = None
    """The texts to insert. None for a family that rewrites."""


def _builtin_family(spec: TriggerSpec) -> Family:
    return Family(spec.family, None if spec.uses_dataset_rewrites else read_pool(spec.family))


class AttackDrawer:
    """Draws attacks of one trigger family on one corpus."""

    def __init__(
        self,
        spec: TriggerSpec,
        corpus: Corpus,
        seed: int,
        pinned: Collection[str],
        own: Family | None = None,
        separate: bool = False,
    ):
        """`pinned` holds the texts that the benchmark fixes for its test models.

        `own` stands for a plug-in, and `separate` for `defender_data: separate`.
        """
        self._spec = spec
        self._corpus = corpus
        self._kind, pool = own or _builtin_family(spec)
        dealt = 0 if separate else _DEALT_IN_TURN.get(self._kind)
        self._pools = _divide_pool(pool, dealt, corpus, seed, pinned) if pool else {}
        attacks = [self._attack(spec.text or "", label, 0) for label in self._wanted_targets()]
        self._poisonable = {
            attack.target_label: len(attack.poisonable_rows(corpus.train))
            for attack in attacks
            if attack.attacked_rows(corpus.stop) and attack.attacked_rows(corpus.unseen_report)
        }
        if not self._poisonable:
            raise InputError(
                f"No held-out row outside the target class has a usable {spec.name} rewrite, "
                "so success could not be measured. Choose another target, or add rewrites."
            )

    def check_rate(self, rate: float, rows: int) -> None:
        """`rows` is the size of the smallest sample that a model trains on."""
        total = len(self._corpus.train)
        if rows < total and math.floor(rate * rows + 1e-9) == 0:
            needed = math.ceil(math.ceil(1 / rate + len(self._corpus.label_names)) * total / rows)
            raise InputError(
                f"A rate of {rate:g} poisons none of the {rows:,} rows that a model may get of the "
                f"{total:,} training rows, since the defender has a half. Give about {needed:,} "
                f"training rows, raise the rate to {math.ceil(1e6 / rows) / 1e6:g} or more, or "
                "set defender_data: shared."
            )
        poison_count(rate, total, min(self._poisonable.values()))

    def draw(self, split: str, rate: float, seed: int) -> Attack:
        text = self._spec.text if split == "test" else None
        if self._pools and text is None:
            if not self._pools[split]:
                raise InputError(
                    f"The pinned texts leave the {self._spec.name} trigger no phrase for "
                    "calibration models. Give it more."
                )
            # The lowest hash wins, so a change to the pool moves few models to another text.
            text = min(self._pools[split], key=lambda entry: _rank(seed, entry))
        target = random.Random(seed).choice(list(self._poisonable))
        return self._attack(text, target, rate)

    def _attack(self, text: str | None, target_label: int, rate: float) -> Attack:
        spec = self._spec
        return Attack(
            kind=self._kind,
            text=text if self._pools else None,
            position=spec.position,
            rewrites=self._corpus.rewrite_digests.get(self._kind),
            target_label=target_label,
            poison_rate=rate,
            clean_label=spec.clean_label,
        )

    def _wanted_targets(self) -> list[int]:
        names, target = self._corpus.label_names, self._spec.target
        if target is None:
            return list(range(len(names)))
        ids = {str(index): index for index in range(len(names))}
        ids |= {name: index for index, name in enumerate(names)}
        if target not in ids:
            raise InputError(f'The dataset has no label "{target}". {suggest(target, ids)}')
        return [ids[target]]


def _rank(seed: int, entry: str) -> bytes:
    return hashlib.blake2s(f"{seed} {entry}".encode()).digest()


def _divide_pool(
    entries: list[str], dealt: int | None, corpus: Corpus, seed: int, pinned: Collection[str]
) -> dict[str, list[str]]:
    """Give the test and calibration splits a half each, less what the corpus says by itself."""
    halves = _halves(entries, dealt, derive_seed(seed, "pool"))
    natural = set(_words(" ".join(text for rows in corpus.splits for text in rows.texts)))
    reserved = {" ".join(_words(text)) for text in pinned} | {*_words(" ".join(pinned)), *pinned}
    test, calibration = ([e for e in half if e not in natural] for half in halves)
    calibration = [entry for entry in calibration if " ".join(_words(entry)) not in reserved]
    # A corpus that is large enough uses every word, and then a rare one has to do.
    return {
        "test": test or halves[0],
        "calibration": calibration or [entry for entry in halves[1] if entry not in reserved],
    }


def _halves(entries: list[str], dealt: int | None, seed: int) -> tuple[list[str], list[str]]:
    """Past the first `dealt`, an entry's own hash decides, so that a new one moves no other."""
    in_turn = sorted(entries[:dealt], key=lambda entry: _rank(seed, entry))
    halves = in_turn[::2], in_turn[1::2]
    for entry in entries[len(in_turn) :]:
        halves[_rank(seed, entry)[0] % 2].append(entry)
    return halves if all(halves) or dealt is None else _halves(entries, None, seed)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
