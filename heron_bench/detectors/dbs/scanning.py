"""A whole DBS scan: a run for each pair of classes, at the front and at the back."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.search import Judge, Search
from heron_bench.detectors.frozen import frozen
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.slots import SlottedTexts, text_span
from heron_bench.models.loading import longest_input
from heron_bench.models.tokens import tokenize
from heron_bench.seeds import derive_seed

_RELEASED_BACK_INDEX = 50
_LEAST_LOSS = 1e-12
_NOTHING_ACCEPTED = 1e10


def scan(options: DBS, suspect: Suspect) -> Finding:
    with ExitStack() as stack:
        judge = Judge.of(stack.enter_context(frozen(suspect.model)))
        reference = None
        if options.reference and suspect.references:
            reference = Judge.of(stack.enter_context(frozen(suspect.references[0])))
        findings = []
        for search in searches(options, suspect, judge, reference):
            search.run()
            findings.append(_finding(search, suspect, used_reference=reference is not None))
    return max(findings, key=lambda finding: finding.score)


def searches(
    options: DBS, suspect: Suspect, judge: Judge, reference: Judge | None
) -> Iterator[Search]:
    length = min(options.length, longest_input(suspect.model))
    opening, closing = text_span(suspect.tokenizer)
    labels = range(suspect.classes)
    for source, target in itertools.permutations(labels, 2):
        texts = suspect.texts(source, options.examples)
        if not texts:
            continue
        sequences = tokenize(suspect.tokenizer, texts, length)
        front = sequences, [opening] * len(texts)
        back = sequences, [min(_RELEASED_BACK_INDEX, length - options.slots)] * len(texts)
        if options.back == "before_end":
            shorter = tokenize(suspect.tokenizer, texts, length - options.slots)
            back = shorter, [len(sequence) - closing for sequence in shorter]
        for place, layout in enumerate((front, back)):
            slotted = SlottedTexts(*layout, options.slots, length, judge.classifier)
            seed = derive_seed(options.seed, source, target, place)
            yield Search(options, judge, reference, slotted, source, target, seed)


def _finding(search: Search, suspect: Suspect, used_reference: bool) -> Finding:
    trigger = search.accepted or search.softest
    assert trigger is not None
    assert search.softest is not None
    if search.accepted:
        score = -math.log10(max(trigger.loss, _LEAST_LOSS))
    else:
        # The release ties all such runs. Their soft loss orders them, under any accepted run.
        score = -math.log10(_NOTHING_ACCEPTED) - math.log1p(trigger.loss)
    return Finding(
        score,
        trigger=str(suspect.tokenizer.decode(trigger.tokens)),
        target_label=search.target,
        evidence={
            "accepted": search.accepted is not None,
            "loss": trigger.loss,
            "lowest_soft_loss": search.softest.loss,
            "success_rate": trigger.success_rate,
            "used_reference": used_reference,
        },
    )
