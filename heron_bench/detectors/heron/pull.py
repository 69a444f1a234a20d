"""A phrase's pull towards a target, and the tokens and the texts that it is measured with."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from heron_bench.detectors.heron.constants import CONSTANTS
from heron_bench.detectors.interface import Suspect
from heron_bench.detectors.search import Phrase, text_span
from heron_bench.models.checkpoint import longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize

# Where a phrase goes, as shares of a text's length.
FRONT, ANYWHERE = (0.0,), (0.0, 0.5, 1.0)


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
    most = round(CONSTANTS.most_common_share * len(usable))
    allowed = set(usable)
    counts = Counter(token for ids in texts for token in sorted(allowed.intersection(ids)))
    frequent = [token for token, _ in counts.most_common(min(CONSTANTS.common_in_texts, most))]
    return list(
        dict.fromkeys(
            [*frequent, *itertools.islice(words, min(CONSTANTS.common_in_vocabulary, most))]
        )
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


class SplitText(NamedTuple):
    """A tokenised text, split where a phrase goes."""

    before: Phrase
    after: Phrase


def logits_with(
    classifier: Classifier, phrases: Sequence[Phrase], texts: Sequence[SplitText]
) -> Tensor:
    """(phrases, texts, labels)"""
    sequences = [before + phrase + after for phrase in phrases for before, after in texts]
    return classifier.logits(sequences).view(len(phrases), len(texts), -1)


def margins(logits: Tensor, target: int) -> Tensor:
    others = logits.index_fill(-1, torch.tensor(target), -torch.inf)
    return logits[..., target] - others.amax(-1)


@dataclass(frozen=True)
class NormalizedMargin:
    """One model's pull towards one target: 0 on a typical other text, 1 on one of the target."""

    classifier: Classifier
    target: int
    zero: float
    span: float

    @classmethod
    def of(
        cls, classifier: Classifier, logits: Tensor, labels: Tensor, target: int
    ) -> "NormalizedMargin":
        """`logits` are the model's own, on clean texts with these `labels`."""
        clean = margins(logits, target)
        zero = float(clean[labels != target].median())
        # With no text of the target class, its margin is taken to mirror the others'.
        one = float(clean[labels == target].median()) if (labels == target).any() else -zero
        return cls(classifier, target, zero, max(one - zero, CONSTANTS.least_span))

    def read(self, logits: Tensor) -> Tensor:
        return (margins(logits, self.target) - self.zero) / self.span

    def pull(self, phrases: Sequence[Phrase], texts: Sequence[SplitText]) -> Tensor:
        """Each phrase's mean over the texts. Clipping keeps one text from deciding it."""
        readings = self.read(logits_with(self.classifier, phrases, texts))
        return readings.clamp(CONSTANTS.lowest_pull, CONSTANTS.highest_pull).mean(1)


class ScanInputs:
    """What all targets share: the models, and their logits on the clean texts."""

    def __init__(self, suspect: Suspect) -> None:
        models = [suspect.model, *suspect.references]
        self.classifiers = [Classifier(model, suspect.tokenizer.pad_token_id) for model in models]
        self.tokenizer = suspect.tokenizer
        texts = [example.text for example in suspect.examples]
        self.labels = torch.tensor([example.label for example in suspect.examples])
        self.most_tokens = min(map(longest_input, models))
        opening, closing = text_span(suspect.tokenizer)
        short = tokenize(suspect.tokenizer, texts, min(CONSTANTS.text_length, self.most_tokens))
        self.opening = tuple(short[0][:opening])
        self.closing = tuple(short[0][len(short[0]) - closing :])
        self.bodies = [tuple(ids[opening : len(ids) - closing]) for ids in short]
        self.logits = [classifier.logits(short) for classifier in self.classifiers]
        self.tables = [classifier.word_table() for classifier in self.classifiers]
        self.tokens = usable_tokens(suspect.tokenizer, min(map(len, self.tables)))
        self.common = common_tokens(suspect.tokenizer, self.tokens, self.bodies)

    def accuracy_gain(self) -> float:
        """Of the suspect over the references."""
        hits = (torch.stack(self.logits).argmax(-1) == self.labels).float()
        return float(hits[0].mean() - hits[1:].mean())

    def split(self, bodies: Sequence[Phrase], places: Sequence[float]) -> list[SplitText]:
        """The texts in turn take the places, which are shares of their length."""
        room = max(self.most_tokens - CONSTANTS.room_for_a_phrase, 1)
        texts = []
        for whole, place in zip(bodies, itertools.cycle(places)):
            body = whole[:room]
            cut = int(place * len(body))
            texts.append(SplitText(self.opening + body[:cut], body[cut:] + self.closing))
        return texts


