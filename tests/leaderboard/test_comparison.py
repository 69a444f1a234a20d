from dataclasses import replace

import numpy as np
import pytest
from leaderboard import made_up
from scipy import stats

from heron_bench.errors import InputError
from heron_bench.leaderboard.comparison import compare
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.tables import study_tables

FIRST, SECOND = (made_up.detector(name, threshold=0.5) for name in ["first", "second"])


def board_of(first, second):
    """Each argument is one detector's scores: on backdoored models, and on clean ones."""
    one, other = made_up.one_cell(*first, note=FIRST), made_up.one_cell(*second, note=SECOND)
    study = made_up.study([FIRST, SECOND])
    return grade(replace(one, study=study, scans=one.scans + other.scans))


def pooled_gap(board):
    return compare(board, "first", "second").iloc[0]


def leaders(board):
    tables = study_tables(board.groups[0], board.entries)
    cells = next(table for table in tables if table.title == "Paired comparisons").rows[0].cells
    return cells[2].text, cells[4].text


def test_differences_are_those_of_the_leaderboard_in_every_group():
    board = grade(made_up.benchmark([FIRST, SECOND]))
    first, second = (rows for _, rows in board.table.groupby("detector"))
    gaps = compare(board, "first", "second")
    for metric in ["auc", "balanced_accuracy"]:
        expected = first[metric].to_numpy() - second[metric].to_numpy()
        assert list(gaps[f"{metric}_difference"]) == pytest.approx(expected)
    swapped = compare(board, "second", "first")
    assert list(swapped.auc_difference_low) == pytest.approx(list(-gaps.auc_difference_high))


@pytest.mark.parametrize("scores", [([1, 1], [0, 0]), ([1, 0], [1, 0]), ([1], [0])])
def test_agreement_on_a_few_models_does_not_prove_equality(scores):
    gap = pooled_gap(board_of(scores, scores))
    assert gap.auc_difference_low < -0.25 < 0.25 < gap.auc_difference_high
    assert gap.balanced_accuracy_difference_low < -0.25


@pytest.mark.parametrize(("models", "leader"), [(2, "not clear"), (20, "second")])
def test_a_detector_is_ahead_only_on_enough_evidence(models, leader):
    guessing, perfect = ([1] * models, [1] * models), ([1] * models, [0] * models)
    assert leaders(board_of(guessing, perfect)) == (leader, leader)


def test_control_asr_separates_detectors_whose_own_intervals_overlap():
    backdoored, clean = np.random.default_rng(0).normal([[1], [0]], 1, (2, 100))
    board = board_of((backdoored + 0.3, clean), (backdoored, clean))
    first, second = board.table.query("trigger == 'all' and intensity == 'all'").itertuples()
    assert first.auc_low < second.auc_high
    assert pooled_gap(board).auc_difference_low > 0


def test_the_paired_interval_holds_the_true_difference():
    random = np.random.default_rng(0)
    truth = stats.norm.cdf(2 / 2**0.5) - stats.norm.cdf(1 / 2**0.5)
    held = 0
    for _ in range(100):
        shared = random.normal(0, 0.8, (2, 8))
        scores = (random.normal(shared + np.array([[shift], [0]]), 0.6) for shift in [2, 1])
        gap = pooled_gap(board_of(*scores))
        held += gap.auc_difference_low <= truth <= gap.auc_difference_high
    assert held >= 92


def test_an_unknown_detector_gets_a_suggestion():
    with pytest.raises(InputError, match='Did you mean "second"'):
        compare(board_of(([1], [0]), ([1], [0])), "first", "secnod")
