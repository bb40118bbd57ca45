"""Everything that `rcmodel reliability` computes: the ranking, and one answer to each question."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.io.json_conversion import convert_to_json
from rcmodel.io.tables import read_sheet_names
from rcmodel.reliability.data import Covariates, FailureCounts, Failures
from rcmodel.reliability.effort_allocation import Allocation, least_effort, most_failures
from rcmodel.reliability.fits import Fit
from rcmodel.reliability.model_families import CoxFit
from rcmodel.reliability.readers import read_failures
from rcmodel.reliability.results import Estimate, Forecast, Ranking, count_training_rows
from rcmodel.reliability.selection import (
    FAMILIES,
    detect_growth,
    fit_all,
    load_failures,
    select_best_fit,
    takes_covariates,
)
from rcmodel.reliability.trends import Trend, trend

NEXT_FAILURE_COUNT = 5
DEFAULT_TARGET = 0.9


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answers of one fit. The intervals include the fit's competitors."""

    fit: Fit
    forecast: Forecast
    shows_growth: bool
    failures_left: Estimate | None  # None without growth or a finite total
    intensity: Estimate
    next_failures: np.ndarray  # times from the end of the data
    reliability: Estimate | None  # None without a mission
    time_to_target: float | None  # None without a mission or without growth

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = {"forecast": self.forecast, "fitted": self.fit.fitted}
        values |= {"shows_growth": self.shows_growth, "next_failures": self.next_failures}
        estimates = {"failures_left": self.failures_left, "intensity": self.intensity}
        if self.reliability:
            estimates["reliability"], values["time_to_target"] = self.reliability, self.time_to_target
        for name, estimate in estimates.items():
            values[name] = estimate.value if estimate else None
            values[f"{name}_interval"] = (estimate.lower, estimate.upper) if estimate else None
        return convert_to_json(values)


@dataclass(frozen=True, eq=False)
class FailureAnalysis:
    """The result of `analyze_failures`."""

    data: Failures
    trend: Trend
    ranking: Ranking[Fit]
    prediction: Prediction | None  # None if no fit can forecast
    model_predictions: list[Prediction]  # one for each model that was named, each assuming that it is the true model
    allocations: dict[str, Allocation]  # "most_failures" and "least_effort", if requested
    holdout: float
    level: float
    future: Covariates | None
    mission: float | None
    target: float

    @property
    def notes(self) -> list[str]:
        data = self.data
        if isinstance(data, FailureCounts) and data.is_uneven and any(isinstance(fit, CoxFit) for fit in self.ranking):
            return [*data.notes, "the intervals differ in length, which Cox models ignore"]
        return data.notes

    def to_json(self) -> dict[str, Any]:
        report, best = self.ranking.to_json(self.holdout), self.ranking.best
        predictions = {prediction.fit.label: prediction for prediction in self.model_predictions}
        for fit, row in zip(self.ranking, report["fits"], strict=True):
            row |= predictions[fit.label].to_json() if fit.label in predictions else {}
        details: dict[str, Any] = {"model": best.model, "covariates": best.covariates}
        details["intervals"] = best.intervals(self.level)
        details |= (self.prediction.to_json() if self.prediction else {}) | self.allocations
        return report | convert_to_json({"trend": self.trend, "best": details})


def analyze_failures(
    data: Any,
    models: Sequence[str] | None = None,
    *,
    search: bool = False,
    holdout: float = 0.2,
    level: float = 0.95,
    steps: int | None = None,
    step: float | None = None,
    future: Covariates | None = None,
    mission: float | None = None,
    target: float = DEFAULT_TARGET,
    budget: float | None = None,
    failures: float | None = None,
    caps: Mapping[str, float] | None = None,
) -> FailureAnalysis:
    """Rank `models` on FailureTimes, FailureCounts, a DataFrame or a file, and answer as `rcmodel reliability` does.

    Without `search`, the covariates that `data` has are all used. With `search`, they enter the prediction only if
    `future` gives their values; otherwise their variation is noise, and the prediction is the one without them.
    """
    data = load_failures(data, None if search else ())
    count_training_rows(len(data), holdout)  # validates `holdout` before any output
    if future is not None and not data.covariates:
        raise InputError("--future gives covariates, but none is fitted; name them with --covariates")
    if data.covariates and models and not any(map(takes_covariates, models)):
        raise InputError("only Cox models and poisson-regression take covariates; add one with --model")
    uses_all_covariates = bool(data.covariates) and not search
    default_models = list(filter(takes_covariates, FAMILIES)) if uses_all_covariates else None
    ranking = fit_all(data, models or default_models, search=search)

    def predict(fit: Fit) -> Prediction:
        return _predict(fit, steps, step, future, mission, target, level)

    forecast_fit, candidates = ranking.best, ranking.fits
    if search and future is None:
        candidates = [fit for fit in ranking if not fit.covariates]
        forecast_fit = select_best_fit(candidates)
    model_fits = (select_best_fit(fits) for fits in _group_by_model(candidates)) if models else ()
    allocations = {}
    if budget is not None or failures is not None:
        if not (effort_fits := [fit for fit in ranking if fit.covariates]):
            raise InputError("--budget and --failures need --covariates that measure effort")
        if budget is not None:
            allocations["most_failures"] = most_failures(select_best_fit(effort_fits), budget, caps)
        if failures is not None:
            allocations["least_effort"] = least_effort(select_best_fit(effort_fits), failures, caps)
    return FailureAnalysis(
        data,
        trend(data, level),
        ranking,
        predict(forecast_fit) if forecast_fit.can_forecast else None,
        [predict(fit.with_competitors(())) for fit in model_fits if fit.can_forecast],
        allocations,
        holdout,
        level,
        future,
        mission,
        target,
    )


def analyze_workbook(
    path: PathLike, read_options: Mapping[str, Any] | None = None, **options: Any
) -> dict[str, FailureAnalysis | InputError]:
    """Map each sheet of a workbook to its analysis, or to its error.

    `read_options` are keyword arguments of `read_failures`, and `options` those of `analyze_failures`.
    """
    if not (sheets := read_sheet_names(path)):
        raise InputError(f"{path} is not an .xlsx workbook, so it has no sheets")
    read_options = {"covariates": None if options.get("search") else (), **(read_options or {})}
    results: dict[str, FailureAnalysis | InputError] = {}
    for sheet in sheets:
        try:
            results[sheet] = analyze_failures(read_failures(path, sheet, **read_options), **options)
        except InputError as error:
            results[sheet] = error
    return results


def _group_by_model(fits: Sequence[Fit]) -> list[list[Fit]]:
    return [[fit for fit in fits if fit.model == model] for model in dict.fromkeys(fit.model for fit in fits)]


def _predict(
    fit: Fit,
    steps: int | None,
    step: float | None,
    future: Covariates | None,
    mission: float | None,
    target: float,
    level: float,
) -> Prediction:
    forecast, shows_growth = fit.forecast(steps, step=step, covariates=future, level=level), detect_growth(fit)
    reliability = time_to_target = None
    if mission is not None:
        reliability = fit.estimate_reliability(mission, covariates=future, level=level)
        time_to_target = fit.time_to_reliability(target, mission, covariates=future)
    return Prediction(
        fit,
        forecast,
        shows_growth,
        fit.estimate_failures_left(level) if shows_growth and fit.failures_left < math.inf else None,
        fit.estimate_intensity(covariates=future, level=level),
        fit.time_to_failures(NEXT_FAILURE_COUNT, covariates=future),
        reliability,
        time_to_target if shows_growth else None,
    )
