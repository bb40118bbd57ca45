"""The kernels against the direct NumPy implementations of the textbook formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from rckernels.srgm import MODELS, Likelihood

CURVES = {
    "goel-okumoto": lambda t, b: 1 - np.exp(-b * t),
    "weibull": lambda t, b, c: 1 - np.exp(-b * t**c),
    "delayed-s-shaped": lambda t, b: 1 - (1 + b * t) * np.exp(-b * t),
    "inflection-s-shaped": lambda t, b, c: (1 - np.exp(-b * t)) / (1 + c * np.exp(-b * t)),
    "power-law": lambda t, b: t**b,
    "musa-okumoto": lambda t, b: np.log(1 + b * t) / b,
    "log-linear": lambda t, b: (np.exp(b * t) - 1) / b,
    "plateau": lambda t, b, c: c * t + (c - 1) * np.expm1(-b * t) / b,
}
RATES = {
    "jelinski-moranda": lambda i, phi, N: phi * (N - i + 1),
    "geometric": lambda i, D, phi: D * phi ** (i - 1),
}
HAZARDS = {
    "cox-geometric": lambda i, b: b + 0 * i,
    "cox-negative-binomial-2": lambda i, b: i * b**2 / (1 + b * (i - 1)),
    "cox-discrete-weibull-2": lambda i, b: 1 - b ** (2 * i - 1),
    "cox-discrete-weibull-3": lambda i, c, b: 1 - np.exp(-c * i**b),
    "cox-s-distribution": lambda i, p, pi: p * (1 - pi**i),
    "cox-truncated-logistic": lambda i, d, c: (1 - np.exp(-1 / d)) / (1 + np.exp(-(i - c) / d)),
    "cox-ifr-salvia-bollinger": lambda i, c: 1 - c / i,
    "cox-ifr-generalized-salvia-bollinger": lambda i, c, alpha: 1 - c / ((i - 1) * alpha + 1),
}
CASES = [(model, "times") for model in (*CURVES, *RATES)] + [(model, "counts") for model in (*CURVES, *HAZARDS)]
CASES.append(("poisson-regression", "counts"))


class Case:
    """Simulated data, with the compiled likelihood and the reference one."""

    def __init__(self, model, kind, seed):
        rng, self.model, self.kind = np.random.default_rng(seed), model, kind
        if kind == "times":
            self.times = np.sort(rng.gamma(rng.uniform(0.7, 2.5), 2, 40))[: rng.integers(15, 40)]
            self.end = self.times[-1] + seed % 2
            self.likelihood = Likelihood.of_times(model, self.times, self.end)
        else:
            self.ends, self.x = rng.uniform(0.2, 1, 12).cumsum(), rng.gamma(2, 0.5, (2, 12))
            i = np.arange(1, 13)
            self.counts = rng.poisson(10 * i ** rng.uniform(0, 1.5) * np.exp(0.3 * self.x[0] - rng.uniform(0, 0.5) * i))
            covariates = {"E": self.x[0], "F": self.x[1]} if model not in CURVES else None
            self.likelihood = Likelihood.of_counts(model, self.counts, self.ends, covariates)

    def compute_reference(self, values, profile_scale=False):
        scale, *shape = values
        if self.model in RATES:
            rates = RATES[self.model](np.arange(1, self.times.size + 2), *values)
            exposure = rates @ np.diff([0, *self.times, self.end])
            factor = self.times.size / exposure if profile_scale else 1
            return np.log(factor * rates[:-1]).sum() - factor * exposure
        if self.kind == "times":
            density = CURVES[self.model](self.times + 1e-30j, *shape).imag / 1e-30
            mass = CURVES[self.model](self.end, *shape)
            scale = self.times.size / mass if profile_scale else scale
            return np.log(scale * density).sum() - scale * mass
        if self.model in CURVES:
            fractions = np.diff(CURVES[self.model](self.ends, *shape), prepend=0)
        elif self.model == "poisson-regression":
            fractions = np.diff(self.ends, prepend=0) * np.exp(shape @ self.x)
        else:
            survival = (1 - HAZARDS[self.model](np.arange(1.0, 13), *shape[:-2])) ** np.exp(shape[-2:] @ self.x)
            fractions = (1 - survival) * np.append(1, survival.cumprod()[:-1])
        if fractions.min() < 1e-10 and fractions.sum() < 1e-6:  # the reference formulas suffer cancellation here
            return -np.inf
        scale = self.counts.sum() / fractions.sum() if profile_scale else scale
        return stats.poisson._logpmf(self.counts, scale * fractions).sum()

    def to_parameters(self, z):
        """Map unconstrained numbers to parameters."""
        ranges = [(0, np.inf), *MODELS[self.model].shape.values(), (-np.inf, np.inf), (-np.inf, np.inf)]
        transforms = {(0, np.inf): np.exp, (0, 1): lambda x: 1 / (1 + np.exp(-x)), (-np.inf, np.inf): float}
        values = np.array([transforms[bounds](x) for bounds, x in zip(ranges, z, strict=False)])
        if self.model == "jelinski-moranda":
            values[1] += self.times.size
        return values

    def search_globally(self):
        """Return the maximum of the reference likelihood that differential evolution finds."""
        size = len(MODELS[self.model].shape)
        bounds = [(-10, 8)] * size + [(-3, 3)] * (len(self.likelihood.names) - 1 - size)

        def compute_loss(z):
            value = self.compute_reference(self.to_parameters([0, *z]), profile_scale=True)
            return -value if np.isfinite(value) else 1e9

        with np.errstate(all="ignore"):
            return -optimize.differential_evolution(compute_loss, bounds, seed=0, popsize=8, tol=1e-4, maxiter=150).fun


def test_every_model_has_a_case():
    assert {model for model, _ in CASES} == set(MODELS)


@pytest.mark.parametrize(("model", "kind"), CASES)
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_value_and_gradient_match_the_reference(model, kind, seed):
    case = Case(model, kind, seed)
    names = case.likelihood.names
    z = np.random.default_rng(seed).uniform(-1, 0, len(names))
    z[1] += 4 * (model == "cox-discrete-weibull-2")  # otherwise the reference underflows
    values = case.to_parameters(z)
    value, gradient = case.likelihood(dict(zip(names, values, strict=True)))
    assert value == pytest.approx(case.compute_reference(values), rel=1e-9)
    steps = np.diag(1e-6 * np.maximum(np.abs(values), 0.1))
    numeric = [
        (case.compute_reference(values + step) - case.compute_reference(values - step)) / (2 * step.sum())
        for step in steps
    ]
    assert list(gradient.values()) == pytest.approx(numeric, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize(("model", "kind"), CASES)
def test_hessian_matches_finite_differences(model, kind):
    likelihood = Case(model, kind, 1).likelihood
    theta = np.array([-0.5, 0.3, 0.2, -0.1])[: len(likelihood.names) - 1]
    gradients = [
        [likelihood.evaluate_coordinates(theta + s)[1][-3] for s in (step, -step)] for step in 1e-6 * np.eye(theta.size)
    ]
    numeric = np.array([(up - down) / 2e-6 for up, down in gradients])
    assert likelihood.evaluate_coordinates(theta)[1][:-3] == pytest.approx(numeric, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(("model", "kind"), CASES)
def test_maximum_is_at_least_that_of_a_global_search(model, kind):
    case = Case(model, kind, seed=CASES.index((model, kind)))
    maximum = case.likelihood.maximise()
    assert maximum.log_likelihood > case.search_globally() - 1e-5
    if maximum.status == "interior":
        assert maximum.log_likelihood == pytest.approx(
            case.compute_reference(list(maximum.parameters.values())), abs=1e-7
        )


@given(st.integers(0, 10**6))
def test_goel_okumoto_has_a_maximum_iff_the_mean_time_is_below_half(seed):
    times = np.sort(np.random.default_rng(seed).random(30))
    maximum = Likelihood.of_times("goel-okumoto", times, 1).maximise()
    assert maximum.status == ("interior" if times.mean() < 0.5 else "no_finite_mle")
    if maximum.status == "no_finite_mle":
        assert maximum.parameters is None
        assert maximum.log_likelihood == pytest.approx(30 * np.log(30) - 30, abs=1e-8)


def test_weibull_supremum_is_the_power_law():
    times = np.log(np.arange(2, 32))
    shape = 30 / np.log(times[-1] / times).sum()
    maximum = Likelihood.of_times("weibull", times).maximise()
    assert (maximum.status, maximum.degenerate_names) == ("no_finite_mle", ("a",))
    assert maximum.log_likelihood == pytest.approx(np.log(30 * shape * (times / times[-1]) ** shape / times).sum() - 30)


@pytest.mark.parametrize(
    ("model", "boundary"),
    [
        ("inflection-s-shaped", {"c": 0}),
        ("cox-s-distribution", {"pi": 0}),
        ("cox-truncated-logistic", {"c": -np.inf}),
        ("cox-ifr-generalized-salvia-bollinger", {"alpha": 0}),
    ],
)
def test_increasing_hazards_reach_the_geometric_boundary_on_a_decreasing_one(model, boundary):
    counts = [90, 30, 20, 12, 10, 7, 6, 5]
    maximum, geometric = (Likelihood.of_counts(name, counts).maximise() for name in (model, "cox-geometric"))
    assert (maximum.status, maximum.degenerate_names) == ("boundary", tuple(boundary))
    assert boundary.items() <= maximum.parameters.items()
    assert maximum.log_likelihood == pytest.approx(geometric.log_likelihood, abs=1e-7)


@pytest.mark.parametrize("model", ["goel-okumoto", "cox-truncated-logistic", "cox-ifr-generalized-salvia-bollinger"])
@pytest.mark.parametrize("row_count", [5, 180])
def test_constant_counts_have_no_total(model, row_count):
    maximum = Likelihood.of_counts(model, [5] * row_count).maximise()
    assert (maximum.status, maximum.degenerate_names) == ("no_finite_mle", (MODELS[model].scale,))
    assert maximum.log_likelihood == pytest.approx(row_count * stats.poisson.logpmf(5, 5), abs=1e-6)


def test_covariate_that_separates_the_zero_counts_has_no_estimate():
    maximum = Likelihood.of_counts("cox-geometric", [9, 0, 5, 3, 0, 1], None, {"off": [0, 1, 0, 0, 1, 0]}).maximise()
    assert maximum.status == "no_finite_mle"
    assert "off" in maximum.degenerate_names
    assert maximum.log_likelihood == pytest.approx(
        Likelihood.of_counts("cox-geometric", [9, 5, 3, 1]).maximise().log_likelihood, abs=1e-7
    )


def test_counts_of_a_billion_keep_their_precision():
    parameters = Likelihood.of_counts("cox-geometric", 10.0 ** np.arange(9, 0, -2)).maximise().parameters
    assert parameters["b"] == pytest.approx(0.99, abs=1e-7)


def test_covariate_named_like_a_parameter_gets_a_prefix():
    names = Likelihood.of_counts("cox-discrete-weibull-3", [3, 1], None, {"c": [1, 2], "C": [2, 1]}).names
    assert names == ("omega", "c", "b", "beta:c", "C")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Likelihood.of_times("cox-geometric", [1]), "not a model for failure times"),
        (lambda: Likelihood.of_counts("geometric", [1]), "not a model for counts"),
        (lambda: Likelihood.of_times("weibull", [2, 1, 3]), "must be sorted"),
        (lambda: Likelihood.of_times("weibull", [1, np.nan, 3]), "must be sorted"),
        (lambda: Likelihood.of_times("weibull", [1, 3], 2), "must be sorted"),
        (lambda: Likelihood.of_times("weibull", [0, 1]), "at time 0"),
        (lambda: Likelihood.of_times("weibull", []), "one or more"),
        (lambda: Likelihood.of_counts("weibull", [2, -1]), "must be >= 0"),
        (lambda: Likelihood.of_counts("weibull", [0, 0]), "not all 0"),
        (lambda: Likelihood.of_counts("weibull", [1, 1], [1, 1]), "increasing"),
        (lambda: Likelihood.of_counts("weibull", [1, 1], None, {"x": [1, 2]}), "takes no covariates"),
        (lambda: Likelihood.of_counts("poisson-regression", [1, 1]), "at least one covariate"),
        (lambda: Likelihood.of_counts("cox-geometric", [1, 1], None, {"x": [1]}), "vector of 2"),
        (lambda: Likelihood.of_counts("cox-geometric", [1, 1], None, {"x": [1, np.nan]}), "finite"),
        (lambda: Likelihood.of_counts("cox-geometric", [1, 1])({"omega": 3, "b": 2}), "outside"),
        (lambda: Likelihood.of_counts("cox-geometric", [1, 1])({"a": 3, "b": 0.5}), "takes omega, b"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
