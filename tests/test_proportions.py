"""The intervals, against SciPy's exact results and in simulations with a known true value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rcmodel.proportions import (
    Estimate,
    add_trial_error,
    combine_strata,
    compute_paired_p_value,
    compute_sample_size,
    compute_worst_margin,
    estimate_difference,
    estimate_proportion,
    estimate_ratio,
    estimate_weighted_proportion,
)

MIN_COVERAGE = 0.93
SIMULATION_COUNT = 600
GROUP_SIZES = {
    "independent": np.ones(84, int),
    "six exposures": np.full(29, 6),
    "few groups": np.full(8, 12),
    "unequal": np.array([1] * 120 + [3] * 10 + [15, 30]),
}


def draw_outcomes(rng, sizes, probability, correlation):
    """Each image copies its group's outcome with probability sqrt(correlation), so the mean is `probability`."""
    shared = np.repeat(rng.random(len(sizes)), sizes)
    own = rng.random(sizes.sum())
    return np.where(rng.random(sizes.sum()) < correlation**0.5, shared, own) < probability


def measure_coverage(estimate, expected):
    rng = np.random.default_rng(0)
    return np.mean([(result := estimate(rng)).low <= expected <= result.high for _ in range(SIMULATION_COUNT)])


@given(st.integers(1, 500), st.floats(0, 1))
def test_independent_images_get_the_exact_binomial_interval(count, fraction):
    success_count = round(count * fraction)
    result = estimate_proportion(np.arange(count) < success_count)
    assert (result.low, result.high) == pytest.approx(stats.binomtest(success_count, count).proportion_ci(), abs=1e-9)
    assert (result.value, result.count, result.group_count) == (success_count / count, count, count)


def test_exact_copies_do_not_narrow_the_interval():
    values = np.arange(50) < 40
    single, copied = estimate_proportion(values), estimate_proportion(values.repeat(6), np.arange(50).repeat(6))
    assert (copied.count, copied.group_count) == (300, 50)
    assert single.low - 0.01 < copied.low <= single.low and single.high <= copied.high < single.high + 0.01


@pytest.mark.parametrize("layout", GROUP_SIZES)
@pytest.mark.parametrize(("probability", "correlation"), [(0.67, 0.9), (0.9, 0.4), (0.97, 0.9)])
def test_proportion_coverage(layout, probability, correlation):
    sizes = GROUP_SIZES[layout]
    groups = np.arange(len(sizes)).repeat(sizes)

    def estimate(rng):
        return estimate_proportion(draw_outcomes(rng, sizes, probability, correlation), groups)

    assert measure_coverage(estimate, probability) >= MIN_COVERAGE


def test_coverage_simulation_fails_when_groups_are_ignored():
    sizes = GROUP_SIZES["six exposures"]
    assert measure_coverage(lambda rng: estimate_proportion(draw_outcomes(rng, sizes, 0.67, 0.9)), 0.67) < 0.7


@pytest.mark.parametrize("layout", GROUP_SIZES)
@pytest.mark.parametrize("retained", [0.06, 0.75, 0.96])
def test_ratio_and_difference_coverage(layout, retained):
    sizes = GROUP_SIZES[layout]
    groups = np.arange(len(sizes)).repeat(sizes)

    def draw_pair(rng):
        before = draw_outcomes(rng, sizes, 0.8, 0.8)
        return before & draw_outcomes(rng, sizes, retained, 0.8), before, groups

    assert measure_coverage(lambda rng: estimate_ratio(*draw_pair(rng)), retained) >= MIN_COVERAGE
    assert measure_coverage(lambda rng: estimate_difference(*draw_pair(rng)), 0.8 * (retained - 1)) >= MIN_COVERAGE


@pytest.mark.parametrize(("trial_count", "survival", "is_bimodal"), [(4, 0.8, True), (30, 0.3, True), (2, 0.7, False)])
def test_coverage_over_images_and_trials(trial_count, survival, is_bimodal):
    def estimate(rng):
        before = rng.random(84) < 0.8
        retained = rng.random(trial_count) < survival if is_bimodal else rng.normal(survival, 0.08, trial_count)
        after = before & (rng.random((trial_count, 84)) < retained[:, None])
        return add_trial_error(estimate_ratio(after.mean(0), before), after.mean(1) / before.mean(), is_bimodal)

    assert measure_coverage(estimate, survival) >= MIN_COVERAGE


def test_weighted_proportion_coverage():
    sizes, probabilities = np.array([64, 16, 4, 1]), np.array([0.02, 0.1, 0.3, 0.5])

    def estimate(rng):
        layers = rng.integers(4, size=200)
        return estimate_weighted_proportion(rng.random(200) < probabilities[layers], sizes[layers])

    assert measure_coverage(estimate, np.average(probabilities, weights=sizes)) >= MIN_COVERAGE


@pytest.mark.parametrize("common_probability", [0, 0.002, 0.05])
def test_stratified_coverage(common_probability):
    def estimate(rng):
        strata = estimate_proportion(rng.random(96) < 0.3), estimate_proportion(rng.random(385) < common_probability)
        return combine_strata(strata, [1 / 32, 31 / 32])

    assert measure_coverage(estimate, (0.3 + 31 * common_probability) / 32) >= MIN_COVERAGE


def test_identical_results_get_an_interval_of_positive_width():
    correct = np.arange(84) < 56
    ratio = estimate_ratio(correct, correct)
    assert ratio.value == 1 and 0.9 < ratio.low < 0.96
    assert add_trial_error(ratio, [1.0] * 4, is_bimodal=True).low < stats.binomtest(4, 4).proportion_ci().low


@given(st.lists(st.integers(500, 1000), min_size=2, max_size=30, unique=True))
def test_trial_margin_is_students(values):
    mean = np.mean(values)
    result = add_trial_error(Estimate(mean, mean, mean, 1, 1), values)
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_paired_test_is_mcnemars_and_counts_a_group_once():
    first, second = np.array([1] * 9 + [0] * 2 + [1] * 20), np.array([0] * 9 + [1] * 2 + [1] * 20)
    expected = 2 * (1 + 11 + 55) / 2**11
    assert compute_paired_p_value(first, second) == pytest.approx(expected)
    assert compute_paired_p_value(first.repeat(5), second.repeat(5), np.arange(31).repeat(5)) == pytest.approx(expected)
    assert compute_paired_p_value(first, first) == 1


def test_sample_sizes_match_the_standard_table():
    assert [compute_sample_size(margin) for margin in (0.05, 0.03, 0.01)] == [385, 1068, 9604]
    assert compute_worst_margin(9604) == pytest.approx(0.01, abs=1e-6)
