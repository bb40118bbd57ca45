"""The text that `rcmodel reliability` prints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple

from rcmodel.errors import InputError
from rcmodel.reliability.data import FailureCounts
from rcmodel.reliability.failure_analysis import FailureAnalysis, Prediction
from rcmodel.reliability.formatting import (
    MAX_PRINTED_ROWS,
    Block,
    Table,
    format_forecast,
    format_number,
    format_parameters,
    format_ranking,
)
from rcmodel.reliability.model_uncertainty import estimate_dispersion, sort_by_qaic
from rcmodel.reliability.results import Estimate, compute_critical_value
from rcmodel.reliability.selection import ignores_time


def format_analysis(analysis: FailureAnalysis) -> Iterator[Block]:
    data, trend, ranking, level = analysis.data, analysis.trend, analysis.ranking, analysis.level
    intervals = f" in {len(data)} intervals" if isinstance(data, FailureCounts) else ""
    yield f"{data.cumulative[-1]:.0f} failures{intervals}, up to time {format_number(data.end)}."
    adjustment = " after allowing for overdispersion" * (trend.threshold > compute_critical_value(level))
    yield (
        f"Trend: {trend.verdict}. The Laplace statistic is {format_number(trend.laplace)} (significant beyond "
        f"{trend.threshold:.3g}{adjustment}). The running mean time per failure goes from "
        f"{trend.running_mean[(len(data) - 1) // 2]:.4g} at the middle row to {trend.running_mean[-1]:.4g}.\n"
    )
    yield from format_ranking(ranking.to_json(analysis.holdout), ["model", "covariates", "status"])
    ranks_by_explanation: dict[str, list[str]] = {}
    for rank, fit in enumerate(ranking.fits[:MAX_PRINTED_ROWS], 1):
        if fit.explanation:
            ranks_by_explanation.setdefault(fit.explanation, []).append(str(rank))
    yield from (f"Rank {', '.join(ranks)}: {explanation}" for explanation, ranks in ranks_by_explanation.items())
    best = ranking.best
    if best.parameters and (bounds := best.intervals(level)):
        yield f"\nParameters of {best.label}:"
        yield format_parameters(best.parameters, bounds, level)
    for name, allocation in analysis.allocations.items():
        effort = ", ".join(f"{covariate} {format_number(value)}" for covariate, value in allocation.effort.items())
        yield (
            f"{name.replace('_', ' ').capitalize()}: {effort} gives {format_number(allocation.failures)} expected "
            f"failures in the next interval, by {allocation.model}."
        )
    if analysis.prediction:
        yield from _format_selection(analysis, analysis.prediction)
        yield from _format_prediction(analysis, analysis.prediction)
    if len(analysis.model_predictions) > 1:
        yield "\nEach model's own forecast, which assumes that it is the true model:"
        rows = [_format_summary(prediction) for prediction in analysis.model_predictions]
        yield _create_table(rows)


def format_workbook(results: Mapping[str, FailureAnalysis | InputError]) -> Iterator[Block]:
    """Yield one row for each sheet that was analyzed."""
    rows = [
        {"sheet": sheet, "failures": f"{analysis.data.cumulative[-1]:.0f}", "trend": analysis.trend.verdict}
        | (_format_summary(analysis.prediction) if analysis.prediction else {"model": "none can forecast"})
        for sheet, analysis in results.items()
        if isinstance(analysis, FailureAnalysis)
    ]
    if rows:
        yield _create_table(rows)


def _format_selection(analysis: FailureAnalysis, prediction: Prediction) -> Iterator[str]:
    """Name the model of the forecast, with each reason why it is not the first of the ranking."""
    fit, fits, alternatives = prediction.fit, analysis.ranking.fits, prediction.forecast.alternatives
    rank = 1 + [other.label for other in fits].index(fit.label)
    yield f"\nForecast by {fit.label} (rank {rank}){', in its limit of an unbounded total' * fit.is_unbounded}."
    if fit.covariates and analysis.future is None:
        yield "The covariates are held at their recent means; --future gives other values."
    elif not fit.covariates and analysis.future is None and analysis.data.covariates:
        yield "It uses no covariates, since their future values are unknown; --future gives them."
    if not ignores_time(fit) and any(map(ignores_time, fits[:rank])):
        yield "Cox models without covariates do not forecast here, since they ignore the lengths of the intervals."
    candidates = [fit, *fit.competitors]
    if (dispersion := estimate_dispersion(candidates)).is_significant:
        yield (
            f"The variance of the failures is {dispersion.value:.3g} times that of a Poisson process, so models are "
            "compared by quasi-AIC, and the intervals are widened."
        )
    if (first := sort_by_qaic(candidates)[0]) is not fit:
        yield f"{first.label} scores better, but assumes that the failures run out, which the data do not show."
    if alternatives:
        yield f"The intervals include the other models that the data do not reject: {', '.join(alternatives)}."
    elif not fit.competitors:
        yield "The intervals assume that this model is the true one."


def _format_prediction(analysis: FailureAnalysis, prediction: Prediction) -> Iterator[Block]:
    interval_name = f"{100 * analysis.level:g}% interval "
    if prediction.shows_growth and analysis.trend.verdict != "growth":
        yield "The failure rate has decreased significantly since its peak, which counts as reliability growth."
    if prediction.failures_left:
        yield f"Failures left: {_format_estimate(prediction.failures_left, interval_name)}."
    elif prediction.shows_growth:
        yield "Failures left: no finite number, since this model has no finite total."
    else:
        yield "Failures left: not estimated, since the data show no significant reliability growth."
    yield f"Failure intensity now: {_format_estimate(prediction.intensity, interval_name)}."
    times = (format_number(time) if time < math.inf else "not expected" for time in prediction.next_failures)
    yield f"Time from now to the next failures: {', '.join(times)}."
    if prediction.reliability:
        reliability = _format_estimate(prediction.reliability, interval_name)
        yield f"Probability of no failure for {format_number(analysis.mission)}: {reliability}."
        yield f"Further test time to reach {analysis.target:g}: {_format_time_to_target(prediction)}."
    yield ""
    yield format_forecast(prediction.forecast, "further failures")


def _format_summary(prediction: Prediction) -> dict[str, str]:
    forecast = prediction.forecast
    row = {
        "model": forecast.model,
        "by time": format_number(forecast.times[-1]),
        "further failures": _format_estimate(Estimate(forecast.expected[-1], forecast.lower[-1], forecast.upper[-1])),
        "failures left": _format_estimate(prediction.failures_left) if prediction.failures_left else "-",
        "intensity": _format_estimate(prediction.intensity),
    }
    if prediction.reliability:
        row["reliability"] = _format_estimate(prediction.reliability)
        row["time to target"] = _format_time_to_target(prediction)
    return row


def _format_estimate(estimate: Estimate, interval_name: str = "") -> str:
    scale = estimate.upper if estimate.upper < math.inf else 1
    numbers = (x if x > 1e-9 * scale else 0 for x in astuple(estimate))  # smaller ones are the optimizer's tolerance
    value, lower, upper = (format_number(x, digit_count=4) for x in numbers)
    return f"{value} ({interval_name}{lower} {'or more' if estimate.upper == math.inf else f'to {upper}'})"


def _format_time_to_target(prediction: Prediction) -> str:
    time = prediction.time_to_target
    return "never reached" if time == math.inf else format_number(time, "not estimated without growth", 4)


def _create_table(rows: list[dict[str, str]]) -> Table:
    header = list(dict.fromkeys(name for row in rows for name in row))
    return header, [[row.get(name, "") for name in header] for row in rows]
