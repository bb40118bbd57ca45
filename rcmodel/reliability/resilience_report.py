"""The text that `rcmodel resilience` prints."""

from collections.abc import Iterator

from rcmodel.reliability.formatting import Block, format_forecast, format_number, format_parameters, format_ranking
from rcmodel.reliability.resilience_analysis import ResilienceAnalysis


def format_resilience(analysis: ResilienceAnalysis) -> Iterator[Block]:
    ranking, metrics, level = analysis.ranking, analysis.metrics, analysis.forecast.level
    best = ranking.best
    area, mean = format_number(metrics.area), format_number(metrics.mean)
    yield f"{len(best.data)} rows. Area under the curve {area}, a mean of {mean}."
    if metrics.depth > 0:
        yield (
            f"Deepest drop: {format_number(metrics.depth)}, from {format_number(metrics.baseline)} at time "
            f"{format_number(metrics.drop_start)} to time {format_number(metrics.lowest_at)}. "
            f"Time to recover: {format_number(metrics.time_to_recover, 'not within the data')}."
        )
    else:
        yield "The performance never drops."
    yield ""
    yield from format_ranking(ranking.to_json(analysis.holdout), ["model", "covariates"])
    yield from (f"{fit.model}: {note}" for fit in ranking for note in fit.notes)
    yield f"\nChange in performance per row, by {best.label}:"
    yield format_parameters(best.parameters, best.intervals(level), level)
    uses_recent_means = bool(best.covariates) and not analysis.has_future
    yield f"\nForecast by {best.label}{', with the covariates at their recent means' * uses_recent_means}:"
    yield format_forecast(analysis.forecast, "performance")
