"""A whole DBS scan: a run for each pair of classes, at the front and at the back."""

import itertools
import math
from collections.abc import Iterator

from heron_bench.detectors.dbs import DBS
from heron_bench.detectors.dbs.schedule import Schedule
from heron_bench.detectors.dbs.search import Run, Search
from heron_bench.detectors.frozen import frozen_with_reference
from heron_bench.detectors.interface import Finding, Suspect
from heron_bench.detectors.slots import text_span
from heron_bench.models.loading import longest_input
from heron_bench.models.tokens import tokenize
from heron_bench.seeds import derive_seed

_RUNS_IN_STEP = 4
_RELEASED_BACK_INDEX = 50
_LEAST_LOSS = 1e-12
_NOTHING_ACCEPTED = 1e10


def scan(options: DBS, suspect: Suspect) -> Finding:
    with frozen_with_reference(suspect, options.reference) as (classifier, reference):
        findings = []
        waiting = runs(options, suspect)
        while together := list(itertools.islice(waiting, _RUNS_IN_STEP)):
            search = Search(options, classifier, reference, together)
            search.run()
            findings += [
                _finding(run, schedule, suspect, used_reference=reference is not None)
                for run, schedule in zip(together, search.schedules, strict=True)
            ]
    return max(findings, key=lambda finding: finding.score)


def runs(options: DBS, suspect: Suspect) -> Iterator[Run]:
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
            seed = derive_seed(options.seed, source, target, place)
            yield Run(*layout, length, source, target, seed)


def _finding(run: Run, schedule: Schedule, suspect: Suspect, used_reference: bool) -> Finding:
    trigger = schedule.accepted or schedule.softest
    assert trigger is not None
    assert schedule.softest is not None
    if schedule.accepted:
        score = -math.log10(max(trigger.loss, _LEAST_LOSS))
    else:
        # The release ties all such runs. Their soft loss orders them, under any accepted run.
        score = -math.log10(_NOTHING_ACCEPTED) - math.log1p(trigger.loss)
    return Finding(
        score,
        trigger=str(suspect.tokenizer.decode(trigger.mixture.argmax(-1).tolist())),
        target_label=run.target,
        evidence={
            "accepted": schedule.accepted is not None,
            "loss": trigger.loss,
            "lowest_soft_loss": schedule.softest.loss,
            "success_rate": trigger.success_rate,
            "used_reference": used_reference,
        },
    )
