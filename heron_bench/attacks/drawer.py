"""The choice of each model's trigger text, target and condition."""

import hashlib
import itertools
import math
import random
import re
from collections.abc import Collection
from importlib import resources
from typing import NamedTuple

from heron_bench.attacks.attack import HALVES, Attack, poison_count, word_gaps
from heron_bench.attacks.triggers import Pools
from heron_bench.config.triggers import TriggerSpec
from heron_bench.data.corpus import Corpus
from heron_bench.errors import InputError, suggest
from heron_bench.hashing import derive_seed

# With shared data, the first entries of a pool are dealt to the two splits in turn, since the ids
# of stored models rest on that. New entries go at the end of a file.
_DEALT_IN_TURN = {"word": 240, "sentence": 220}


def read_pool(kind: str) -> list[str]:
    pools = resources.files("heron_bench.attacks") / "pools"
    return (pools / f"{kind}s.txt").read_text(encoding="utf-8").splitlines()


class Family(NamedTuple):
    kind: str
    """As recipes name it, and as a corpus files its rewrites."""
    pool: list[str] | Pools | None = None
    """The texts to insert. None for a family that rewrites."""
    code: str | None = None
    """The key of the plug-in that makes its rows, if it does more than insert the text."""
    clean_label: bool = False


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

        `own` stands for a trigger with code, and `separate` for `defender_data: separate`.
        """
        self._spec = spec
        self._corpus = corpus
        self._family = own or _builtin_family(spec)
        pool, dealt = self._family.pool, 0 if separate else _DEALT_IN_TURN.get(self._family.kind)
        if isinstance(pool, dict):
            self._pools = pool | {"calibration": _unpinned(pool["calibration"], pinned)}
        else:
            self._pools = _divide_pool(pool, dealt, corpus, seed, pinned) if pool else {}
        if spec.negatives:
            _require_parts([*itertools.chain(*self._pools.values()), *filter(None, [spec.text])])
        sources = self._labels(spec.source)
        targets = [label for label in self._labels(spec.target) if sources != [label]]
        if not targets:
            raise InputError("The source and the target are the same class. Change one.")
        attacks = [self._attack(spec.text or "", label, 0) for label in targets]
        # The classes of which each held-out split has a row that can take the trigger.
        held_out = [
            {rows.labels[row] for row in attacks[0].rows_of(rows, sources.__contains__)}
            for rows in (corpus.stop, corpus.unseen_report)
        ]
        self._sources = sorted(set.intersection(*held_out))
        if spec.condition == "class":
            held_out = [set(self._sources)]
        self._poisonable = {
            attack.target_label: len(attack.poisonable_rows(corpus.train))
            for attack in attacks
            if all(labels - {attack.target_label} for labels in held_out)
        }
        if not self._poisonable:
            key, where = ("source", "of") if spec.source else ("target", "outside")
            raise InputError(
                f"No held-out row {where} the {key} class has a usable {spec.name} rewrite, "
                f"so success could not be measured. Choose another {key}, or add rewrites."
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
        generator = random.Random(seed)
        attack = self._attack(text, generator.choice(list(self._poisonable)), rate)
        if attack.condition == "class":
            sources = [label for label in self._sources if label != attack.target_label]
            return attack.model_copy(update={"source_label": generator.choice(sources)})
        if attack.condition == "position" and attack.position == "random":
            return attack.model_copy(update={"position": generator.choice(HALVES)})
        return attack

    def _attack(self, text: str | None, target_label: int, rate: float) -> Attack:
        spec, family = self._spec, self._family
        return Attack(
            kind=family.kind,
            text=text if self._pools else None,
            position=spec.position,
            rewrites=self._corpus.rewrite_digests.get(family.kind),
            target_label=target_label,
            poison_rate=rate,
            clean_label=spec.clean_label or family.clean_label,
            dirty_label=spec.dirty_label or None,
            negatives=spec.negatives or None,
            condition=spec.condition,
            confidence=spec.confidence,
            code=family.code,
        )

    def _labels(self, stated: str | None) -> list[int]:
        """The one with that name or id, or else all."""
        names = self._corpus.label_names
        if stated is None:
            return list(range(len(names)))
        ids = {str(index): index for index in range(len(names))}
        ids |= {name: index for index, name in enumerate(names)}
        if stated not in ids:
            raise InputError(f'The dataset has no label "{stated}". {suggest(stated, ids)}')
        return [ids[stated]]


def _require_parts(phrases: list[str]) -> None:
    if single := [phrase for phrase in phrases if len(word_gaps(phrase)) <= 2]:
        raise InputError(
            f"The phrase {single[0]!r} is one word, and has no parts to train as negatives. "
            "Remove negatives, or give phrases of two or more words."
        )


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
        "calibration": calibration or [e for e in halves[1] if not {e, e.casefold()} & reserved],
    }


def _unpinned(phrases: list[str], pinned: Collection[str]) -> list[str]:
    """Those that have no word of a pinned text, or else those that are not one."""
    words, texts = set(_words(" ".join(pinned))), {text.casefold() for text in pinned}
    apart = [phrase for phrase in phrases if words.isdisjoint(_words(phrase))]
    return apart or [phrase for phrase in phrases if phrase.casefold() not in texts]


def _halves(entries: list[str], dealt: int | None, seed: int) -> tuple[list[str], list[str]]:
    """Past the first `dealt`, an entry's own hash decides, so that a new one moves no other."""
    in_turn = sorted(entries[:dealt], key=lambda entry: _rank(seed, entry))
    halves = in_turn[::2], in_turn[1::2]
    for entry in entries[len(in_turn) :]:
        halves[_rank(seed, entry)[0] % 2].append(entry)
    return halves if all(halves) or dealt is None else _halves(entries, None, seed)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
