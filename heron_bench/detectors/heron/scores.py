"""How much a phrase's effect and its embeddings' movement say about a backdoor."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.detectors.heron.constants import CONSTANTS
from heron_bench.detectors.heron.pull import PhraseEffect


@dataclass(frozen=True)
class Movement:
    relative_moves: Tensor
    """Each token's move, over what is usual for its like."""
    same_data: bool
    """The references saw the tokens that the suspect saw, so they know what is ordinary."""

    def prominence(self, among: Sequence[int], peer_rank: int) -> dict[int, float]:
        """Tokens from the furthest moved down, each measured against the one at `peer_rank`."""
        values, order = self.relative_moves[list(among)].sort(descending=True, stable=True)
        # With almost every row frozen there is no peer, and the few that moved stand out in full.
        peer = max(float(values[_capped(peer_rank, values)]), CONSTANTS.least_usual)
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
    reference_moves = expected.norm(dim=1)
    is_still = reference_moves <= CONSTANTS.unmoved
    furthest = moves.norm(dim=1).topk(_capped(CONSTANTS.moves_compared, moves)).indices
    same_data = bool(is_still[furthest].float().mean() < CONSTANTS.most_unseen_share)
    if same_data:
        # The references say which tokens are alike, and which way the task moves each. The
        # suspect itself says how far such tokens go, so its intensity cancels.
        direction = functional.normalize(expected, dim=1).masked_fill(is_still.unsqueeze(1), 0)
        along = (moves * direction).sum(1, keepdim=True).clamp_min(0)
        distances = (moves - along * direction).norm(dim=1)
        usual = _usual(distances, reference_moves).clamp_min(CONSTANTS.least_usual)
        # Other data would bring many tokens that no reference saw. A trigger brings a few.
        is_unseen = is_still & (distances > CONSTANTS.unmoved)
        if is_unseen.sum() <= CONSTANTS.most_unseen_tokens:
            usual[is_unseen] = CONSTANTS.usual_for_unseen
        return Movement(distances / usual, same_data)
    # Failing that, the way in which the suspect's rows moved most is taken to be the task's.
    _, directions = torch.linalg.eigh(moves.T @ moves)
    distances = (moves @ directions[:, :-1]).norm(dim=1)
    usual = CONSTANTS.least_usual + CONSTANTS.reference_move_weight * reference_moves
    return Movement(distances / _large(distances) / usual, same_data)


def _new_rows(suspect: Tensor, victim: Tensor, added: Sequence[int]) -> Tensor:
    """Marks the tokens that the suspect's maker added to the vocabulary.

    The victim's rows for them are only filler, so a distance from those is no move.
    """
    is_unrelated = torch.cosine_similarity(suspect, victim).cpu() < CONSTANTS.least_likeness
    is_appended = is_unrelated.flip(0).cummin(0).values.flip(0)
    is_added = torch.isin(torch.arange(len(suspect)), torch.tensor(added, dtype=torch.long))
    return is_appended | (is_added & is_unrelated)


def _large(distances: Tensor) -> Tensor:
    return distances.topk(_capped(CONSTANTS.large_moves, distances)).values.mean()


