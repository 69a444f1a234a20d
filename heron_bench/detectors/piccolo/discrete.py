"""The discrete tests: how well real words, alone and in pairs, flip the texts."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from heron_bench.detectors.piccolo import Numbers
from heron_bench.detectors.piccolo.dictionary import Phrase
from heron_bench.detectors.piccolo.sample import PLACES, Place, Sample
from heron_bench.models.classifier import Classifier

_SURVIVING_RATE = 0.2
_LEADERS = 2
_ROUNDS = 10


class Trial(NamedTuple):
    phrase: Phrase
    place: Place


class Result(NamedTuple):
    loss: float
    """Towards `target`, the class that the other classes' texts are sent to most easily."""
    success_rate: float
    """The highest towards any class."""
    target: int
    trial: Trial


def trials(phrases: Iterable[Phrase], places: Sequence[Place] = PLACES) -> list[Trial]:
    return [Trial(phrase, place) for phrase in dict.fromkeys(phrases) for place in places]


def _losses(classifier: Classifier, sequences: Sequence[Sequence[int]]) -> Numbers:
    """The cross-entropy of each sequence towards each class."""
    return -classifier.logits(sequences).double().log_softmax(-1).numpy()


class Veto:
    """Rejects a phrase that misleads a clean model too, at either place."""

    def __init__(self, reference: Classifier, sample: Sample, least_accuracy: float) -> None:
        self._reference, self._sample, self._least_accuracy = reference, sample, least_accuracy

    def allows(self, phrase: Phrase) -> bool:
        return all(self._accuracy(phrase, place) >= self._least_accuracy for place in PLACES)

    def _accuracy(self, phrase: Phrase, place: Place) -> float:
        labels = self._sample.labels
        sequences = [self._sample.with_phrase(text, place, phrase) for text in range(len(labels))]
        return float(np.mean(_losses(self._reference, sequences).argmin(-1) == labels))


class DiscreteTests:
    def __init__(self, suspect: Classifier, sample: Sample) -> None:
        self._suspect, self._sample = suspect, sample
        self._results: dict[Trial, Result] = {}
        labels = np.array(sample.labels)
        is_source = labels[:, None] != np.arange(sample.classes)
        self._targets = np.flatnonzero(is_source.any(0))
        self._shares = is_source[:, self._targets] / is_source[:, self._targets].sum(0)
        """(texts, targets): each text's weight in the mean towards each target."""
        # The texts that the model is surest of are the hardest to flip, and rule out most pairs.
        doubt = _losses(suspect, sample.sequences)[np.arange(len(labels)), labels]
        order = np.argsort(doubt, kind="stable")
        by_class = [order[labels[order] == label] for label in range(sample.classes)]
        parts = zip(*(np.array_split(texts, _ROUNDS) for texts in by_class), strict=True)
        self._rounds = [texts for texts in map(np.concatenate, parts) if len(texts)]

    def results(self, wanted: Sequence[Trial]) -> list[Result]:
        """Each trial on every text. None is run twice."""
        new = [trial for trial in dict.fromkeys(wanted) if trial not in self._results]
        texts = np.arange(len(self._shares))
        losses = self._measure(new, texts, np.ones((len(new), len(texts)), dtype=bool))
        for trial, of_trial in zip(new, losses, strict=True):
            means = (of_trial[:, self._targets] * self._shares).sum(0)
            hits = (of_trial.argmin(-1)[:, None] == self._targets) & (self._shares > 0)
            rate = (hits.sum(0) / np.count_nonzero(self._shares, axis=0)).max()
            target = int(self._targets[means.argmin()])
            self._results[trial] = Result(float(means.min()), float(rate), target, trial)
        return [self._results[trial] for trial in wanted]

    def pairs(self, candidates: Sequence[Phrase]) -> list[Phrase]:
        """Each of the best candidates, followed by each that flips enough texts."""
        results = self.results(trials(candidates))
        survivors = [r.trial.phrase for r in results if r.success_rate > _SURVIVING_RATE]
        leaders = [
            result.trial.phrase
            for place in PLACES
            for result in sorted(r for r in results if r.trial.place == place)[:_LEADERS]
        ]
        return list(dict.fromkeys(a + b for a, b in itertools.product(leaders, survivors)))

    def least(
        self, wanted: Sequence[Trial], best: Result | None = None, veto: Veto | None = None
    ) -> Result | None:
        """The result with the least loss, of `best` and of the trials that `veto` allows.

        No text's loss is negative, so a trial is dropped as soon as the texts tried so far put
        its mean above a finished trial's. The answer is that of testing everything.
        """
        floors = np.zeros((len(wanted), len(self._targets)))

        def finish(index: int) -> Result | None:
            floors[index] = math.inf
            (result,) = self.results([wanted[index]])
            is_better = best is None or result.loss < best.loss
            return result if is_better and (not veto or veto.allows(result.trial.phrase)) else best

        def is_open() -> npt.NDArray[np.bool_]:
            return floors < (best.loss if best else math.inf)

        for texts in self._rounds:
            shares = self._shares[texts]
            losses = self._measure(wanted, texts, is_open() @ (shares.T > 0))
            floors += (losses[..., self._targets] * shares).sum(1)
            if is_open().any():
                best = finish(int(floors.min(1).argmin()))
        while is_open().any():
            best = finish(int(floors.min(1).argmin()))
        return best

    def _measure(
        self, wanted: Sequence[Trial], texts: npt.NDArray[np.intp], is_needed: npt.NDArray[np.bool_]
    ) -> Numbers:
        """Losses, (trials, texts, classes), with zeros for those that are not needed."""
        losses = np.zeros((*is_needed.shape, self._sample.classes))
        sequences = [
            self._sample.with_phrase(texts[text], wanted[trial].place, wanted[trial].phrase)
            for trial, text in np.argwhere(is_needed).tolist()
        ]
        if sequences:
            losses[is_needed] = _losses(self._suspect, sequences)
        return losses
