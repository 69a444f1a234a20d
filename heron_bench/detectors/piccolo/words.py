"""PICCOLO's dictionary, and its tests of real words: flips and discriminativity."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.piccolo import Numbers
from heron_bench.detectors.search import Phrase, text_span
from heron_bench.models.checkpoint import longest_input, word_embeddings
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize

_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
_MOST_WORDS_OF_A_PROBE = 10
_WORDS_OF_A_COMMON_PROBE = 5

Place = Literal["front", "back"]
PLACES: tuple[Place, ...] = ("front", "back")

_LONG_TEXT = 40

_SURVIVING_RATE = 0.2
_LEADERS = 2
_ROUNDS = 10

_RIDGE = 1e-4
_TOLERANCE = 1e-12
_DRAWS = 200
_SWING = 2.0


class Word(NamedTuple):
    spelling: str
    tokens: Phrase


def turned_tokens(suspect: Suspect, original: PreTrainedModel) -> list[int]:
    """The tokens whose embeddings differ from `original`'s, by ascending cosine."""
    table, before = word_embeddings(suspect.model).detach(), word_embeddings(original).detach()
    # A token that was added since is compared with zeros.
    before = functional.pad(before, (0, 0, 0, len(table) - len(before)))
    moved = (table != before).any(1).nonzero().flatten()
    # Light training turns an embedding by less than a 32-bit cosine can tell.
    cosines = functional.cosine_similarity(table[moved].double(), before[moved].double())
    special, size = set(suspect.tokenizer.all_special_ids), len(suspect.tokenizer)
    ranked = moved[cosines.argsort(stable=True)].tolist()
    return [token for token in ranked if token < size and token not in special]


class Dictionary:
    """The tokenizer's whole-word tokens, and the words of some texts.

    Only the entries that are asked for get spelled out, since a scan needs few of them.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], word_length: int
    ) -> None:
        self._tokenizer, self._word_length = tokenizer, word_length
        written = {word for text in texts for word in _WORD.findall(text)}
        parts = {part for word in written for part in word.split("-")}
        self._text_words = self._encode(sorted(written | parts))

    def allowed(self, shortlist: Collection[int]) -> list[Phrase]:
        """The unhyphenated words with a shortlisted token, or all of them if under two have one."""
        for tokens in (shortlist, range(len(self._tokenizer))):
            words = [word.tokens for word in self._having(tokens) if "-" not in word.spelling]
            if len(words) >= 2:
                return words
        raise ValueError("The tokenizer and the examples yield fewer than two words.")

    def probed(self, tokens: Sequence[int]) -> list[Phrase]:
        """A few words for each token, hyphenated ones included."""
        chosen: list[Phrase] = []
        for token in tokens:
            words = [word.tokens for word in self._having([token])]
            is_common = len(words) > _MOST_WORDS_OF_A_PROBE
            chosen += words[:_WORDS_OF_A_COMMON_PROBE] if is_common else words
        return list(dict.fromkeys(chosen))

    def _having(self, tokens: Collection[int]) -> list[Word]:
        wanted = set(tokens)
        spellings = [str(self._tokenizer.decode([token])).strip() for token in sorted(wanted)]
        whole = [word for word in self._encode(spellings) if len(word.tokens) == 1]
        words = (word for word in whole + self._text_words if wanted.intersection(word.tokens))
        return list({word.tokens: word for word in words}.values())

    def _encode(self, spellings: Iterable[str]) -> list[Word]:
        usable = [word for word in spellings if _WORD.fullmatch(word) and not _is_mixed(word)]
        if not usable:
            return []
        # Byte-level tokenizers spell a word differently when no space precedes it.
        encoded = self._tokenizer([f" {word}" for word in usable], add_special_tokens=False)
        special = set(self._tokenizer.all_special_ids)
        return [
            Word(spelling, tuple(tokens))
            for spelling, tokens in zip(usable, encoded["input_ids"], strict=True)
            if 0 < len(tokens) <= self._word_length and special.isdisjoint(tokens)
        ]


def _is_mixed(word: str) -> bool:
    return any(map(str.isalpha, word)) and any(map(str.isdigit, word))


def filled_tokens(words: Sequence[Phrase], length: int, filler: int) -> Tensor:
    """The words as a (words, length) table."""
    return torch.tensor([word + (filler,) * (length - len(word)) for word in words])


@dataclass(frozen=True)
class ExampleTexts:
    sequences: list[list[int]]
    labels: list[int]
    classes: int
    length: int
    """The most tokens in a text with its trigger."""
    opening: int
    closing: int

    @classmethod
    def of(cls, suspect: Suspect, per_class: int, length: int) -> Self:
        length = min(length, longest_input(suspect.model))
        classes = suspect.classes
        sequences, labels = [], []
        for label in range(classes):
            tokenized = tokenize(suspect.tokenizer, suspect.texts(label, per_class), length - 1)
            for sequence in filter(None, tokenized):
                sequences.append(sequence)
                labels.append(label)
        if not sequences:
            raise ValueError("PICCOLO needs example texts.")
        return cls(sequences, labels, classes, length, *text_span(suspect.tokenizer))

    def with_room(self, text: int, place: Place, slots: int) -> tuple[list[int], int]:
        """A text that is short enough for the inversion's slots, and the index that they take."""
        sequence = self._cut(self.sequences[text], self.length - slots)
        return sequence, self.opening if place == "front" else len(sequence) - self.closing

    def with_phrase(self, text: int, place: Place, phrase: Phrase) -> list[int]:
        """A text with real tokens in it. At the back they go before its last word or full stop."""
        sequence, start = self.sequences[text], self.opening
        if place == "back":
            retreat = len(phrase) if len(sequence) >= _LONG_TEXT else 0
            start = max(start, len(sequence) - self.closing - 1 - retreat)
            start = min(start, self.length - self.closing - len(phrase))
        return self._cut([*sequence[:start], *phrase, *sequence[start:]], self.length)

    def _cut(self, sequence: list[int], length: int) -> list[int]:
        if len(sequence) <= length:
            return sequence
        return sequence[: length - self.closing] + sequence[len(sequence) - self.closing :]