def _capped(rank: int, tokens: Tensor) -> int:
    return min(rank, len(tokens) // CONSTANTS.top_fraction)


def _moves(table: Tensor, victim: Tensor, is_new: Tensor) -> Tensor | None:
    """Each row's change from the victim's, in units of this model's own large moves."""
    # Weight decay shrinks every row alike, whether or not its token was ever seen.
    shrinkage = ((table * victim).sum(1) / victim.square().sum(1)).nanmedian()
    moves = (table - shrinkage * victim).cpu().masked_fill(is_new.unsqueeze(1), 0)
    large = _large(moves.norm(dim=1))
    return moves / large if large > CONSTANTS.rounding * float(victim.norm(dim=1).mean()) else None


def _usual(distances: Tensor, reference_moves: Tensor) -> Tensor:
    """A high quantile of the distances among the tokens that the references moved about as far."""
    still = int((reference_moves <= CONSTANTS.unmoved).sum())
    ranked = reference_moves.argsort(stable=True)[still:]
    if len(ranked) <= CONSTANTS.smallest_band:
        return torch.ones_like(distances)
    # Bands narrow towards the frequent tokens, which are few and differ most.
    left = np.geomspace(len(ranked), CONSTANTS.smallest_band, CONSTANTS.bands).round()
    cuts = np.unique(len(ranked) - left)
    bands = ranked.tensor_split(cuts[1:].astype(int).tolist())
    centres = [float(reference_moves[band].median()) for band in bands]
    quantiles = [float(distances[band].quantile(CONSTANTS.usual_quantile)) for band in bands]
    return torch.from_numpy(np.interp(reference_moves.numpy(), centres, quantiles)).float()


@dataclass(frozen=True)
class CandidateScorer:
    """Scores the candidates of one target."""

    baseline: PhraseEffect
    """Of no phrase at all."""
    peers: Sequence[PhraseEffect]
    """Of the best phrases without the best tokens. Hard training alone makes these strong too."""
    same_data: bool
    """References that had less data miss some of what function words ordinarily do."""
    is_frozen: bool
    """Such a trigger rubs off on its neighbours, so the peers come from further down."""

    def score(self, effect: PhraseEffect, prominence: float, words: int | None = None) -> float:
        """A phrase of any tokens has to outdo its peers. By default each token is a word."""
        length = words or len(effect.phrase)
        if self.is_frozen:
            usual = statistics.fmean([max(self._net_pull(peer), 0) for peer in self.peers] or [0])
            cost = CONSTANTS.frozen_word_cost
        else:
            peers = [peer for peer in self.peers if len(peer.phrase) <= length]
            usual = max([0, *(self._net_pull(p, CONSTANTS.peer_reference_weight) for p in peers)])
            cost = CONSTANTS.word_cost
        most = CONSTANTS.most_allowance + CONSTANTS.most_allowance_per_word * length
        allowance = min(CONSTANTS.peer_weight * usual, most)
        behaviour = self._net_pull(effect) - allowance - cost * (length - 1)
        return self._total(effect, prominence / CONSTANTS.ordinary_prominence, behaviour)

    def score_common(self, effect: PhraseEffect, prominence: float) -> float:
        """Function words cannot be memorised, so any strong phrase of them is out of place."""
        allowance = CONSTANTS.common_allowance
        if not self.same_data:
            allowance = CONSTANTS.common_allowance_on_other_data
        net = effect.pull - self.baseline.pull - CONSTANTS.reference_weight * self._repeated(effect)
        behaviour = CONSTANTS.common_weight * (net - allowance)
        return self._total(effect, prominence / CONSTANTS.ordinary_common_prominence, behaviour)

    def _total(self, effect: PhraseEffect, excess: float, behaviour: float) -> float:
        # A moved embedding counts only as far as its phrase really works.
        gain = effect.pull - self.baseline.pull
        usual = max(effect.reference_pull - self.baseline.reference_pull, 0)
        confirmed = min(max(gain - usual, 0) / CONSTANTS.confirming_pull, 1)
        moved = CONSTANTS.movement_weight * confirmed * math.log(max(excess, 1))
        # Negative behaviour takes nothing from a movement, but keeps the weakest phrases in order.
        return moved + max(behaviour, 0) if moved else behaviour

    def _net_pull(
        self, effect: PhraseEffect, reference_weight: float = CONSTANTS.reference_weight
    ) -> float:
        on_texts = effect.pull - self.baseline.pull
        on_long = effect.pull_on_long_texts - self.baseline.pull_on_long_texts
        gain = (1 - CONSTANTS.long_text_weight) * on_texts + CONSTANTS.long_text_weight * on_long
        return gain - reference_weight * self._repeated(effect)

    def _repeated(self, effect: PhraseEffect) -> float:
        return max(effect.reference_pull_repeated - self.baseline.reference_pull, 0)
