import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from rcmodel import InputError
from rcmodel.reliability import FailureCounts, FailureTimes, fit, fit_all, least_effort, most_failures, trend
from rcmodel.reliability.profile_likelihood import LikelihoodRegion

MEAN_VALUES = {
    "goel-okumoto": lambda t, a, b: a * (1 - np.exp(-b * t)),
    "weibull": lambda t, a, b, c: a * (1 - np.exp(-b * t**c)),
    "delayed-s-shaped": lambda t, a, b: a * (1 - (1 + b * t) * np.exp(-b * t)),
    "inflection-s-shaped": lambda t, a, b, c: a * (1 - np.exp(-b * t)) / (1 + c * np.exp(-b * t)),
    "jelinski-moranda": lambda t, phi, N: N * (1 - np.exp(-phi * t)),
    "geometric": lambda t, D, phi: np.log1p(-D * np.log(phi) * t) / -np.log(phi),
    "power-law": lambda t, a, b: a * t**b,
    "musa-okumoto": lambda t, a, b: a / b * np.log1p(b * t),
}


def compute_cox_means(parameters, x):
    exponents = np.exp(sum(parameters[name] * np.asarray(values) for name, values in x.items()))
    return -parameters["omega"] * np.diff(((1 - parameters["b"]) ** exponents).cumprod(), prepend=1)


@pytest.mark.parametrize("model", MEAN_VALUES)
def test_curves_and_scores_match_the_formulas(times, model):
    result, t = fit(times, model), np.array([1.0, 300, 2000])
    assert result.mean_value(t) == pytest.approx(MEAN_VALUES[model](t, **result.parameters))
    assert result.intensity(t) == pytest.approx(MEAN_VALUES[model](t + 1e-20j, **result.parameters).imag * 1e20)
    sse, k = (
        np.square(MEAN_VALUES[model](times.times, **result.parameters) - np.arange(1, 81)).sum(),
        len(result.parameters),
    )
    assert (result.sse, result.bic) == pytest.approx((sse, k * np.log(80) - 2 * result.log_likelihood))
    assert result.adjusted_r2 == pytest.approx(1 - sse / (80 - k) / np.arange(80).var(ddof=1))
    delay = result.time_to_reliability(0.9, 10)
    assert result.reliability(10, times.end + delay) == pytest.approx(0.9)
    assert result.time_to_reliability(0.01, 10) == 0


@pytest.mark.parametrize("model", list(MEAN_VALUES)[:4])
def test_nhpp_forecasts_match_the_mean_value_function(times, model):
    result, end = fit(times, model), times.end

    def compute_further_failures(t):
        return MEAN_VALUES[model](end + t, **result.parameters) - MEAN_VALUES[model](end, **result.parameters)

    assert result.failures_left == pytest.approx(result.parameters["a"] - 80)
    assert result.reliability(25) == pytest.approx(np.exp(-compute_further_failures(25)))
    assert result.forecast(3, step=50).expected == pytest.approx(compute_further_failures(np.array([50, 100, 150])))
    offsets, failures_left = result.time_to_failures(200), int(result.failures_left)
    assert compute_further_failures(offsets[:failures_left]) == pytest.approx(np.arange(1, failures_left + 1))
    assert np.isinf(offsets[failures_left:]).all()


def test_gap_models_forecast_from_the_failures_found(times):
    moranda, geometric = fit(times, "jelinski-moranda"), fit(times, "geometric")
    rates = moranda.parameters["phi"] * (moranda.parameters["N"] - np.array([80, 81]))
    assert moranda.time_to_failures(2) == pytest.approx((1 / rates).cumsum())
    assert moranda.reliability(5) == pytest.approx(np.exp(-5 * rates[0]))
    assert geometric.time_to_failures() == pytest.approx(
        1 / geometric.parameters["D"] / geometric.parameters["phi"] ** 80
    )
    exhausted = fit(FailureTimes([1, 2, 4, 9, 30], 500), "jelinski-moranda")
    assert (exhausted.status, exhausted.parameters["N"], exhausted.time_to_failures()[0]) == ("boundary", 5, np.inf)


def test_no_finite_maximum_is_explained_and_forecast_by_its_limit():
    result = fit(FailureCounts([2, 3, 3, 5, 7]), "goel-okumoto")
    assert (result.status, result.parameters, result.intervals()) == ("no_finite_mle", None, None)
    assert "no finite estimate of a total" in result.explanation
    assert result.forecast(2).expected == pytest.approx([4, 8])
    assert result.failures_left == result.time_to_reliability(0.9, 1) == np.inf
    with pytest.raises(InputError, match="no finite estimate of b"):
        fit(FailureCounts([9, 0, 0]), "goel-okumoto").forecast()


