import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rcmodel import InputError
from rcmodel.reliability import PerformanceCurve, curve_metrics, measure_recovery, read_curve, regress, regress_all

DESIGNS = {
    "linear": lambda a, b, c: [a, b, c],
    "interaction": lambda a, b, c: [a, b, c, a * b, a * c, b * c],
    "polynomial": lambda a, b, c: [a, b, c, a * a, b * b, c * c],
}


def simulate_curve(seed=0, row_count=40, noise=0.01):
    rng = np.random.default_rng(seed)
    a, b, c = x = rng.uniform(0, 2, (3, row_count))
    changes = 0.1 - 0.2 * a + 0.15 * a * b + rng.normal(0, noise, row_count)
    return PerformanceCurve(changes.cumsum(), covariates={"a": a, "b": b, "c": c}), x


def check_against_lstsq(curve, model):
    design = np.column_stack([np.ones(len(curve)), *DESIGNS[model](*curve.covariates.values())])[1:]
    weights, (sse,), *_ = np.linalg.lstsq(design, np.diff(curve.performance))
    result, n = regress(curve, model), len(design)
    assert list(result.parameters.values()) == pytest.approx(weights, abs=1e-8)
    assert result.fitted[1:] == pytest.approx(curve.performance[0] + (design @ weights).cumsum())
    residuals = np.diff(curve.performance) - design @ weights
    assert result.log_likelihood == pytest.approx(stats.norm.logpdf(residuals, 0, np.sqrt(sse / n)).sum())
    degrees_of_freedom = n - weights.size
    margins = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(
        np.diag(np.linalg.inv(design.T @ design)) * sse / degrees_of_freedom
    )
    assert [high for _, high in result.intervals().values()] == pytest.approx(weights + margins)


@pytest.mark.parametrize("model", DESIGNS)
@given(seed=st.integers(0, 10**6))
def test_regression_matches_lstsq(model, seed):
    check_against_lstsq(simulate_curve(seed)[0], model)


@pytest.mark.parametrize("model", DESIGNS)
def test_regression_matches_lstsq_on_an_attacked_classifier(shared, model):
    path = shared / "reliability/FailureCountDatasets.xlsx"
    check_against_lstsq(
        read_curve(path, performance="Test_Accuracy", covariates=["Epsilon", "FGSM", "Val_Loss"]), model
    )


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1.8, 459)])
def test_stepwise_finds_the_true_terms_in_any_units(unit, offset):
    curve, x = simulate_curve()
    scaled = PerformanceCurve(100 * curve.performance, None, dict(zip("abc", x * unit + offset, strict=True)))
    best = regress_all(scaled, stepwise=True).best
    assert list(best.parameters) == ["intercept", "a", "b", "a*b"]
    assert best.fitted == pytest.approx(100 * regress(curve, "interaction", stepwise=True).fitted)


def test_an_exact_curve_is_forecast_exactly():
    curve, x = simulate_curve(noise=0)
    result = regress(curve.truncate(32), "interaction", stepwise=True)
    assert result.parameters == pytest.approx({"intercept": 0.1, "a": -0.2, "b": 0, "a*b": 0.15})
    assert result.forecast(covariates={"a": x[0, 32:], "b": x[1, 32:]}).expected == pytest.approx(
        curve.performance[32:]
    )
    assert regress(curve, "interaction").held_out().rmse < 1e-10
    assert regress(curve, "linear").held_out().rmse > 0.01


def test_constant_and_collinear_terms_are_named():
    curve, (a, b, _) = simulate_curve()
    collinear = PerformanceCurve(curve.performance, None, {"a": a, "b": b, "d": 50 - a, "k": 0 * a})
    with pytest.raises(InputError, match="d is collinear with a; k is constant"):
        regress(collinear)
    assert regress(collinear, stepwise=True).notes[1] == "k is constant, and is skipped"
    binary_fit = regress(PerformanceCurve(curve.performance, None, {"on": a > 1}), "polynomial")
    assert (list(binary_fit.parameters), binary_fit.notes) == (
        ["intercept", "on"],
        ["on^2 is collinear with on, and is skipped"],
    )
    assert "more terms (7" in regress_all(curve.truncate(7)).skipped["interaction"]


def test_curve_metrics_measure_the_maximum_drawdown():
    curve = PerformanceCurve([0, 8, 8, 2, 5, 7, 9, 6], [0, 1, 2, 4, 5, 6, 8, 10])
    assert curve_metrics(curve).to_json() == {
        "baseline": 8, "depth": 6, "drop_start": 2, "lowest_at": 4, "time_to_recover": 6, "area": 62.5, "mean": 6.25,
    }  # fmt: skip
    assert curve_metrics(curve, recovered=0.5).time_to_recover == 3
    assert curve_metrics(curve.truncate(6)).time_to_recover is None
    assert curve_metrics(curve.truncate(3)).depth == 0


@pytest.mark.parametrize(
    ("values", "expected"),
    [([4, 10, 7, 9, 10], (6, 3)), ([4, 10, 8], (6, None)), ([9.5, 9], (1, 0)), ([11, 12], (0, 0))],
)
def test_recovery_is_the_first_index_from_which_values_stay_above_the_threshold(values, expected):
    assert measure_recovery(values, baseline=10, threshold=9) == expected
