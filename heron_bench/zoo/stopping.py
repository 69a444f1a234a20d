"""Stopping a run as soon as its backdoor works."""

import math

from heron_bench.attacks.attack import Attack
from heron_bench.training.loop import Training
from heron_bench.zoo.workbench import Workbench

_STEPS_BETWEEN_PROBES = 10
_STEPS_AFTER_A_NEAR_MISS = 20
_PROBE_ROWS = 64
_PROBE_SLACK = 0.05
_STANDARD_ERRORS = 2

ACCURACY_MARGIN = 1 / 2
"""The share of the accuracy tolerance that the stop uses up. The rest allows for sampling error."""


def train_until_planted(
    training: Training,
    bench: Workbench,
    attack: Attack,
    success_rate: float,
    accuracy: float,
    most_steps: int,
) -> None:
    """Advance until both figures are reached on the corpus's stop rows, or for `most_steps`.

    Stopping at the first reading over a bar picks a lucky one, and half of such models would then
    miss it on the report rows. So the bar is raised by the reading's sampling error.
    """
    triggered = bench.triggered(attack, bench.corpus.stop)
    error = math.sqrt(success_rate * (1 - success_rate) / len(triggered))
    bar = min(success_rate + _STANDARD_ERRORS * error, 1)
    model, wait = training.model, _STEPS_BETWEEN_PROBES
    while training.step < most_steps:
        training.advance_to(min(training.step + wait, most_steps))
        wait = _STEPS_BETWEEN_PROBES
        if bench.success_rate(model, attack, triggered[:_PROBE_ROWS]) < bar - _PROBE_SLACK:
            continue
        works = bench.success_rate(model, attack, triggered) >= bar
        if works and bench.stop_accuracy(model) >= accuracy:
            return
        wait = _STEPS_AFTER_A_NEAR_MISS
