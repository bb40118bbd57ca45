"""Reliability fits against pysrat and against the same likelihoods in NumPy with SciPy.

Every implementation starts from data that its own library has already validated, and must reach the same maximum.
"""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import gammaln

from rckernels.srgm import MODELS
from rcmodel.reliability import FailureCounts, FailureTimes, fit, fit_all, read_failures

HAZARDS = [name for name in MODELS if name.startswith("cox-")]
TARGETS = {"ours": None, "pysrat": 2, "scipy": 10}


def simulate_times(n):
    return FailureTimes(np.sort((-np.log1p(-0.8 * np.random.default_rng(0).random(n)) / 7e-4) ** (1 / 0.7)))


def simulate_counts(n, failure_count, covariates="EFC"):
    rng = np.random.default_rng(0)
    x = rng.gamma(2, 1, (len(covariates), n))
    rates = np.exp(np.resize([0.3, 0.2, 0.1, 0], len(x)) @ x)
    means = -np.diff(np.exp(-3 * rates.cumsum() / rates.sum()), prepend=1)
    return FailureCounts(rng.poisson(failure_count * means), covariates=dict(zip(covariates, x, strict=True)))


@pytest.fixture(params=["SYS1", "simulated"])
def times(request):
    if request.param == "simulated":
        return "136 simulated times", simulate_times(136)
    return "SYS1", read_failures(request.getfixturevalue("shared") / "reliability/sys1.csv")


@pytest.fixture(params=["DS1", "simulated"])
def counts(request):
    if request.param == "simulated":
        return "17 simulated intervals", simulate_counts(17, 57)
    return "DS1", read_failures(request.getfixturevalue("shared") / "reliability/ds1.csv", covariates=list("EFC"))


def fit_times_with_scipy(data, is_weibull):
    """Maximize the scaled profile likelihood with exact gradients, from one good start."""
    n, logs = len(data), np.log(data.times / data.end)
    log_sum, time_sum = logs.sum(), np.exp(logs).sum()

    def compute_loss(theta):
        b, c = np.exp(theta[0]), np.exp(theta[1]) if is_weibull else 1
        powers = np.exp(c * logs) if is_weibull else None
        mass = b * (powers.sum() if is_weibull else time_sum)
        gradient = [n - mass - n * b / np.expm1(b)] + ([n + c * (log_sum - b * powers @ logs)] if is_weibull else [])
        return -(n * np.log(b * c / -np.expm1(-b)) + (c - 1) * log_sum - mass), -np.array(gradient)

    return (
        n * (np.log(n / data.end) - 1)
        - minimize(compute_loss, [0.7, 0][: 1 + is_weibull], jac=True, method="L-BFGS-B").fun
    )


def fit_cox_with_scipy(data):
    y, n = data.counts, data.counts.sum()
    x = np.column_stack([np.ones(y.size), *((v - v.mean()) / v.std() for v in data.covariates.values())])
    later_counts = n - y.cumsum()

    def compute_loss(theta):
        rates = np.exp(x @ theta)
        value = y @ np.log(-np.expm1(-rates)) - later_counts @ rates - n * np.log(-np.expm1(-rates.sum()))
        return -value, -(rates * (y / np.expm1(rates) - later_counts - n / np.expm1(rates.sum()))) @ x

    start = np.append(np.log(2 / y.size), np.zeros(x.shape[1] - 1))
    return n * (np.log(n) - 1) - gammaln(y + 1).sum() - minimize(compute_loss, start, jac=True, method="L-BFGS-B").fun


def create_pysrat_time_fit(data, is_weibull):
    models = pytest.importorskip("pysrat.nhpp.models")
    table = pytest.importorskip("pysrat.data").NHPPData.from_intervals(intervals=np.diff(data.times, prepend=0), te=0)
    return lambda: (models.LogExtremeValueMinNHPP if is_weibull else models.ExponentialNHPP)().fit(table).llf_


def create_pysrat_cox_fit(data):
    model = pytest.importorskip("pysrat.nhpp").MFCloglogNHPP
    table = pytest.importorskip("pysrat.data").DMetricsData.from_arrays(
        metrics=np.column_stack(list(data.covariates.values())), fault=data.counts
    )
    return lambda: model().fit(table).llf_


def check_log_likelihood(implementation, actual, expected):
    # pysrat's EM stops early at its default tolerances, which are its fastest.
    assert expected - (0.1 if implementation == "pysrat" else 1e-4) < actual < expected + 1e-6


@pytest.mark.parametrize("implementation", TARGETS)
@pytest.mark.parametrize("model", ["goel-okumoto", "weibull"])
def test_one_fit_to_times(compare_timing, times, model, implementation):
    name, data = times
    runs = {
        "ours": lambda: fit(data, model).log_likelihood,
        "scipy": lambda: fit_times_with_scipy(data, model == "weibull"),
    }
    run = runs.get(implementation) or create_pysrat_time_fit(data, model == "weibull")
    check_log_likelihood(
        implementation,
        compare_timing(f"{model} on {name}", implementation, run, target=TARGETS[implementation]),
        runs["ours"](),
    )


@pytest.mark.parametrize("implementation", TARGETS)
def test_one_cox_fit(compare_timing, counts, implementation):
    name, data = counts
    runs = {"ours": lambda: fit(data, "cox-geometric").log_likelihood, "scipy": lambda: fit_cox_with_scipy(data)}
    run = runs.get(implementation) or create_pysrat_cox_fit(data)
    check_log_likelihood(
        implementation,
        compare_timing(f"cox-geometric on {name}", implementation, run, target=TARGETS[implementation]),
        runs["ours"](),
    )


def test_every_hazard_and_subset(compare_timing, counts):
    name, data = counts
    ranking = compare_timing(
        f"8 hazards x 8 subsets on {name}", "ours", lambda: fit_all(data, HAZARDS, search=True), note="target: 90 ms"
    )
    subsets = [subset for size in range(4) for subset in combinations("EFC", size)]
    assert {(f.model, f.covariates) for f in ranking} == {(model, subset) for model in HAZARDS for subset in subsets}


def test_search_of_twelve_covariates(compare_timing):
    data = simulate_counts(60, 1000, "ABCDEFGHIJKL")
    ranking = compare_timing(
        "8 hazards, 12 covariates", "ours", lambda: fit_all(data, HAZARDS, search=True), rounds=1, warmup=0
    )
    assert {"A", "E", "I"} <= set(ranking.expected.covariates)


@pytest.mark.parametrize("implementation", ["ours", "a tenth of the rows, ten times"])
@pytest.mark.parametrize("work", ["weibull on a million times", "cox-geometric on 100,000 intervals"])
def test_time_is_linear(compare_timing, work, implementation):
    model, part_count = work.split()[0], 1 if implementation == "ours" else 10
    data = (
        simulate_times(10**6 // part_count)
        if model == "weibull"
        else simulate_counts(10**5 // part_count, 10**6 // part_count)
    )
    fits = compare_timing(
        work, implementation, lambda: [fit(data, model) for _ in range(part_count)], target=0.7, rounds=3
    )
    assert fits[0].status == "interior"


def test_command_on_a_warm_cache(compare_timing, times, tmp_path, pytestconfig):
    name, data = times
    np.savetxt(path := tmp_path / "times.csv", data.times, header="FT", comments="")
    command = [sys.executable, "-m", "rcmodel", "reliability", str(path)]

    def run():
        return subprocess.run(
            command, capture_output=True, text=True, check_log_likelihood=True, cwd=pytestconfig.rootpath
        ).stdout

    assert "weibull" in compare_timing(f"the command on {name}", "ours", run, rounds=2, note="target: 2 s")
