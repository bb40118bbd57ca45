"""Figures of data, fits and forecasts. They do not use pyplot, so no global state changes."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike, atomic_path
from rcmodel.reliability.data import FailureCounts, Failures
from rcmodel.reliability.failure_analysis import FailureAnalysis
from rcmodel.reliability.fits import Fit, TimeFit
from rcmodel.reliability.regression import Regression
from rcmodel.reliability.resilience_metrics import curve_metrics
from rcmodel.reliability.results import Estimate, Forecast, Ranking
from rcmodel.reliability.trends import trend

MAX_POINT_COUNT = 2000  # of the data in one panel
CURVE_POINT_COUNT = 400
MAX_LABEL_LENGTH = 60
MAX_LINEAR_RATE_RATIO = 20  # of the maximum rate to the median; beyond it the axis is logarithmic
_STYLES: list[dict[str, Any]] = [  # one for each fit that is shown; the first is on top
    {"color": f"C{index}", "linestyle": dashes, "linewidth": 1.2 if index else 2, "zorder": 2 if index else 3}
    for index, dashes in enumerate(["-", "--", "-.", ":"])
]


def plot_reliability(
    fits: FailureAnalysis | Ranking[Fit] | Sequence[Fit], forecast: Forecast | None = None, mission: float | None = None
) -> Figure:
    """Plot cumulative failures, trend, intensity, time between failures, and the reliability for the time `mission`.

    Up to four fits are shown. `forecast` is by default the best one's, and `mission` the mean time between failures.
    """
    if isinstance(fits, FailureAnalysis):
        prediction, mission = fits.prediction, mission or fits.mission
        forecast = forecast or (prediction.forecast if prediction else None)
        fits = [prediction.fit if prediction else fits.ranking.best, *fits.ranking]
    shown_fits = _select_fits(fits)
    best, data = shown_fits[0], shown_fits[0].data
    if forecast is None and best.can_forecast:
        forecast = best.forecast()
    mission = mission or float(f"{data.end / data.cumulative[-1]:.1g}")
    figure = Figure(figsize=(13, 8), layout="constrained")
    axes = figure.subplot_mosaic([["total", "total", "trend"], ["rate", "gap", "reliability"]], height_ratios=[5, 4])
    _draw_cumulative_failures(axes["total"], shown_fits, forecast)
    _draw_trend(axes["trend"], data)
    max_rate = _draw_observed_rates(axes["rate"], axes["gap"], data)
    gap_limits = axes["gap"].get_ylim()
    end = forecast.times[-1] if forecast else data.end
    times, instant = np.linspace(0, end, CURVE_POINT_COUNT)[1:-1], 1e-7 * data.end / data.cumulative[-1]
    for fit, style in zip(shown_fits, _STYLES, strict=False):
        if fit.can_forecast:
            rates = _compute_hazards(fit, times, instant, forecast) / instant
            axes["rate"].plot(times, rates, **style)
            axes["gap"].plot(times, 1 / np.where(rates > 0, rates, np.nan), **style)
            axes["reliability"].plot(times, np.exp(-_compute_hazards(fit, times, mission, forecast)), **style)
    if forecast and best.can_forecast and not best.covariates:
        intensity = best.estimate_intensity(level=forecast.level)
        _draw_estimate(axes["rate"], data.end, intensity, forecast.level)
        reliability = best.estimate_reliability(mission, level=forecast.level)
        _draw_estimate(axes["reliability"], data.end, reliability, forecast.level)
    axes["rate"].set(title="Failure intensity", ylabel="failures per unit of time")
    axes["rate"].set_ylim(0, min(axes["rate"].get_ylim()[1], 2 * max_rate))
    axes["gap"].set(title="Time between failures", ylabel="time", ylim=(gap_limits[0] / 2, gap_limits[1] * 2))
    axes["reliability"].set(title="Reliability", ylabel=f"probability of no failure for {mission:g}", ylim=(0, 1.02))
    for name in ("rate", "gap", "reliability"):
        axes[name].set(xlabel="time", xlim=(0, end))
        axes[name].axvline(data.end, color="0.5", linewidth=0.8)
        if axes[name].get_legend_handles_labels()[0]:
            axes[name].legend(fontsize="small")
    return figure


def plot_resilience(
    fits: Ranking[Regression] | Sequence[Regression], forecast: Forecast | None = None, holdout: float = 0.2
) -> Figure:
    """Plot the curve, its deepest drop, each fit, and the best one's held-out prediction and forecast."""
    shown_fits = _select_fits(fits)
    best, data = shown_fits[0], shown_fits[0].data
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot(data.times, data.performance, ".-" if len(data) < 200 else "-", color="black", lw=0.8, label="observed")
    for fit, style in zip(shown_fits, _STYLES, strict=False):
        axes.plot(data.times, fit.fitted, label=f"{fit.label}, AIC {fit.aic:.1f}", **style)
    if held_out := best.held_out(holdout):
        label = "predicted by a fit without these rows"
        axes.plot(data.times[-held_out.predicted.size :], held_out.predicted, "x", color="C0", label=label)
    drop = curve_metrics(data)
    if drop.depth > 0:
        drop_end = data.times[-1] if drop.time_to_recover is None else drop.drop_start + drop.time_to_recover
        axes.axvspan(drop.drop_start, drop_end, color="0.92", label=f"deepest drop, {drop.depth:.3g}")
    _draw_forecast(axes, forecast or best.forecast(), data.times[-1], data.performance[-1], 0)
    axes.set(xlabel="time", ylabel="performance")
    axes.legend(fontsize="small")
    return figure