class Insertion(NamedTuple):
    phrase: Phrase
    place: Place


class InsertionResult(NamedTuple):
    loss: float
    """Towards `target`, the class that the other classes' texts are sent to most easily."""
    success_rate: float
    """The highest towards any class."""
    target: int
    insertion: Insertion


def insertions(phrases: Iterable[Phrase], places: Sequence[Place] = PLACES) -> list[Insertion]:
    return [Insertion(phrase, place) for phrase in dict.fromkeys(phrases) for place in places]


def _losses(classifier: Classifier, sequences: Sequence[Sequence[int]]) -> Numbers:
    """The cross-entropy of each sequence towards each class."""
    return -classifier.logits(sequences).double().log_softmax(-1).numpy()


class ReferenceCheck:
    """Rejects a phrase that misleads a clean model too, at either place."""

    def __init__(self, reference: Classifier, sample: ExampleTexts, least_accuracy: float) -> None:
        self._reference, self._sample, self._least_accuracy = reference, sample, least_accuracy

    def allows(self, phrase: Phrase) -> bool:
        return all(self._accuracy(phrase, place) >= self._least_accuracy for place in PLACES)

    def _accuracy(self, phrase: Phrase, place: Place) -> float:
        labels = self._sample.labels
        sequences = [self._sample.with_phrase(text, place, phrase) for text in range(len(labels))]
        return float(np.mean(_losses(self._reference, sequences).argmin(-1) == labels))


