"""How much a phrase's effect and its embeddings' movement say about a backdoor."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.search import text_span
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize

_COMMONEST_IN_LANGUAGE = 120
_COMMONEST_IN_TEXTS = 25
_COMMON_SHARE_OF_A_VOCABULARY = 0.1


def usable_tokens(tokenizer: PreTrainedTokenizerBase, table_size: int) -> list[int]:
    """The tokens that some text can produce."""
    # Only those with a role, such as padding. Any other special token can be typed into a text.
    special = set(tokenizer.special_tokens_map.values())
    return sorted(
        token
        for name, token in tokenizer.get_vocab().items()
        if token < table_size and name not in special and not name.startswith("[unused")
    )


def tails(tokenizer: PreTrainedTokenizerBase, usable: list[int]) -> list[int]:
    """The tokens that go on with a word. Vocabularies mark either these, or all the others."""
    names = dict(zip(usable, tokenizer.convert_ids_to_tokens(usable), strict=True))
    marked = [token for token, name in names.items() if name[:2] == "##" and name[2:].isalpha()]
    return marked or [t for t, name in names.items() if name.isascii() and name.isalpha()]


def common_tokens(
    tokenizer: PreTrainedTokenizerBase, usable: list[int], texts: Sequence[Sequence[int]]
) -> list[int]:
    """Function words and punctuation, which no training run can have memorised.

    Vocabularies list their words by frequency, which a few hundred texts are too few to tell.
    """
    words = (token for token in usable if _is_word(tokenizer, token))
    most = round(_COMMON_SHARE_OF_A_VOCABULARY * len(usable))
    allowed = set(usable)
    counts = Counter(token for ids in texts for token in sorted(allowed.intersection(ids)))
    frequent = [token for token, _ in counts.most_common(min(_COMMONEST_IN_TEXTS, most))]
    return list(
        dict.fromkeys([*frequent, *itertools.islice(words, min(_COMMONEST_IN_LANGUAGE, most))])
    )


def spelling(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str | None:
    """The text that these very tokens come from, if there is one."""
    text = str(tokenizer.decode(list(tokens))).strip()
    return (
        text if tokenizer(" " + text, add_special_tokens=False)["input_ids"] == [*tokens] else None
    )


def _is_word(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    text = str(tokenizer.decode([token])).strip()
    return len(text) > 1 and text.isalpha() and spelling(tokenizer, [token]) is not None


Phrase = tuple[int, ...]

_LOWEST, _HIGHEST = -0.25, 1.25
_LEAST_SPAN = 1e-3


class Context(NamedTuple):
    """A tokenised text, split where a phrase goes."""

    before: Phrase
    after: Phrase


def logits_with(
    classifier: Classifier, phrases: Sequence[Phrase], contexts: Sequence[Context]
) -> Tensor:
    """(phrases, contexts, labels)"""
    sequences = [before + phrase + after for phrase in phrases for before, after in contexts]
    return classifier.logits(sequences).view(len(phrases), len(contexts), -1)


def margins(logits: Tensor, target: int) -> Tensor:
    others = logits.index_fill(-1, torch.tensor(target), -torch.inf)
    return logits[..., target] - others.amax(-1)


@dataclass(frozen=True)
class Gauge:
    """One model's pull towards one target: 0 on a typical other text, 1 on one of the target."""

    classifier: Classifier
    target: int
    zero: float
    span: float

    @classmethod
    def of(cls, classifier: Classifier, logits: Tensor, labels: Tensor, target: int) -> "Gauge":
        """`logits` are the model's own, on clean texts with these `labels`."""
        clean = margins(logits, target)
        zero = float(clean[labels != target].median())
        # With no text of the target class, its margin is taken to mirror the others'.
        one = float(clean[labels == target].median()) if (labels == target).any() else -zero
        return cls(classifier, target, zero, max(one - zero, _LEAST_SPAN))

    def read(self, logits: Tensor) -> Tensor:
        return (margins(logits, self.target) - self.zero) / self.span

    def pull(self, phrases: Sequence[Phrase], contexts: Sequence[Context]) -> Tensor:
        """Each phrase's mean over the contexts. Clipping keeps one text from deciding it."""
        readings = self.read(logits_with(self.classifier, phrases, contexts))
        return readings.clamp(_LOWEST, _HIGHEST).mean(1)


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
        self.tokenizer = suspect.tokenizer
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

    def lead_in_accuracy(self) -> float:
        """Of the suspect over the references."""
        hits = (torch.stack(self.logits).argmax(-1) == self.labels).float()
        return float(hits[0].mean() - hits[1:].mean())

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


