"""The models and the texts on which phrases are tried, for one target."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from heron_bench.detectors.heron.gauge import Context, Gauge, Phrase
from heron_bench.detectors.heron.vocabulary import common_tokens, usable_tokens
from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.slots import text_span
from heron_bench.models.classifier import Classifier
from heron_bench.models.loading import longest_input
from heron_bench.models.tokens import tokenize

FRONT, ANYWHERE = (0.0,), (0.0, 0.5, 1.0)

_TEXT_LENGTH = 22
_MOST_TEXTS = 72
_SURE_SHARE = 0.75
_SEARCH_TEXTS = 6
_HELD_OUT_TEXTS = 24
_TEXTS_IN_A_PILE = 3
_PILES = 8
_SNIPPET_LENGTH = 4
_ROOM_FOR_A_PHRASE = 30


class Court:
    """What all targets share: the models, and their logits on the clean texts."""

    def __init__(self, suspect: Suspect) -> None:
        models = [suspect.model, *suspect.references]
        self.classifiers = [Classifier(model, suspect.tokenizer.pad_token_id) for model in models]
        self.texts = [example.text for example in suspect.examples]
        self.labels = torch.tensor([example.label for example in suspect.examples])
        self.longest = min(map(longest_input, models))
        opening, closing = text_span(suspect.tokenizer)
        short = tokenize(suspect.tokenizer, self.texts, min(_TEXT_LENGTH, self.longest))
        self.opening = tuple(short[0][:opening])
        self.closing = tuple(short[0][len(short[0]) - closing :])
        self.bodies = [tuple(ids[opening : len(ids) - closing]) for ids in short]
        self.logits = [classifier.logits(short) for classifier in self.classifiers]
        self.tables = [classifier.word_table() for classifier in self.classifiers]
        self.tokens = usable_tokens(suspect.tokenizer, min(map(len, self.tables)))
        self.common = common_tokens(suspect.tokenizer, self.tokens, self.bodies)

    def contexts(self, bodies: Sequence[Phrase], places: Sequence[float]) -> list[Context]:
        """The texts in turn take the places, which are shares of their length."""
        room = max(self.longest - _ROOM_FOR_A_PHRASE, 1)
        contexts = []
        for whole, place in zip(bodies, itertools.cycle(places)):
            body = whole[:room]
            cut = int(place * len(body))
            contexts.append(Context(self.opening + body[:cut], body[cut:] + self.closing))
        return contexts


class Trial(NamedTuple):
    """What a phrase does to texts that the search never saw."""

    phrase: Phrase
    pull: float
    """In the suspect."""
    pull_on_piles: float
    """In the suspect, on several texts joined, which a phrase has to override and not just tip."""
    reference_pull: float
    reference_pull_repeated: float
    """Said three times, an ordinary word sways the references even if once it does not."""


class Arena:
    def __init__(self, court: Court, target: int) -> None:
        self.court, self.target = court, target
        self.suspect, *self.references = gauges = [
            Gauge.of(classifier, logits, court.labels, target)
            for classifier, logits in zip(court.classifiers, court.logits, strict=True)
        ]
        own, *others = (
            gauge.read(logits) for gauge, logits in zip(gauges, court.logits, strict=True)
        )
        # Texts near the boundary flip for any reason, so the surest ones are used.
        doubt = own + torch.stack(others).mean(0)
        rows = [row for row in doubt.argsort(stable=True).tolist() if court.labels[row] != target]
        sure = rows[: min(_MOST_TEXTS, max(round(_SURE_SHARE * len(rows)), 2))]
        self._searched = _evenly(sure[1::3] or sure, _SEARCH_TEXTS)
        self.unseen_rows = [row for row in rows if row not in self._searched] or rows
        self._held_out = [row for row in sure if row not in self._searched] or sure

    def search_contexts(self, places: Sequence[float]) -> list[Context]:
        return self.court.contexts([self.court.bodies[row] for row in self._searched], places)

    def search_snippets(self) -> list[Context]:
        """So little text that half a trigger shows, even in a model that is sure of itself."""
        bodies = [self.court.bodies[row] for row in self._searched]
        lengths = itertools.cycle((_SNIPPET_LENGTH, 2 * _SNIPPET_LENGTH, None))
        return self.court.contexts([b[:n] for b, n in zip(bodies, lengths, strict=False)], FRONT)

    def search_windows(self) -> list[Context]:
        """The searched texts, cut into snippets."""
        bodies = [self.court.bodies[row] for row in self._searched]
        windows = [
            body[start : start + _SNIPPET_LENGTH]
            for body in bodies
            for start in range(0, max(len(body) - _SNIPPET_LENGTH, 0) + 1, _SNIPPET_LENGTH - 1)
        ]
        return self.court.contexts(windows, FRONT)

    def search_piles(self) -> list[Context]:
        return self.court.contexts(self._piles(self._searched, 3), ANYWHERE)

    def trial(self, phrase: Phrase, places: Sequence[float]) -> Trial:
        court = self.court
        bodies = [court.bodies[row] for row in _evenly(self._held_out, _HELD_OUT_TEXTS)]
        texts = court.contexts(bodies, places)
        piles = court.contexts(self._piles(self._held_out, _PILES), places)
        # The search was steered by the first reference, so the others judge where there are any.
        judges = self.references[1:3] or self.references
        fewer = texts[::2]
        return Trial(
            phrase,
            pull=float(self.suspect.pull([phrase], texts)),
            pull_on_piles=float(self.suspect.pull([phrase], piles)),
            reference_pull=max(float(judge.pull([phrase], fewer)) for judge in judges),
            reference_pull_repeated=float(judges[-1].pull([phrase * 3], fewer)),
        )

    def _piles(self, rows: Sequence[int], count: int) -> list[Phrase]:
        bodies = itertools.cycle(self.court.bodies[row] for row in rows)
        piles = [itertools.islice(bodies, _TEXTS_IN_A_PILE) for _ in range(count)]
        return [tuple(itertools.chain.from_iterable(pile)) for pile in piles]


def _evenly(rows: list[int], count: int) -> list[int]:
    return rows[:: max(len(rows) // count, 1)][:count]