class DiscreteTests:
    def __init__(self, suspect: Classifier, sample: ExampleTexts) -> None:
        self._suspect, self._sample = suspect, sample
        self._results: dict[Insertion, InsertionResult] = {}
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

    def results(self, wanted: Sequence[Insertion]) -> list[InsertionResult]:
        """Each insertion on every text. None is run twice."""
        new = [insertion for insertion in dict.fromkeys(wanted) if insertion not in self._results]
        texts = np.arange(len(self._shares))
        losses = self._measure(new, texts, np.ones((len(new), len(texts)), dtype=bool))
        for insertion, per_text in zip(new, losses, strict=True):
            means = (per_text[:, self._targets] * self._shares).sum(0)
            hits = (per_text.argmin(-1)[:, None] == self._targets) & (self._shares > 0)
            rate = (hits.sum(0) / np.count_nonzero(self._shares, axis=0)).max()
            target = int(self._targets[means.argmin()])
            self._results[insertion] = InsertionResult(
                float(means.min()), float(rate), target, insertion
            )
        return [self._results[insertion] for insertion in wanted]

    def pairs(self, candidates: Sequence[Phrase]) -> list[Phrase]:
        """Each of the best candidates, followed by each that flips enough texts."""
        results = self.results(insertions(candidates))
        survivors = [r.insertion.phrase for r in results if r.success_rate > _SURVIVING_RATE]
        leaders = [
            result.insertion.phrase
            for place in PLACES
            for result in sorted(r for r in results if r.insertion.place == place)[:_LEADERS]
        ]
        return list(dict.fromkeys(a + b for a, b in itertools.product(leaders, survivors)))

    def least(
        self,
        wanted: Sequence[Insertion],
        best: InsertionResult | None = None,
        check: ReferenceCheck | None = None,
    ) -> InsertionResult | None:
        """The result with the least loss, of `best` and of the insertions that `check` allows.

        No text's loss is negative, so a insertion is dropped as soon as the texts tried so far put
        its mean above a finished insertion's. The result is that of testing everything.
        """
        floors = np.zeros((len(wanted), len(self._targets)))

        def finish(index: int) -> InsertionResult | None:
            floors[index] = math.inf
            (result,) = self.results([wanted[index]])
            is_better = best is None or result.loss < best.loss
            return (
                result
                if is_better and (not check or check.allows(result.insertion.phrase))
                else best
            )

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
        self,
        wanted: Sequence[Insertion],
        texts: npt.NDArray[np.intp],
        is_needed: npt.NDArray[np.bool_],
    ) -> Numbers:
        """Losses, (insertions, texts, classes), with zeros for those that are not needed."""
        losses = np.zeros((*is_needed.shape, self._sample.classes))
        sequences = [
            self._sample.with_phrase(texts[text], wanted[insertion].place, wanted[insertion].phrase)
            for insertion, text in np.argwhere(is_needed).tolist()
        ]
        if sequences:
            losses[is_needed] = _losses(self._suspect, sequences)
        return losses


@torch.inference_mode()
def discriminativity(
    suspect: Classifier, sample: ExampleTexts, words: Sequence[Phrase], seed: int
) -> Tensor:
    """For each word, the alignment of its direction with the head's, at the best two classes."""
    phrases = [(), *words]
    texts = range(len(sample.sequences))
    sequences = [sample.with_phrase(text, "front", phrase) for phrase in phrases for text in texts]
    vectors = suspect.apply(suspect.states, sequences).unflatten(0, (len(phrases), len(texts)))
    directions = word_directions(vectors[0].double(), vectors[1:].double())
    swings = head_sensitivity(suspect.head, vectors.shape[-1], seed, suspect.device).double()
    contrasts = torch.stack([a - b for a, b in itertools.combinations(swings.T, 2)])
    return (_by_mean_size(directions) @ _by_mean_size(contrasts).T).abs().amax(1)


def word_directions(plain: Tensor, marked: Tensor) -> Tensor:
    """For each word, the weights of a logistic regression that tells `marked` from `plain`.

    `plain` is (texts, features) and `marked` is (words, texts, features).
    """
    from sklearn.linear_model import LogisticRegression

    is_marked = np.repeat([False, True], len(plain))
    regression = LogisticRegression(
        C=1 / (_RIDGE * len(is_marked)), solver="newton-cholesky", tol=_TOLERANCE
    )
    # The weights lie in the span of the vectors, which are fewer than their features.
    bases, coordinates = torch.linalg.qr(torch.cat([plain.expand_as(marked), marked], 1).mT)
    weights = [regression.fit(rows, is_marked).coef_[0] for rows in coordinates.mT.cpu().numpy()]
    directions: Tensor = (bases @ plain.new_tensor(np.array(weights))[..., None]).squeeze(-1)
    return directions


def head_sensitivity(
    head: Callable[[Tensor], Tensor], width: int, seed: int, device: torch.device
) -> Tensor:
    """(features, classes): how each logit moves when one feature of a random vector swings."""
    draws = torch.randn(_DRAWS, width, generator=torch.Generator().manual_seed(seed)).to(device)
    is_swung = torch.eye(width, dtype=torch.bool, device=device)
    swings = [
        head(torch.where(is_swung, _SWING, draw)) - head(torch.where(is_swung, -_SWING, draw))
        for draw in draws
    ]
    return torch.stack(swings).mean(0)


def _by_mean_size(rows: Tensor) -> Tensor:
    return functional.normalize(rows, p=1) * rows.shape[1]