def check_figure_path(path: PathLike) -> None:
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"the plot's path must end in an image suffix such as .png, .svg or .pdf, got {path}")


def save_figure(figure: Figure, path: PathLike) -> None:
    check_figure_path(path)
    with atomic_path(path) as partial_path:
        figure.savefig(partial_path, dpi=120)


def _select_fits(fits: Ranking | Sequence) -> list:
    if not len(fits):
        raise InputError("fits must be a ranking or a non-empty list of fits to one data set")
    best = fits.best if isinstance(fits, Ranking) else fits[0]
    return [best, *(fit for fit in fits if (fit.label, fit.aic) != (best.label, best.aic))][: len(_STYLES)]


def _sample_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return the index of the last row in each of up to `max_count` groups of equal size."""
    return np.unique(np.linspace(0, row_count, max_count + 1)[1:].round().astype(int).clip(1)) - 1


def _escape_math(label: str) -> str:
    return label.replace("$", r"\$")


def _compute_hazards(fit: Fit, times: np.ndarray, duration: float, forecast: Forecast | None) -> np.ndarray:
    """Return -log R(`duration` | `times`). A model of intervals is NaN past the data, unless `forecast` is its own."""
    if isinstance(fit, TimeFit):
        with np.errstate(divide="ignore"):
            return -np.log(fit.reliability(duration, times))
    knots, means = np.append(0, fit.data.times), np.append(0, fit.fitted)
    if forecast and forecast.model == fit.label:
        knots, means = np.append(knots, forecast.times), np.append(means, means[-1] + forecast.expected)
    return np.interp(times + duration, knots, means, right=math.nan) - np.interp(times, knots, means)


def _draw_cumulative_failures(axes: Axes, fits: list[Fit], forecast: Forecast | None) -> None:
    data = fits[0].data
    indices, failure_count = _sample_indices(len(data), MAX_POINT_COUNT), data.cumulative[-1]
    times = np.append(0, data.times[indices])
    if isinstance(data, FailureCounts):
        axes.plot(times[1:], data.cumulative[indices], ".", color="black", label="observed", zorder=4)
    else:
        observed = np.concatenate([[0], data.cumulative[indices], [failure_count]])
        axes.step(np.append(times, data.end), observed, where="post", color="black", linewidth=1, label="observed")
    end = forecast.times[-1] if forecast else data.end
    for fit, style in zip(fits, _STYLES, strict=False):
        label = _escape_math(textwrap.shorten(fit.label, MAX_LABEL_LENGTH, placeholder=" ...)"))
        label += f", AIC {fit.aic:.1f}" + ", no finite maximum" * (fit.parameters is None)
        if isinstance(fit, TimeFit):
            grid = np.linspace(0, data.end, CURVE_POINT_COUNT)
            axes.plot(grid, fit.mean_value(grid), label=label, **style)
        else:
            axes.plot(times, np.append(0, fit.fitted[indices]), label=label, **style)
    if forecast:
        for fit, style in zip(fits[1:], _STYLES[1:], strict=False):
            if fit.can_forecast and not fit.covariates:
                grid = np.linspace(data.end, end, CURVE_POINT_COUNT)
                axes.plot(grid, failure_count + fit.predict_failures(grid - data.end), **style)
        _draw_forecast(axes, forecast, data.end, failure_count, failure_count)
        max_height = 2.5 * (failure_count + forecast.expected[-1])  # an upper bound may be nearly infinite
        axes.set_ylim(0, min(axes.get_ylim()[1], max_height))
    axes.set(title="Cumulative failures", xlabel="time", ylabel="failures", xlim=(0, end))
    axes.legend(fontsize="small", loc="lower right")


def _draw_observed_rates(rate_axes: Axes, gap_axes: Axes, data: Failures) -> float:
    """Draw the rates of groups of rows, and the times between failures. Return the maximum rate."""
    indices = _sample_indices(len(data), 200 if isinstance(data, FailureCounts) else 15)
    indices = indices[(np.diff(data.times[indices], append=np.inf) > 0) & (data.times[indices] > 0)]
    edges, counts = np.append(0, data.times[indices]), np.diff(data.cumulative[indices], prepend=0)
    rates = counts / np.diff(edges)
    rate_axes.stairs(rates, edges, fill=True, color="0.8", label="observed")
    if rates.size and rates.max() > MAX_LINEAR_RATE_RATIO * (median := np.median(rates)) > 0:
        rate_axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(median)))
    if isinstance(data, FailureCounts):
        times, gaps = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / np.where(counts > 0, counts, np.nan)
    else:
        indices = _sample_indices(len(data), MAX_POINT_COUNT)
        times, gaps = data.times[indices], np.diff(data.times, prepend=0)[indices]
    gap_axes.set_yscale("log")
    gap_axes.plot(times[gaps > 0], gaps[gaps > 0], ".", color="0.4", markersize=4, label="observed")
    return float(rates.max(initial=data.cumulative[-1] / data.end))


def _draw_estimate(axes: Axes, time: float, estimate: Estimate, level: float) -> None:
    errors = np.maximum([[estimate.value - estimate.lower], [estimate.upper - estimate.value]], 0)
    label = f"now, with its {100 * level:g}% interval"
    axes.errorbar(time, estimate.value, errors, fmt="o", color="C0", capsize=4, label=label, zorder=5)


def _draw_forecast(axes: Axes, forecast: Forecast, time: float, value: float, offset: float) -> None:
    times = np.append(time, forecast.times)
    lower, expected, upper = (np.append(value, offset + y) for y in (forecast.lower, forecast.expected, forecast.upper))
    label = f"forecast, with its {100 * forecast.level:g}% prediction interval"
    axes.fill_between(times, lower, upper, color="C0", alpha=0.2, linewidth=0, label=label)
    axes.plot(times, expected, **_STYLES[0])
    axes.axvline(time, color="0.5", linewidth=0.8)


def _draw_trend(axes: Axes, data: Failures) -> None:
    result, indices = trend(data), _sample_indices(len(data), MAX_POINT_COUNT)
    axes.axhspan(-result.threshold, result.threshold, color="0.9")
    axes.plot(data.times[indices], result.running_laplace[indices], color="black")
    axes.set(title=f"Trend: {result.verdict}", xlabel="time", ylabel="Laplace statistic (below the band is growth)")
    mean_axes = axes.twinx()
    mean_axes.plot(data.times[indices], result.running_mean[indices], color="C4", linestyle="--")
    mean_axes.set_ylabel("running mean time per failure", color="C4")