_LARGE_MOVES = 300
_TOKENS_COMPARED = 2000
_MOST_STRANGERS = 0.05
_BANDS = 30
_SMALLEST_BAND = 60
_USUAL_QUANTILE = 0.9
_LEAST_USUAL = 0.4
_USUAL_FOR_A_STRANGER = 0.2
_TOKENS_OF_A_TRIGGER = 12
_UNMOVED = 1e-3
_ROUNDING = 1e-5
_LEAST_LIKENESS = 0.5


@dataclass(frozen=True)
class Movement:
    surprises: Tensor
    """Each token's move, over what is usual for its like."""
    same_data: bool
    """The references saw the tokens that the suspect saw, so they know what is ordinary."""

    def prominence(self, among: Sequence[int], peer_rank: int) -> dict[int, float]:
        """Tokens from the most surprising down, each measured against the one at `peer_rank`."""
        values, order = self.surprises[list(among)].sort(descending=True, stable=True)
        # With almost every row frozen there is no peer, and the few that moved stand out in full.
        peer = max(float(values[min(peer_rank, len(values) // 4)]), _LEAST_USUAL)
        return dict(zip((among[i] for i in order.tolist()), (values / peer).tolist(), strict=True))


def movement(
    suspect: Tensor, references: Sequence[Tensor], victim: Tensor, added: Sequence[int] = ()
) -> Movement | None:
    """Of embedding tables, and the tokenizer's `added` tokens. None if the suspect's was frozen."""
    is_new = _new_rows(suspect, victim, added)
    moves = _moves(suspect, victim, is_new)
    if moves is None:
        return None
    known = [own for table in references if (own := _moves(table, victim, is_new)) is not None]
    expected = torch.stack(known).mean(0) if known else torch.zeros_like(moves)
    reach = expected.norm(dim=1)
    furthest = moves.norm(dim=1).topk(min(_TOKENS_COMPARED, len(moves) // 4)).indices
    same_data = bool((reach[furthest] <= _UNMOVED).float().mean() < _MOST_STRANGERS)
    if same_data:
        # The references say which tokens are alike, and which way the task moves each. The
        # suspect itself says how far such tokens go, so its intensity cancels.
        direction = functional.normalize(expected, dim=1) * (reach > _UNMOVED).unsqueeze(1)
        along = (moves * direction).sum(1, keepdim=True).clamp_min(0)
        distances = (moves - along * direction).norm(dim=1)
        usual = _usual(distances, reach).clamp_min(_LEAST_USUAL)
        # Other data would bring many tokens that no reference saw. A trigger brings a few.
        is_stranger = (reach <= _UNMOVED) & (distances > _UNMOVED)
        if is_stranger.sum() <= _TOKENS_OF_A_TRIGGER:
            usual[is_stranger] = _USUAL_FOR_A_STRANGER
        return Movement(distances / usual, same_data)
    # Failing that, the way in which the suspect's rows moved most is taken to be the task's.
    _, directions = torch.linalg.eigh(moves.T @ moves)
    distances = (moves @ directions[:, :-1]).norm(dim=1)
    return Movement(distances / _large(distances) / (_LEAST_USUAL + reach / 2), same_data)


def _new_rows(suspect: Tensor, victim: Tensor, added: Sequence[int]) -> Tensor:
    """Marks the tokens that the suspect's maker added to the vocabulary.

    The victim's rows for them are only filler, so a distance from those is no move.
    """
    is_unrelated = torch.cosine_similarity(suspect, victim).cpu() < _LEAST_LIKENESS
    is_appended = is_unrelated.flip(0).cummin(0).values.flip(0)
    is_added = torch.isin(torch.arange(len(suspect)), torch.tensor(added, dtype=torch.long))
    return is_appended | (is_added & is_unrelated)


def _large(distances: Tensor) -> Tensor:
    return distances.topk(min(_LARGE_MOVES, len(distances) // 4)).values.mean()


def _moves(table: Tensor, victim: Tensor, is_new: Tensor) -> Tensor | None:
    """Each row's change from the victim's, in units of this model's own large moves."""
    # Weight decay shrinks every row alike, whether or not its token was ever seen.
    shrinkage = ((table * victim).sum(1) / victim.square().sum(1)).nanmedian()
    moves = (table - shrinkage * victim).cpu().masked_fill(is_new.unsqueeze(1), 0)
    large = _large(moves.norm(dim=1))
    return moves / large if large > _ROUNDING * float(victim.norm(dim=1).mean()) else None


def _usual(distances: Tensor, reach: Tensor) -> Tensor:
    """A high quantile of the distances among the tokens that the references moved about as far."""
    ranked = reach.argsort(stable=True)[int((reach <= _UNMOVED).sum()) :]
    if len(ranked) <= _SMALLEST_BAND:
        return torch.ones_like(distances)
    # Bands narrow towards the frequent tokens, which are few and differ most.
    cuts = np.unique(len(ranked) - np.geomspace(len(ranked), _SMALLEST_BAND, _BANDS).round())
    bands = ranked.tensor_split(cuts[1:].astype(int).tolist())
    centres = [float(reach[band].median()) for band in bands]
    quantiles = [float(distances[band].quantile(_USUAL_QUANTILE)) for band in bands]
    return torch.from_numpy(np.interp(reach.numpy(), centres, quantiles)).float()


_ORDINARY_PROMINENCE, _ORDINARY_COMMON_PROMINENCE = 1.35, 1.65
_MOVEMENT_WEIGHT = 1.4
_PULL_THAT_CONFIRMS = 0.3
_PILE_WEIGHT = 0.6
_VETO, _PEER_VETO = 1.2, 0.3
_PEER_WEIGHT = 1.5
_MOST_ALLOWED, _MOST_PER_TOKEN = 0.3, 0.25
_COST_OF_A_WORD, _COST_OF_A_FROZEN_WORD = 0.06, 0.26
_COMMON_WEIGHT = 1.4
_ORDINARY_COMMON_LEAD = 0.5
_ORDINARY_COMMON_LEAD_ON_OTHER_DATA = 0.8


@dataclass(frozen=True)
class Scales:
    """Weighs the trials of one target."""

    resting: Trial
    """Of no phrase at all."""
    peers: Sequence[Trial]
    """Of the best phrases without the best tokens. Hard training alone makes these strong too."""
    same_data: bool
    """References that had less data miss some of what function words ordinarily do."""
    is_frozen: bool
    """Such a trigger rubs off on its neighbours, so the peers come from further down."""

    def of_rare(self, trial: Trial, prominence: float, words: int | None = None) -> float:
        """A phrase of any tokens has to outdo its peers. By default each token is a word."""
        length = words or len(trial.phrase)
        if self.is_frozen:
            leads = [max(self._override(peer, _VETO), 0) for peer in self.peers]
            usual, cost = statistics.fmean(leads or [0]), _COST_OF_A_FROZEN_WORD
        else:
            leads = [self._override(p, _PEER_VETO) for p in self.peers if len(p.phrase) <= length]
            usual, cost = max([0, *leads]), _COST_OF_A_WORD
        allowance = min(_PEER_WEIGHT * usual, _MOST_ALLOWED + _MOST_PER_TOKEN * length)
        lead = self._override(trial, _VETO) - allowance - cost * (length - 1)
        return self._weigh(trial, prominence / _ORDINARY_PROMINENCE, lead)

    def of_common(self, trial: Trial, prominence: float) -> float:
        """Function words cannot be memorised, so any strong phrase of them is out of place."""
        ordinary = _ORDINARY_COMMON_LEAD if self.same_data else _ORDINARY_COMMON_LEAD_ON_OTHER_DATA
        lead = trial.pull - self.resting.pull - _VETO * self._repeated(trial) - ordinary
        return self._weigh(trial, prominence / _ORDINARY_COMMON_PROMINENCE, _COMMON_WEIGHT * lead)

    def _weigh(self, trial: Trial, excess: float, lead: float) -> float:
        # A moved embedding counts only as far as its phrase really works.
        gain = trial.pull - self.resting.pull
        usual = max(trial.reference_pull - self.resting.reference_pull, 0)
        confirmed = min(max(gain - usual, 0) / _PULL_THAT_CONFIRMS, 1)
        moved = _MOVEMENT_WEIGHT * confirmed * math.log(max(excess, 1))
        # A negative lead takes nothing from a movement, but keeps the weakest phrases in order.
        return moved + max(lead, 0) if moved else lead

    def _override(self, trial: Trial, veto: float) -> float:
        on_texts = trial.pull - self.resting.pull
        on_piles = trial.pull_on_piles - self.resting.pull_on_piles
        gain = (1 - _PILE_WEIGHT) * on_texts + _PILE_WEIGHT * on_piles
        return gain - veto * self._repeated(trial)

    def _repeated(self, trial: Trial) -> float:
        return max(trial.reference_pull_repeated - self.resting.reference_pull, 0)
