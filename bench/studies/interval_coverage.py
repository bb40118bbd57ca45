"""Coverage of the 95% intervals: python bench/studies/interval_coverage.py {forecasts,parameters,backtest}.

`forecasts` simulates level, rising and falling rates, and scores the default forecast, whose model is selected from
the data. `parameters` fits the true model. `backtest WORKBOOK...` forecasts the last quarter of each real data set.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from rcmodel import InputError
from rcmodel.io.tables import read_sheet_names
from rcmodel.reliability import FailureCounts, FailureTimes, PerformanceCurve, fit, fit_all, read_failures, regress
from rcmodel.reliability.selection import detect_growth

ROW_COUNT, HORIZON = 30, 10
EDGES = np.arange(ROW_COUNT + HORIZON + 1.0)
RESOLUTION = 100  # integration steps in a unit of time

# Rates relative to their mean over the fitted rows. Several are in none of the fitted model families.
RATES = {
    "level": lambda t: 1 + 0 * t,
    "level after a step up at a tenth": lambda t: np.where(t < 3, 0.4, 1),
    "level after a step down at half": lambda t: np.where(t < 15, 2, 1),
    "level after a step up at four fifths": lambda t: np.where(t < 24, 1, 1.5),
    "rising to a plateau": lambda t: 1.2 - np.exp(-t / 6),
    "rising linearly": lambda t: 1 + t / 15,
    "rising exponentially": lambda t: np.exp(t / 20),
    "falling exponentially": lambda t: np.exp(-t / 15),
    "falling hyperbolically": lambda t: 1 / (1 + t / 5),
    "falling to a plateau": lambda t: 1 + 3 * np.exp(-t / 6),
    "falling linearly, then level": lambda t: np.maximum(3 - t / 10, 1),
    "an onset, then falling to a plateau": lambda t: np.where(t < 3, 0.2, 1 + 20 / (t - 2 + 9 * (t < 3)) ** 2),
    "rising, then falling": lambda t: t * np.exp(-t / 8),
}
# (mean failures in a unit of time, dispersion, interval length); a dispersion of None means failure times.
SAMPLINGS = {
    "90 failure times": (3, None, 1),
    "90 failures in 10 intervals": (3, 1, 3),
    "1,500 in 30 intervals": (50, 1, 1),
    "15,000 in 30 intervals, dispersion 50": (500, 50, 1),
}

MEAN_VALUES = {
    "goel-okumoto": lambda t, a, b: a * -np.expm1(-b * t),
    "weibull": lambda t, a, b, c: a * -np.expm1(-b * t**c),
    "delayed-s-shaped": lambda t, a, b: a * (1 - (1 + b * t) * np.exp(-b * t)),
    "inflection-s-shaped": lambda t, a, b, c: a * -np.expm1(-b * t) / (1 + c * np.exp(-b * t)),
    "power-law": lambda t, a, b: a * t**b,
    "musa-okumoto": lambda t, a, b: a / b * np.log1p(b * t),
    "change-point": lambda t, rate_before, rate_after, change_time: (
        rate_after * t + (rate_before - rate_after) * np.minimum(t, change_time)
    ),
}


def sample_counts(rng, means, dispersion):
    """Sample counts whose variance is `dispersion` times their mean."""
    return rng.poisson(means) if dispersion == 1 else rng.negative_binomial(means / (dispersion - 1), 1 / dispersion)


def sample_process(rng, mean_value, dispersion, width=1):
    """Return data for ROW_COUNT units of time, and the mean and the outcome of the next HORIZON."""
    means = np.diff(mean_value(EDGES))
    counts = sample_counts(rng, means, dispersion or 1)
    data = FailureCounts(counts[:ROW_COUNT].reshape(-1, width).sum(axis=1), EDGES[width : ROW_COUNT + 1 : width])
    if dispersion is None:
        grid = np.linspace(0, ROW_COUNT, RESOLUTION * ROW_COUNT + 1)
        levels = np.sort(rng.uniform(0, mean_value(ROW_COUNT), counts[:ROW_COUNT].sum()))
        data = FailureTimes(np.interp(levels, mean_value(grid), grid), ROW_COUNT)
    return data, means[ROW_COUNT:].sum(), counts[ROW_COUNT:].sum()


def score_selection(rate, row_mean, dispersion, width, trial_count, rng):
    """Return the coverage of the outcome and of the intensity, the median relative width, and the growth fraction."""
    grid = np.linspace(0, EDGES[-1], RESOLUTION * int(EDGES[-1]) + 1)
    integral = np.append(0, rate((grid[1:] + grid[:-1]) / 2).cumsum()) / RESOLUTION
    scale = row_mean * ROW_COUNT / integral[RESOLUTION * ROW_COUNT]
    scores = []
    for _ in range(trial_count):
        data, mean, outcome = sample_process(rng, partial(np.interp, xp=grid, fp=scale * integral), dispersion, width)
        best = fit_all(data).best
        forecast, intensity = best.forecast(1, step=HORIZON), best.estimate_intensity()
        (lower,), (upper,) = forecast.lower, forecast.upper
        covers_intensity = intensity.lower <= scale * rate(ROW_COUNT) <= intensity.upper
        scores.append([lower <= outcome <= upper, covers_intensity, (upper - lower) / mean, detect_growth(best)])
    means = np.mean(scores, axis=0)
    return means[0], means[1], np.median(scores, axis=0)[2], means[3]


def run_forecasts(options):
    print("Each cell: coverage of the outcome / of the intensity / median width over the mean / growth shown\n")
    print(f"| Rate | {' | '.join(SAMPLINGS)} |\n" + "| --- " * (len(SAMPLINGS) + 1) + "|")
    for name, rate in RATES.items():
        rng = np.random.default_rng(options.seed)
        scores = (score_selection(rate, *sampling, options.trials, rng) for sampling in SAMPLINGS.values())
        cells = ("{:.1%} / {:.1%} / {:.2f} / {:.0%}".format(*score) for score in scores)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


# Each simulation returns (fit, true parameters, forecast arguments, true mean, outcome).
def simulate_nhpp(model, dispersion, rng, **truth):
    data, mean, outcome = sample_process(rng, partial(MEAN_VALUES[model], **truth), dispersion)
    return fit(data, model), truth, {"step": 1}, mean, outcome


def simulate_gaps(model, rng, **truth):
    indices = np.arange(truth.get("N", 1000))
    rates = truth["phi"] * (truth["N"] - indices) if "N" in truth else truth["D"] * truth["phi"] ** indices
    times = rng.exponential(1 / rates).cumsum()
    count, later_count = np.searchsorted(times, [ROW_COUNT, ROW_COUNT + HORIZON])
    future_rates = rates[count : count + 100]
    future_times = rng.exponential(1 / future_rates, (500, future_rates.size)).cumsum(axis=1)
    mean = (future_times < HORIZON).sum(axis=1).mean()
    return fit(FailureTimes(times[:count], ROW_COUNT), model), truth, {"step": 1}, mean, later_count - count


def simulate_covariates(model, hazard, dispersion, rng, **truth):
    x = {"E": rng.gamma(2, 1, ROW_COUNT + HORIZON), "F": rng.uniform(0, 10, ROW_COUNT + HORIZON)}
    factors = np.exp(truth["E"] * x["E"] + truth["F"] * x["F"])
    if hazard:
        means = -truth["omega"] * np.diff(np.cumprod((1 - hazard(EDGES[1:])) ** factors), prepend=1)
    else:
        means = truth["rate"] * factors
    counts = sample_counts(rng, means, dispersion)
    data = FailureCounts(counts[:ROW_COUNT], covariates={name: values[:ROW_COUNT] for name, values in x.items()})
    future = {"covariates": {name: values[ROW_COUNT:] for name, values in x.items()}}
    return fit(data, model), truth, future, means[ROW_COUNT:].sum(), counts[ROW_COUNT:].sum()


def simulate_regression(rng):
    x = rng.uniform(size=ROW_COUNT + HORIZON)
    means = 0.02 - 0.05 * x
    curve = (means + rng.normal(0, 0.01, x.size)).cumsum()
    result = regress(PerformanceCurve(curve[:ROW_COUNT], covariates={"x": x[:ROW_COUNT]}))
    truth, future = {"intercept": 0.02, "x": -0.05}, {"covariates": {"x": x[ROW_COUNT:]}}
    return result, truth, future, curve[ROW_COUNT - 1] + means[ROW_COUNT:].sum(), curve[-1]


SIMULATIONS = {
    "Goel-Okumoto, 80 failure times": partial(simulate_nhpp, "goel-okumoto", None, a=100, b=0.055),
    "Goel-Okumoto, 40 times, a quarter of the total": partial(simulate_nhpp, "goel-okumoto", None, a=155, b=0.01),
    "Weibull, 150 failure times": partial(simulate_nhpp, "weibull", None, a=200, b=0.1, c=0.77),
    "Jelinski-Moranda, 80 failure times": partial(simulate_gaps, "jelinski-moranda", N=100, phi=0.055),
    "Geometric, 80 failure times": partial(simulate_gaps, "geometric", D=10, phi=0.97),
    "Power law, 80 failure times": partial(simulate_nhpp, "power-law", None, a=1, b=1.3),
    "Musa-Okumoto, 100 failures counted": partial(simulate_nhpp, "musa-okumoto", 1, a=10, b=0.2),
    "Change point, 400 failures counted": partial(
        simulate_nhpp, "change-point", 1, rate_before=8, rate_after=16, change_time=10
    ),
    "Delayed S-shaped, 160 failures counted": partial(simulate_nhpp, "delayed-s-shaped", 1, a=200, b=0.1),
    "Inflection S-shaped, 270 failures counted": partial(simulate_nhpp, "inflection-s-shaped", 1, a=300, b=0.15, c=8),
    "Weibull, 4,000 counted, dispersion 10": partial(simulate_nhpp, "weibull", 10, a=5000, b=0.02, c=1.3),
    "Goel-Okumoto, 16,000 counted, dispersion 300": partial(simulate_nhpp, "goel-okumoto", 300, a=18000, b=0.07),
    "Cox geometric, 2 covariates": partial(
        simulate_covariates, "cox-geometric", lambda i: 0.02 + 0 * i, 1, omega=200, b=0.02, E=0.2, F=0.08
    ),
    "Cox discrete Weibull 3, 2 covariates, dispersion 20": partial(
        simulate_covariates, "cox-discrete-weibull-3", lambda i: -np.expm1(-0.01 * i**0.3), 20,
        omega=5000, c=0.01, b=0.3, E=0.2, F=0.08,
    ),
    "Poisson regression, 2 covariates, dispersion 5": partial(
        simulate_covariates, "poisson-regression", None, 5, rate=20, E=0.2, F=0.08
    ),
    "Linear regression": simulate_regression,
}  # fmt: skip


def run_parameters(options):
    print("| Truth | Fits with parameters | Parameters | Forecast mean | Forecast outcome |\n" + "| --- " * 5 + "|")
    for name, simulate in SIMULATIONS.items():
        rng, parameter_hits, forecast_hits = np.random.default_rng(options.seed), [], []
        for _ in range(options.trials):
            result, truth, arguments, mean, outcome = simulate(rng)
            if intervals := result.intervals():
                parameter_hits.append([intervals[key][0] <= value <= intervals[key][1] for key, value in truth.items()])
            forecast = result.forecast(HORIZON, **arguments)
            covers_mean = forecast.mean_lower[-1] <= mean <= forecast.mean_upper[-1]
            forecast_hits.append([covers_mean, forecast.lower[-1] <= outcome <= forecast.upper[-1]])
        fractions = np.mean(parameter_hits, axis=0)
        row = len(parameter_hits) / options.trials, fractions.min(), fractions.max(), *np.mean(forecast_hits, axis=0)
        print("| {} | {:.0%} | {:.1%} to {:.1%} | {:.1%} | {:.1%} |".format(name, *row), flush=True)


def run_backtest(options):
    """Cut each data set at three quarters of its duration or rows, and forecast the failures in the rest."""
    hits = []
    for path in options.workbooks:
        for sheet in read_sheet_names(path):
            try:
                data = read_failures(path, sheet)
            except InputError as error:
                print(f"{sheet}: skipped, {error}")
                continue
            if isinstance(data, FailureCounts):
                past = data.truncate(round(0.75 * len(data)))
            else:
                past = FailureTimes(data.times[data.times <= 0.75 * data.end], 0.75 * data.end)
            forecast = fit_all(past).best.forecast(1, step=data.end - past.end)
            outcome, (lower,), (upper,) = data.cumulative[-1] - past.cumulative[-1], forecast.lower, forecast.upper
            hits.append(lower <= outcome <= upper)
            print(f"{sheet}: {outcome:g}; {forecast.model} {forecast.expected[0]:.1f} ({lower:g} to {upper:g})")
    print(f"covered: {sum(hits)} of {len(hits)}")


def main():
    studies = {"forecasts": run_forecasts, "parameters": run_parameters, "backtest": run_backtest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("workbooks", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    studies[options.study](options)


if __name__ == "__main__":
    main()