def test_cox_forecast_and_held_out_error_match_the_formulas(counts):
    result, future = fit(counts, "cox-geometric"), {"E": [1, 5], "F": [2, 0], "C": [0.5, 0.5]}
    means = compute_cox_means(result.parameters, {name: [*counts.covariates[name], *future[name]] for name in future})
    assert result.fitted == pytest.approx(means[:25].cumsum())
    assert result.forecast(covariates=future | {"C": 0.5}).expected == pytest.approx(means[25:].cumsum())
    assert result.dispersion == pytest.approx(stats.chisquare(counts.counts, means[:25]).statistic / 20)

    refit = fit(
        FailureCounts(counts.counts[:20], None, {k: x[:20] for k, x in counts.covariates.items()}), result.model
    )
    errors = (counts.counts - compute_cox_means(refit.parameters, counts.covariates))[20:]
    held_out = result.held_out()
    assert (held_out.rmse, held_out.psse) == pytest.approx(
        (np.sqrt(np.mean(errors**2)), np.square(errors.cumsum()).sum())
    )


def test_held_out_times_are_predicted_by_a_refit(times):
    refit = fit(FailureTimes(times.times[:72]), "weibull")
    assert fit(times, "weibull").held_out(0.1).predicted == pytest.approx(refit.mean_value(times.times[72:]))
    assert fit(FailureTimes([1, 2]), "goel-okumoto").held_out() is None


@pytest.mark.parametrize("name", ["omega", "b", "E"])
def test_intervals_are_those_of_the_profile_likelihood(counts, name):
    result = fit(counts, "cox-geometric", ["E", "F"])
    other_parameters = {key: value for key, value in result.parameters.items() if key != name}
    expected = max(result.dispersion, 1) * stats.chi2.ppf(0.95, 1)
    assert stats.chi2.sf(21 * result.dispersion, 21) > 0.01  # otherwise the quantile is Student's

    def compute_loss(factors, bound):
        parameters = {
            name: bound,
            **{key: other_parameters[key] * factor for key, factor in zip(other_parameters, factors, strict=True)},
        }
        x = {key: counts.covariates[key] for key in "EF"}
        return -stats.poisson.logpmf(counts.counts, compute_cox_means(parameters, x)).sum()

    for bound in result.intervals()[name]:
        deficit = result.log_likelihood + optimize.minimize(compute_loss, np.ones(3), (bound,), "Nelder-Mead").fun
        assert np.sqrt(2 * deficit / expected) == pytest.approx(1, abs=0.06 if name == "omega" else 0.005)


def test_grouping_large_data_moves_bounds_by_under_5_percent_of_the_width(monkeypatch):
    data = FailureTimes(np.sort(np.random.default_rng(0).weibull(0.8, 4000))[:3000])

    def compute_bounds():
        result = fit(data, "weibull")
        forecast = result.forecast(1)
        return np.array([*result.intervals().values(), (*forecast.mean_lower, *forecast.mean_upper)])

    grouped = compute_bounds()
    monkeypatch.setattr("rcmodel.reliability.likelihood_fit.MAX_GROUP_COUNT", 10**6)
    exact = compute_bounds()
    assert 0 < np.abs((grouped - exact) / np.diff(exact)).max() < 0.05


def test_likelihood_region_extends_to_both_sides_of_the_maximum(counts):
    rng = np.random.default_rng(0)
    for _ in range(60):
        noisy = FailureCounts(rng.negative_binomial(counts.counts + 1, 0.1), None, counts.covariates)
        result = fit(noisy, "cox-discrete-weibull-3")
        for j, (low, high) in enumerate(LikelihoodRegion(result.likelihood, result.maximum, 6).axis_ends):
            assert low[0].theta[j] < result.maximum.theta[j] < high[0].theta[j]


def test_interval_is_unbounded_when_the_limit_is_not_rejected():
    intervals = fit(FailureCounts([6, 5, 6, 4, 5, 4]), "goel-okumoto").intervals()
    assert (intervals["a"][1], intervals["b"][0]) == (np.inf, 0)


@pytest.mark.parametrize("dispersion", [1.001, 50])
def test_single_model_intervals_have_nominal_coverage(dispersion):
    rng, hits = np.random.default_rng(0), []
    means = np.diff(MEAN_VALUES["goel-okumoto"](np.arange(41), 5000, 0.06))
    for _ in range(200):
        y = rng.negative_binomial(means / (dispersion - 1), 1 / dispersion)
        result = fit(FailureCounts(y[:30]), "goel-okumoto")
        (low, high), forecast = result.intervals()["b"], result.forecast()
        hits.append([low < 0.06 < high, forecast.lower[-1] <= y[30:].sum() <= forecast.upper[-1]])
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.04)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_ranking_and_forecast_are_invariant_to_units(times, counts, unit):
    covariates = {name: x * unit ** (-1) ** i for i, (name, x) in enumerate(counts.covariates.items())}
    pairs = [
        (times, FailureTimes(times.times * unit)),
        (counts, FailureCounts(counts.counts, counts.times * unit, covariates)),
    ]
    for data, scaled in pairs:
        before, after = fit_all(data), fit_all(scaled)
        assert [(f.model, f.status) for f in after] == [(f.model, f.status) for f in before]
        assert [f.aic - after.best.aic for f in after] == pytest.approx(
            [f.aic - before.best.aic for f in before], abs=1e-6
        )
        assert after.best.forecast().expected == pytest.approx(before.best.forecast().expected)
        assert trend(scaled).laplace == pytest.approx(trend(data).laplace)


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_branch_and_bound_finds_the_best_subset(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(7, 30)) + rng.normal(size=30)
    y = rng.poisson(20 * np.exp(rng.normal(0, 0.08, 7) @ x - np.arange(30) / 15))
    data = FailureCounts(y, covariates=dict(zip("ABCDEFG", x, strict=True)))
    subsets = [subset for size in range(8) for subset in combinations("ABCDEFG", size)]
    ranking = fit_all(data, ["cox-geometric"], search=True)
    assert ranking.fits[0].aic == pytest.approx(min(fit(data, "cox-geometric", subset).aic for subset in subsets))
    assert len(ranking) < len(subsets)