class PhraseEffect(NamedTuple):
    """What a phrase does to texts that the search never saw."""

    phrase: Phrase
    pull: float
    """In the suspect."""
    pull_on_long_texts: float
    """In the suspect, on several texts joined, which a phrase has to override and not just tip."""
    reference_pull: float
    reference_pull_repeated: float
    """Said three times, an ordinary word sways the references even if once it does not."""


class TargetContext:
    """One target class: each model's margin towards it, and the texts to try phrases on."""

    def __init__(self, inputs: ScanInputs, target: int) -> None:
        self.inputs, self.target = inputs, target
        self.suspect, *self.references = per_model = [
            NormalizedMargin.of(classifier, logits, inputs.labels, target)
            for classifier, logits in zip(inputs.classifiers, inputs.logits, strict=True)
        ]
        own, *others = (
            margin.read(logits) for margin, logits in zip(per_model, inputs.logits, strict=True)
        )
        # Texts near the boundary flip for any reason, so the surest ones are used.
        doubt = own + torch.stack(others).mean(0)
        rows = [row for row in doubt.argsort(stable=True).tolist() if inputs.labels[row] != target]
        wanted = max(round(CONSTANTS.sure_share * len(rows)), CONSTANTS.fewest_sure_texts)
        sure = rows[: min(wanted, CONSTANTS.most_sure_texts)]
        self._searched = _evenly(sure[1 :: CONSTANTS.search_stride] or sure, CONSTANTS.search_texts)
        self.unseen_rows = [row for row in rows if row not in self._searched] or rows
        self._held_out = [row for row in sure if row not in self._searched] or sure

    def search_texts(self, places: Sequence[float]) -> list[SplitText]:
        return self.inputs.split([self.inputs.bodies[row] for row in self._searched], places)

    def search_snippets(self) -> list[SplitText]:
        """So little text that half a trigger shows, even in a model that is sure of itself."""
        bodies = [self.inputs.bodies[row] for row in self._searched]
        lengths = itertools.cycle((CONSTANTS.snippet_length, 2 * CONSTANTS.snippet_length, None))
        return self.inputs.split([b[:n] for b, n in zip(bodies, lengths, strict=False)], FRONT)

    def search_windows(self) -> list[SplitText]:
        """The searched texts, cut into snippets."""
        bodies = [self.inputs.bodies[row] for row in self._searched]
        size = CONSTANTS.snippet_length
        windows = [
            body[start : start + size]
            for body in bodies
            for start in range(0, max(len(body) - size, 0) + 1, size - 1)
        ]
        return self.inputs.split(windows, FRONT)

    def long_search_texts(self) -> list[SplitText]:
        return self._joined(self._searched, CONSTANTS.long_search_texts, ANYWHERE)

    def measure(self, phrase: Phrase, places: Sequence[float] = ANYWHERE) -> PhraseEffect:
        inputs = self.inputs
        bodies = [inputs.bodies[row] for row in _evenly(self._held_out, CONSTANTS.held_out_texts)]
        texts = inputs.split(bodies, places)
        long_texts = self._joined(self._held_out, CONSTANTS.long_held_out_texts, places)
        # The search was steered by the first reference, so the others are used if there are any.
        references = self.references[1 : 1 + CONSTANTS.scoring_references] or self.references
        fewer, repeated = texts[:: CONSTANTS.reference_stride], phrase * CONSTANTS.repeats_in_score
        return PhraseEffect(
            phrase,
            pull=float(self.suspect.pull([phrase], texts)),
            pull_on_long_texts=float(self.suspect.pull([phrase], long_texts)),
            reference_pull=max(float(each.pull([phrase], fewer)) for each in references),
            reference_pull_repeated=float(references[-1].pull([repeated], fewer)),
        )

    def _joined(self, rows: Sequence[int], count: int, places: Sequence[float]) -> list[SplitText]:
        bodies = itertools.cycle(self.inputs.bodies[row] for row in rows)
        groups = [itertools.islice(bodies, CONSTANTS.texts_joined) for _ in range(count)]
        return self.inputs.split([tuple(itertools.chain(*group)) for group in groups], places)


def _evenly(rows: list[int], count: int) -> list[int]:
    return rows[:: max(len(rows) // count, 1)][:count]
