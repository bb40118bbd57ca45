"""The report's figures, as SVG data URIs. They contain no user text, which matplotlib could parse as mathematics."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from rcmodel.assessment.measurements.corruption_sweep import CorruptionResult
from rcmodel.assessment.measurements.forecasts import Forecasts
from rcmodel.assessment.measurements.reliability_study import FailureRecord
from rcmodel.assessment.results.limits import LimitResult
from rcmodel.assessment.scenarios.summary import ScenarioResult
from rcmodel.assessment.scenarios.trial import RECOVERED_FRACTION, Trial

BLUE, TEAL, GREY, RED, AMBER, INK = "#1f5fbf", "#12897b", "#7d8694", "#c8372d", "#b26a00", "#1b2330"
MARKERS_BY_RUNG = {1: "s", 2: "D", 3: "^", 4: "v"}  # every other event is a dot


def plot_corruption(corruption: CorruptionResult, limits: list[LimitResult]) -> str:
    """Accuracy and silent errors against severity, with their 95% intervals and their limits."""
    figure, axes = _create_axes("severity", (4.0, 2.2))
    severities = [row.severity for row in corruption.severities]
    thresholds = {limit.name: limit.threshold for limit in limits if limit.scenario is None}
    thresholds = thresholds or {"min_accuracy": RECOVERED_FRACTION * corruption.severities[0].accuracy.value}
    for name, limit_name, colour, style in (
        ("accuracy", "min_accuracy", BLUE, "o-"),
        ("silent_error", "max_silent_error", RED, "x--"),
    ):
        estimates = [getattr(row, name) for row in corruption.severities]
        low, value, high = np.transpose([(item.low, item.value, item.high) for item in estimates])
        axes.fill_between(severities, low, high, color=colour, alpha=0.14, lw=0)
        axes.plot(severities, value, style, color=colour, lw=1.8, ms=4, clip_on=False)
        if limit_name in thresholds:
            axes.axhline(thresholds[limit_name], color=colour, lw=1, ls=":")
    axes.set(xlim=(0, severities[-1]), ylim=(0, 1.05), xticks=severities, yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _encode_figure(figure)


def plot_recovery(scenario: ScenarioResult) -> str:
    """Means over the trials, with the range of the accuracy and a marker for each event."""
    figure, axes = _create_axes("iteration", (4.0, 2.45))
    trials = scenario.trials
    times = np.unique(np.concatenate([_get_distinct_times(trial) for trial in trials]))

    def interpolate_curves(curves: list[Any]) -> np.ndarray:
        return np.array(
            [np.interp(times, _get_distinct_times(t), curve) for t, curve in zip(trials, curves, strict=True)]
        )

    for start, stop in zip(trials[0].starts, trials[0].stops, strict=True):
        axes.axvspan(trials[0].iterations[start], trials[0].iterations[stop - 1], color=GREY, alpha=0.09, lw=0)
    axes.axhline(RECOVERED_FRACTION * scenario.levels[0].baseline_accuracy.value, color=BLUE, lw=1, ls=":")
    axes.plot(times, interpolate_curves([t.silent_error for t in trials]).mean(0), color=RED, lw=1.4, ls="--")
    accuracy, *group_accuracies = (
        interpolate_curves([np.array(trial.accuracy)[:, level] for trial in trials])
        for level in range(len(scenario.levels))
    )
    for curves in group_accuracies:
        axes.plot(times, curves.mean(0), color=TEAL, lw=1.2)
    axes.fill_between(times, accuracy.min(0), accuracy.max(0), color=BLUE, alpha=0.16, lw=0)
    axes.plot(times, accuracy.mean(0), color=BLUE, lw=2.2, solid_joinstyle="round")
    events = {(_get_marker(event), event["iteration"]) for trial in trials for event in trial.events}
    for marker in ("o", "x", *MARKERS_BY_RUNG.values()):
        iterations = sorted(iteration for shape, iteration in events if shape == marker)
        height, size = (1.06, 4) if marker in "ox" else (1.14, 5.5)
        axes.plot(iterations, [height] * len(iterations), marker, color=AMBER, ms=size, clip_on=False)
    axes.set(xlim=(0, times[-1]), ylim=(0, 1.18), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _encode_figure(figure)


def plot_failures(record: FailureRecord, forecasts: Forecasts | None) -> str:
    figure, axes = _create_axes("images scored under attack", (5.0, 2.7))
    ends, totals = record.attacked_ends, np.cumsum(record.attacked_counts)
    axes.plot(ends, totals, "o", color=INK, ms=3.5, label="observed", zorder=3, clip_on=False)
    if forecasts and (forecast := forecasts.forecast):
        times = [ends[-1], *forecast["times"]]
        lower, expected, upper = (
            totals[-1] + np.array([0, *forecast[name]], float) for name in ("lower", "expected", "upper")
        )
        upper = np.fmin(upper, totals[-1] + np.array(times) - times[0])  # an image fails at most once
        axes.plot([0, *ends], [0, *forecasts.fitted], color=BLUE, lw=1.8, label="model")
        axes.plot(times, expected, color=BLUE, lw=1.8, ls="--", label="forecast")
        axes.fill_between(times, lower, upper, color=BLUE, alpha=0.16, lw=0, label="95% interval")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _add_legend(axes, "upper left")
    return _encode_figure(figure)


def plot_interval_accuracy(record: FailureRecord, forecasts: Forecasts | None) -> str:
    figure, axes = _create_axes("images scored", (5.0, 2.7))
    axes.plot(record.ends, record.accuracy, "o", color=INK, ms=3.5, label="observed", zorder=3)
    if forecasts and forecasts.regression_curve:
        axes.plot(record.ends, forecasts.regression_curve, color=BLUE, lw=1.8, label="best regression")
    if forecasts and (predictions := forecasts.held_out_predictions):
        axes.plot(record.ends[-len(predictions) :], predictions, "x", color=AMBER, label="held out, predicted")
    axes.set(xlim=(0, None), ylim=(0, 1.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes, "lower left")
    return _encode_figure(figure)


def _add_legend(axes: Axes, location: Any) -> None:
    if len(axes.lines) > 1:  # a lone marker would look like a data point
        axes.legend(frameon=False, fontsize=9, loc=location)


def _get_marker(event: dict[str, Any]) -> str:
    return "x" if event["kind"] == "dropped" else MARKERS_BY_RUNG.get(event["rung"], "o")


def _get_distinct_times(trial: Trial) -> np.ndarray:
    """Offset the second of two scores at one iteration, since interpolation needs increasing times."""
    times = np.array(trial.iterations, float)
    return times + 1e-6 * (np.diff(times, prepend=-1) == 0)


def _create_axes(label: str, inches: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=inches)
    axes = figure.add_axes((0.55 / inches[0], 0.45 / inches[1], 1 - 0.78 / inches[0], 1 - 0.5 / inches[1]))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.grid(axis="y", color="#e4e7ec", lw=0.8)
    axes.set_axisbelow(True)
    axes.tick_params(colors="#4b5565", labelsize=9.5, length=0, pad=4)
    axes.set_xlabel(label, color="#4b5565", fontsize=9.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure, axes


def _encode_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "rcmodel"}):  # otherwise its element ids are random
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