def test_constant_and_collinear_covariates_are_named(counts):
    x = counts.covariates
    data = FailureCounts(counts.counts, None, x | {"G": 1e6 * (7 - x["E"] - x["C"]), "K": np.full(25, 0.1)})
    with pytest.raises(InputError, match="G is collinear with E and C; K is constant"):
        fit(data, "cox-geometric")
    ranking = fit_all(data, ["cox-geometric"], search=True)
    assert (len(ranking), len(ranking.skipped)) == (14, 18)
    with pytest.raises(InputError, match=r"more terms \(5\) than the data have rows at distinct times \(4\)"):
        fit(counts.truncate(4), "cox-geometric")


def test_allocation_matches_a_general_optimizer(counts):
    result, caps = fit(counts, "cox-geometric"), {"E": 3}

    def compute_next_failures(effort):
        x = {name: [*past, new] for (name, past), new in zip(counts.covariates.items(), effort, strict=True)}
        return compute_cox_means(result.parameters, x)[-1]

    best = optimize.minimize(
        lambda x: -compute_next_failures(x),
        [1, 1, 1],
        bounds=[(0, 3), (0, 10), (0, 10)],
        constraints={"type": "eq", "fun": lambda x: x.sum() - 10},
    )
    allocation = most_failures(result, 10, caps)
    assert [*allocation.effort.values(), allocation.failures] == pytest.approx([*best.x, -best.fun], abs=1e-4)
    assert least_effort(result, allocation.failures, caps).effort == pytest.approx(allocation.effort)
    assert most_failures(result, 10).effort == {"E": 10, "F": 0, "C": 0}
    assert least_effort(result, 1e-3).budget == 0
    with pytest.raises(InputError, match="more failures in all"):
        least_effort(result, 1e4)
    with pytest.raises(InputError, match="raise the caps"):
        least_effort(result, allocation.failures, {"E": 1, "F": 1})


def test_trend_matches_the_laplace_formulas(times, counts):
    t, y = times.times, counts.counts
    result = trend(times)
    assert (result.verdict, result.running_mean[9]) == ("growth", t[9] / 10)
    assert result.laplace == pytest.approx((t[:-1].mean() - t[-1] / 2) / (t[-1] / np.sqrt(12 * 79)))
    assert trend(FailureTimes(t, 1000)).laplace == pytest.approx((t.mean() - 500) / (1000 / np.sqrt(12 * 80)))
    assert trend(counts).laplace == pytest.approx((np.arange(25) @ y - 12 * y.sum()) / np.sqrt(624 / 12 * y.sum()))
    assert trend(FailureCounts(range(20))).verdict == "decay"
    noisy = trend(FailureCounts([900, 100] * 10))
    assert (noisy.verdict, noisy.laplace < -5) == ("no trend", True)
    assert trend(FailureCounts([10, 30, 20], [1, 4, 6])).laplace == pytest.approx(0, abs=1e-12)


def test_dataframe_input_gives_strict_json(counts):
    frame = pd.DataFrame({" fc": counts.counts, **counts.covariates})
    ranking = fit_all(frame, covariates=["E"])
    assert ranking.best.aic == fit(counts, ranking.best.model, ["E"]).aic
    json.dumps([ranking.to_json(), ranking.best.forecast().to_json(), trend(counts).to_json()], allow_nan=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FailureCounts([1, -2]), r"row 2 \(-2\): a count is negative"),
        (lambda: FailureCounts([1, 0.5]), "not a whole number"),
        (lambda: FailureCounts([0, 0]), "every count is 0"),
        (lambda: FailureCounts([1, 2], None, {"x": [1]}), "a list of 2"),
        (lambda: FailureCounts(np.ma.array([1, 2], mask=[0, 1])), "row 2"),
        (lambda: FailureTimes([1, np.nan]), "row 2"),
        (lambda: FailureTimes(np.array([1, 2], "datetime64[s]")), "dates"),
        (lambda: FailureTimes([1, 2], 1), "end must be .* got 1"),
        (lambda: fit([1, 2, 3], "weibull"), "data must be a file name.* got list"),
        (lambda: fit(FailureTimes([1, 2]), "cox-geometric"), "not a model for failure times"),
        (lambda: fit_all(FailureTimes([1, 2]), ["go"]), "no model 'go'"),
        (lambda: fit(FailureCounts([3, 2, 1]), "cox-geometric", ["x"]), "no covariate 'x'"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(InputError, match=message):
        call()
