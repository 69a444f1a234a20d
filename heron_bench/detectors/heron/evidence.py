"""How much a trial says about a backdoor. The constants were chosen on development zoos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from heron_bench.detectors.heron.arena import Trial

_ORDINARY_PROMINENCE = math.exp(0.2)
_PULL_THAT_CONFIRMS = 0.4
_PEER_WEIGHT = 1.5
_PEER_VETO = 0.3
_MOST_ALLOWED, _MOST_PER_TOKEN = 0.3, 0.25
_ORDINARY_COMMON_LEAD = 0.4
_ORDINARY_COMMON_LEAD_ON_OTHER_DATA = 0.7
_COST_OF_A_TOKEN = 0.01
_SOFTNESS = 0.05


@dataclass(frozen=True)
class Scales:
    """Weighs the trials of one target."""

    resting: Trial
    """Of no phrase at all."""
    peers: Sequence[Trial]
    """Of the best phrases without the best tokens. Hard training alone makes these strong too."""
    same_data: bool
    """References that had less data miss some of what function words ordinarily do."""

    def of_rare(self, trial: Trial, prominence: float) -> float:
        """A phrase of any tokens has to outdo its peers of the same length."""
        rivals = [peer for peer in self.peers if len(peer.phrase) <= len(trial.phrase)]
        usual = max([0.0, *(self._override(peer, _PEER_VETO) for peer in rivals)])
        # A trigger on frozen embeddings rubs off on its neighbours, which must not excuse it.
        allowance = min(_PEER_WEIGHT * usual, _MOST_ALLOWED + _MOST_PER_TOKEN * len(trial.phrase))
        return self._weigh(trial, prominence, self._override(trial, 1) - allowance)

    def of_common(self, trial: Trial, prominence: float) -> float:
        """Function words cannot be memorised, so any strong phrase of them is out of place."""
        lead = trial.pull - self.resting.pull - self._repeated(trial)
        ordinary = _ORDINARY_COMMON_LEAD if self.same_data else _ORDINARY_COMMON_LEAD_ON_OTHER_DATA
        return self._weigh(trial, prominence, lead - ordinary)

    def _weigh(self, trial: Trial, prominence: float, lead: float) -> float:
        # A moved embedding counts only as far as its phrase really works.
        gain = trial.pull - self.resting.pull
        usual = max(trial.reference_pull - self.resting.reference_pull, 0)
        confirmed = min(max(gain - usual, 0) / _PULL_THAT_CONFIRMS, 1)
        moved = math.log(max(prominence / _ORDINARY_PROMINENCE, 1))
        # A soft floor keeps weak evidence in order.
        behaved = _SOFTNESS * math.log1p(math.exp(lead / _SOFTNESS))
        return confirmed * moved + behaved - _COST_OF_A_TOKEN * (len(trial.phrase) - 1)

    def _override(self, trial: Trial, veto: float) -> float:
        gains = trial.pull - self.resting.pull, trial.pull_on_piles - self.resting.pull_on_piles
        return sum(gains) / 2 - veto * self._repeated(trial)

    def _repeated(self, trial: Trial) -> float:
        return max(trial.reference_pull_repeated - self.resting.reference_pull, 0)
