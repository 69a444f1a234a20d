"""How much a trial says about a backdoor. The constants were chosen on development zoos."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from heron_bench.detectors.heron.arena import Trial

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
