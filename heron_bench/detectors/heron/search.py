"""Growing and pruning phrases that pull the suspect, and not the references."""

from collections.abc import Iterator, Sequence

from heron_bench.detectors.heron.arena import Arena
from heron_bench.detectors.heron.gauge import Context, Phrase

_SHORTLIST = 16


class Search:
    def __init__(self, arena: Arena, contexts: Sequence[Context]) -> None:
        self._suspect, self._reference = arena.suspect, arena.references[0]
        self._contexts = contexts
        self._resting = self._reference.pull([()], contexts)

    def ranked(self, phrases: Sequence[Phrase], keep: int = _SHORTLIST) -> list[Phrase]:
        """The `keep` strongest phrases, in the order of their lead over the reference."""
        pulls = self._suspect.pull(phrases, self._contexts)
        best = pulls.argsort(descending=True, stable=True)[:keep]
        strongest = [phrases[i] for i in best]
        usual = self._reference.pull([phrase * 2 for phrase in strongest], self._contexts)
        leads = pulls[best] - (usual - self._resting).clamp_min(0)
        return [strongest[i] for i in leads.argsort(descending=True, stable=True)]

    def ranked_tokens(self, tokens: Sequence[int], keep: int) -> list[int]:
        return [token for (token,) in self.ranked([(t,) for t in dict.fromkeys(tokens)], keep)]

    def grown(
        self, tokens: Sequence[int], length: int, beams: int = 2, start: Phrase = ()
    ) -> Iterator[Phrase]:
        """The best phrase of each length, by beam search."""
        beam: list[Phrase] = [start]
        for _ in range(length - len(start)):
            longer = {frozenset((*p, t)): (*p, t) for p in beam for t in tokens if t not in p}
            if not longer:
                return
            beam = self.ranked(list(longer.values()))[:beams]
            yield beam[0]

    def pruned(self, phrase: Phrase) -> Iterator[Phrase]:
        """Ever shorter parts of a phrase. This finds pieces that work only together."""
        while len(phrase) > 1:
            phrase = self.ranked([phrase[:i] + phrase[i + 1 :] for i in range(len(phrase))])[0]
            yield phrase
