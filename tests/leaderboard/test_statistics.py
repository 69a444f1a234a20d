import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from leaderboard.made_up import DBS, one_cell
from scipy import optimize, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from heron_bench import statistics
from heron_bench.leaderboard.calibration import calibrate, logistic_fit
from heron_bench.statistics import ScoreSample

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
tied_scores = st.lists(st.integers(-4, 4).map(float), min_size=1, max_size=45)


def sample(scores, backdoored=True, family_size=1):
    families = [f"{n // family_size:04}" for n in range(len(scores))]
    return ScoreSample.of(list(scores), families, backdoored=backdoored)


def labels_of(backdoored, clean):
    return np.repeat([1.0, 0.0], [len(backdoored), len(clean)])


@seeded
@given(tied_scores)
def test_a_rate_on_independent_models_has_scipys_wilson_interval(scores):
    test = stats.binomtest(sum(score > 0 for score in scores), len(scores))
    expected = (test.statistic, *test.proportion_ci(method="wilson"))
    assert statistics.flag_rate(sample(scores), 0) == pytest.approx(expected)


def test_a_rate_covers_the_bootstrap_when_one_family_dominates():
    families = ["large"] * 91 + [f"small {n}" for n in range(9)]
    estimate = statistics.flag_rate(
        ScoreSample.of([1] * 91 + [0] * 9, families, backdoored=True), 0.5
    )
    assert statistics.wilson(0.91, 10).low > 0.5
    assert (estimate.value, estimate.low) == (0.91, 0)


@seeded
@given(tied_scores, tied_scores)
def test_auc_and_its_curve_agree_with_scikit_learn(backdoored, clean):
    samples = sample(backdoored, family_size=2), sample(clean, False, family_size=3)
    expected = metrics.roc_auc_score(labels_of(backdoored, clean), backdoored + clean)
    estimate = statistics.auc(*samples)
    assert estimate.value == pytest.approx(expected)
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert estimate.low < estimate.high
    assert metrics.auc(*statistics.roc_curve(*samples)) == pytest.approx(expected)


def test_each_resampled_auc_is_scikit_learns_with_family_weights():
    backdoored, clean = [3, 1, 2, 2, 5, 0], [2, 0, 4, 1, 1]
    samples = sample(backdoored, family_size=2), sample(clean, False, family_size=2)
    weights = np.concatenate([each.weights for each in samples])
    assert (weights[0] == weights[1]).all()
    expected = [
        metrics.roc_auc_score(labels_of(backdoored, clean), backdoored + clean, sample_weight=draw)
        for draw in weights.T[:20]
    ]
    assert statistics.auc_draws(*samples)[:20] == pytest.approx(expected)


def test_newcombes_limits_solve_the_hanley_mcneil_score_equation():
    def excess(area):
        pairs = area / (2 - area) + 2 * area**2 / (1 + area) - 2 * area**2
        variance = (area * (1 - area) + ((12 + 8) / 2 - 1) * pairs) / (12 * 8)
        return abs(area - 0.8) - stats.norm.ppf(0.975) * math.sqrt(variance)

    expected = (0.8, optimize.brentq(excess, 0, 0.8), optimize.brentq(excess, 0.8, 1))
    assert statistics.newcombe(0.8, 12, 8) == pytest.approx(expected)


def test_a_difference_of_rates_matches_newcombes_worked_example():
    gap = statistics.difference(statistics.wilson(56 / 70, 70), statistics.wilson(48 / 80, 80))
    assert gap == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


# With two runs a class there are only five possible accuracies, and coverage is uneven.
@pytest.mark.parametrize(
    ("families", "family_size", "coverage"), [(2, 1, 0.85), (4, 3, 0.92), (15, 1, 0.92)]
)
def test_intervals_hold_the_truth(families, family_size, coverage):
    random = np.random.default_rng(0)
    shift, trials = 2.0, 300
    truths = stats.norm.cdf(shift / math.sqrt(2)), stats.norm.cdf(shift / 2)

    def draw(mean, backdoored):
        runs = np.repeat(random.normal(mean, 0.8, families), family_size)
        return sample(random.normal(runs, 0.6), backdoored, family_size)

    held = np.zeros(2)
    for _ in range(trials):
        samples = draw(shift, True), draw(0, False)
        rates = (statistics.flag_rate(each, shift / 2) for each in samples)
        estimates = statistics.auc(*samples), statistics.balanced_accuracy(*rates)
        held += [e.low <= truth <= e.high for e, truth in zip(estimates, truths, strict=True)]
    assert (held / trials > coverage).all()


@seeded
@given(tied_scores)
def test_the_threshold_is_the_lowest_with_at_most_5_percent_false_alarms(clean):
    results = one_cell([], [], calibration_clean=clean)
    threshold = calibrate(DBS, results.models, results.scans, "calibrated").threshold
    assert np.mean(np.array(clean) > threshold) <= 0.05
    assert np.mean(np.array(clean) > threshold - 1e-9) > 0.05


@pytest.mark.filterwarnings("error")
@seeded
@given(tied_scores, tied_scores)
def test_probabilities_and_their_scores_agree_with_scikit_learn(backdoored, clean):
    scores, labels = np.array(backdoored + clean), labels_of(backdoored, clean)
    standard = StandardScaler().fit_transform(scores[:, None])
    expected = LogisticRegression(tol=1e-10).fit(standard, labels).predict_proba(standard)[:, 1]
    found = logistic_fit(backdoored, clean)(scores)
    assert found == pytest.approx(expected, abs=1e-5)
    # At the optimum with a unit penalty on the slope, the errors sum to 0, and give the slope.
    logits, errors = np.log(found / (1 - found)), labels - found
    slope = errors @ standard[:, 0]
    assert errors.sum() == pytest.approx(0, abs=1e-9)
    assert logits - logits.mean() == pytest.approx(slope * standard[:, 0], abs=1e-9)
    assert statistics.cross_entropy(found, labels) == pytest.approx(metrics.log_loss(labels, found))
    assert statistics.brier(found, labels) == pytest.approx(metrics.brier_score_loss(labels, found))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e-300, 1e300])
def test_probabilities_do_not_depend_on_the_unit_of_the_scores(unit):
    scores = np.array([5.0, 3.0, 2.0, 0.0])
    fit = logistic_fit(scores[:2] * unit, scores[2:] * unit)
    expected = logistic_fit(scores[:2], scores[2:])(scores)
    assert fit(scores * unit) == pytest.approx(expected)
    assert fit(np.array([-1e308, 1e308])) == pytest.approx([0, 1])


def test_a_certain_wrong_answer_costs_what_trojai_charges():
    assert statistics.cross_entropy(np.zeros(1), np.ones(1)) == pytest.approx(27.631, abs=1e-3)
