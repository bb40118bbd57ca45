"""Persistent-rate models, model selection, and intervals that include the choice of model."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.linear_model import PoissonRegressor

from rcmodel.reliability import FailureCounts, FailureTimes, analyze_failures, fit, fit_all, least_effort, trend

# Three intervals before an attack, and eleven at a level rate.
LEVEL_COUNTS = [20, 22, 21, 44, 51, 47, 53, 45, 50, 46, 52, 48, 47, 49]
MIDPOINTS = np.arange(24) + 0.5
RATES = {
    "level after a step": np.where(MIDPOINTS < 3, 21, 48),
    "rising": 20 + 2 * MIDPOINTS,
    "falling": 90 * np.exp(-MIDPOINTS / 10),
    "falling linearly, then level": np.maximum(300 - 22 * MIDPOINTS, 100),
}


def test_level_rate_is_forecast_to_persist():
    prediction = analyze_failures(FailureCounts(LEVEL_COUNTS), mission=0.1).prediction
    forecast = prediction.forecast
    assert (forecast.model, forecast.expected[-1]) == ("change-point", pytest.approx(10 * np.mean(LEVEL_COUNTS[3:])))
    assert forecast.lower[-1] < 484 < forecast.upper[-1]
    assert (prediction.shows_growth, prediction.failures_left, prediction.time_to_target) == (False, None, None)


def test_short_stress_study_is_forecast_at_its_level_rate():
    forecast = fit_all(FailureCounts([2, 1, 1, 7, 6, 8, 8, 6, 8, 7, 10, 8, 8])).best.forecast(1, step=10)
    assert (forecast.model, forecast.expected[0]) == ("change-point", pytest.approx(76))


def test_named_finite_model_gives_no_failures_left_without_growth():
    prediction = analyze_failures(FailureCounts(LEVEL_COUNTS), ["weibull"], mission=0.1).prediction
    assert prediction.fit.failures_left < 2000
    assert (prediction.failures_left, prediction.time_to_target) == (None, None)


@pytest.mark.parametrize("as_times", [False, True])
def test_rate_after_an_attack_and_adaptation_is_forecast_to_persist(as_times):
    rng = np.random.default_rng(0)
    counts = rng.poisson([1, 1, 1, *(40 + 3000 * np.exp(-1.5 * np.arange(20)))])
    times = np.sort(np.repeat(np.arange(23), counts) + rng.random(counts.sum()))
    prediction = analyze_failures(FailureTimes(times, 23) if as_times else FailureCounts(counts), step=1).prediction
    forecast, result = prediction.forecast, prediction.fit
    assert (forecast.model, prediction.failures_left) == ("onset-plateau", None)
    assert (result.parameters["onset"], forecast.expected[-1]) == pytest.approx((3, 400), rel=0.15)
    if as_times:
        expected = np.log(result.intensity(times)).sum() - result.mean_value(23)
    else:
        expected = stats.poisson.logpmf(counts, np.diff(result.fitted, prepend=0)).sum()
    assert result.log_likelihood == pytest.approx(expected)


def test_cox_model_does_not_forecast_intervals_of_unequal_length():
    ranking = fit_all(FailureCounts([10] * 12, np.cumsum([1, 3, 1, 2, 6, 3, 9, 4, 15, 8, 30, 20])))
    forecast = ranking.best.forecast(1, step=25)
    assert ranking.fits[0].model.startswith("cox-")
    assert not any(label.startswith("cox-") for label in (forecast.model, *forecast.alternatives))
    assert 3 < forecast.expected[0] < 20


def test_finite_model_is_not_selected_without_growth():
    data = FailureCounts([24, 27, 22, 21, 25, 19, 22, 18, 20, 17])
    ranking = fit_all(data, ["goel-okumoto", "constant-rate"])
    assert (ranking.fits[0].model, trend(data).verdict) == ("goel-okumoto", "no trend")
    assert (ranking.best.model, ranking.best.failures_left) == ("constant-rate", np.inf)


def test_decrease_after_a_peak_is_growth():
    data = FailureCounts([2, 5, 14, 28, 45, 60, 66, 58, 43, 27, 15, 8])
    prediction = analyze_failures(data).prediction
    assert (trend(data).verdict, prediction.shows_growth) == ("no trend", True)
    assert prediction.failures_left.lower <= prediction.failures_left.value <= prediction.failures_left.upper < 100


@pytest.mark.parametrize("name", RATES)
def test_forecast_covers_at_least_90_percent(name):
    rng, hits = np.random.default_rng(0), []
    for _ in range(20):
        counts = rng.poisson(RATES[name])
        forecast = fit_all(FailureCounts(counts[:14])).best.forecast(1, step=10)
        hits.append(forecast.lower[0] <= counts[14:].sum() <= forecast.upper[0])
    assert np.mean(hits) >= 0.9


def test_interval_is_the_union_over_equivalent_models(times):
    models = ["goel-okumoto", "musa-okumoto"]
    fits = [fit(times, model) for model in models]
    assert abs(fits[0].aic - fits[1].aic) < 2
    assert max(result.dispersion for result in fits) < 1
    forecast = fit_all(times, [*models, "log-linear"]).best.forecast()
    assert {forecast.model, *forecast.alternatives} == set(models)
    assert forecast.lower.tolist() == np.min([result.forecast().lower for result in fits], axis=0).tolist()
    assert forecast.upper.tolist() == np.max([result.forecast().upper for result in fits], axis=0).tolist()


def test_overdispersion_does_not_select_a_spurious_trend():
    ranking = fit_all(FailureCounts(np.random.default_rng(0).negative_binomial(5, 0.01, 30)))
    assert ranking.fits[0].term_count > 1
    assert ranking.best.model == "constant-rate"


def test_clustered_failure_times_show_no_trend():
    rng = np.random.default_rng(0)
    data = FailureTimes(np.repeat(np.sort(rng.random(40)), 25), 1)
    assert (trend(data).verdict, abs(trend(data).laplace) > 3) == ("no trend", True)


@given(st.integers(0, 10**6))
def test_change_point_matches_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    counts, widths = rng.poisson(rng.uniform(1, 9, 12)), rng.uniform(0.5, 2, 12)

    def compute_log_likelihood(index):
        parts = zip(np.split(counts, [index]), np.split(widths, [index]), strict=True)
        return sum(stats.poisson.logpmf(y, w * y.sum() / w.sum()).sum() for y, w in parts)

    result = fit(FailureCounts(counts, widths.cumsum()), "change-point")
    index = max(range(1, 12), key=compute_log_likelihood)
    assert result.log_likelihood == pytest.approx(compute_log_likelihood(index))
    assert result.parameters["change_time"] == pytest.approx(widths[:index].sum())
    assert result.forecast(1, step=3).expected == pytest.approx(3 * counts[index:].sum() / widths[index:].sum())


def test_change_point_of_failure_times_separates_two_rates():
    result = fit(FailureTimes([*np.arange(1, 21), *np.arange(30, 101, 10)], 105), "change-point")
    assert result.parameters == pytest.approx({"rate_before": 1, "rate_after": 8 / 85, "change_time": 20})
    assert result.log_likelihood == pytest.approx(8 * np.log(8 / 85) - 28)
    assert result.mean_value([10, 105]) == pytest.approx([10, 28])
    assert result.reliability(10, 15) == pytest.approx(np.exp(-5 - 5 * 8 / 85))


def test_constant_rate_intervals_solve_the_likelihood_ratio():
    def compute_excess(mean):
        return 2 * (stats.poisson.logpmf(12, 12) - stats.poisson.logpmf(12, mean)) - stats.chi2.ppf(0.95, 1)

    result = fit(FailureCounts([3, 3, 3, 3]), "constant-rate")
    lower, upper = optimize.brentq(compute_excess, 1, 12) / 4, optimize.brentq(compute_excess, 12, 99) / 4
    assert result.intervals()["rate"] == pytest.approx((lower, upper))
    assert astuple(result.estimate_intensity()) == pytest.approx([3, lower, upper])
    assert astuple(result.estimate_reliability(2)) == pytest.approx(np.exp([-6, -2 * upper, -2 * lower]))


def test_quiet_end_keeps_an_upper_bound():
    forecast = fit(FailureCounts([9, 11, 10, 0, 0, 0]), "change-point").forecast(1, step=3)
    assert (forecast.expected[0], forecast.mean_upper[0]) == pytest.approx((0, stats.chi2.ppf(0.95, 1) / 2))


def test_poisson_regression_matches_scikit_learn(counts):
    widths, x = np.linspace(1, 3, 25), np.column_stack(list(counts.covariates.values()))
    result = fit(FailureCounts(counts.counts, widths.cumsum(), counts.covariates), "poisson-regression")
    reference = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, counts.counts / widths, widths)
    assert list(result.parameters.values()) == pytest.approx([np.exp(reference.intercept_), *reference.coef_])
    assert result.fitted == pytest.approx((widths * reference.predict(x)).cumsum())
    forecast = result.forecast(covariates={"E": [1, 5], "F": 2, "C": 0})
    assert forecast.expected == pytest.approx(2 * reference.predict([[1, 2, 0], [5, 2, 0]]).cumsum())
    effort = least_effort(result, 500).effort
    assert 2 * reference.predict([list(effort.values())]) == pytest.approx(500)


def test_cox_geometric_answers_in_time_like_goel_okumoto(counts):
    data = FailureCounts(counts.counts, 4 * counts.times)
    discrete, continuous = fit(data, "cox-geometric"), fit(data, "goel-okumoto")
    for estimate in (lambda result: result.estimate_reliability(4), lambda result: result.estimate_failures_left()):
        assert astuple(estimate(discrete)) == pytest.approx(astuple(estimate(continuous)), rel=0.02)
    assert discrete.time_to_reliability(0.9, 4) == pytest.approx(continuous.time_to_reliability(0.9, 4), abs=0.2)
    assert discrete.time_to_failures(3) == pytest.approx(continuous.time_to_failures(3), rel=0.1)


def test_intensity_reliability_and_failures_left_intervals_cover():
    rng, hits = np.random.default_rng(0), []
    for _ in range(100):
        times = np.sort(rng.exponential(1, rng.poisson(150)))
        result = fit(FailureTimes(times[times < 2], 2), "goel-okumoto")
        truths = 150 * np.exp(-2), np.exp(-150 * (np.exp(-2) - np.exp(-2.05))), (times >= 2).sum()
        estimates = result.estimate_intensity(), result.estimate_reliability(0.05), result.estimate_failures_left()
        hits.append([estimate.lower <= x <= estimate.upper for estimate, x in zip(estimates, truths, strict=True)])
    assert np.mean(hits, axis=0) == pytest.approx([0.95] * 3, abs=0.045)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 7, 3000]), min_size=1, max_size=8).filter(any))
def test_degenerate_counts_give_ordered_bounds(values):
    forecast = fit_all(FailureCounts(values)).best.forecast(2)
    assert (np.diff([0 * forecast.lower, forecast.lower, forecast.expected, forecast.upper], axis=0) >= -1e-9).all()
