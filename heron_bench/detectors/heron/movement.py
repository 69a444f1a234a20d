"""Which tokens fine-tuning moved further than their frequency explains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
