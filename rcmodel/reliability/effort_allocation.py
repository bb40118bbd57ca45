"""Allocation of the next interval's testing effort among the covariates that measure it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rcmodel.errors import InputError
from rcmodel.reliability.data import select_covariates
from rcmodel.reliability.fits import Fit
from rcmodel.reliability.model_families import IntervalFit
from rcmodel.reliability.results import Result

MAX_LINEAR_PREDICTOR = 600  # beyond this, further effort changes no prediction


@dataclass(frozen=True)
class Allocation(Result):
    effort: dict[str, float]
    budget: float  # the sum of `effort`
    failures: float  # expected in the next interval
    model: str


def most_failures(fit: Fit, budget: float, caps: Mapping[str, float] | None = None) -> Allocation:
    """Maximize the expected failures with a total effort of at most `budget`, and at most `caps` on each covariate."""
    if not 0 <= budget < math.inf:
        raise InputError(f"budget must be finite and >= 0, got {budget}")
    return _allocate_budget(_check_arguments(fit, caps or {}), caps or {}, budget)


def least_effort(fit: Fit, failures: float, caps: Mapping[str, float] | None = None) -> Allocation:
    """Minimize the total effort that yields `failures` expected failures, with at most `caps` on each covariate."""
    from scipy.optimize import brentq

    if not 0 < failures < math.inf:
        raise InputError(f"failures must be finite and > 0, got {failures}")
    model, limits = _check_arguments(fit, caps or {}), caps or {}
    if failures >= fit.failures_left:
        raise InputError(f"{fit.label} expects only {fit.failures_left:.4g} more failures in all, got {failures:g}")
    max_budget = sum(
        min(limits.get(name, math.inf), MAX_LINEAR_PREDICTOR / coefficient)
        for name, coefficient in model.get_coefficients().items()
        if coefficient > 0
    )
    minimum, maximum = (_allocate_budget(model, limits, budget) for budget in (0, max_budget))
    if maximum.failures < failures * (1 - 1e-9):
        raise InputError(
            f"at most {maximum.failures:.4g} failures are attainable, got {failures:g}; lower it, or raise the caps"
        )
    if not minimum.failures < failures < maximum.failures:
        return minimum if failures <= minimum.failures else maximum

    def compute_log_excess(budget: float) -> float:
        return math.log(max(_allocate_budget(model, limits, budget).failures, 1e-300) / failures)

    return _allocate_budget(model, limits, brentq(compute_log_excess, 0, max_budget, xtol=1e-15 * max_budget))


def _check_arguments(fit: Fit, caps: Mapping[str, float]) -> IntervalFit:
    if not (isinstance(fit, IntervalFit) and fit.covariates):
        raise InputError(f"{fit.label} has no covariates to allocate effort to; fit a model with covariates")
    select_covariates(fit.data.covariates, list(caps))
    if not all(cap >= 0 for cap in caps.values()):
        raise InputError(f"caps must be >= 0, got {dict(caps)}")
    return fit


def _allocate_budget(fit: IntervalFit, caps: Mapping[str, float], budget: float) -> Allocation:
    """The failures increase with the linear predictor, so filling the largest coefficients first is optimal."""
    coefficients = fit.get_coefficients()
    effort = dict.fromkeys(coefficients, 0.0)
    for name in sorted(coefficients, key=lambda name: -coefficients[name]):
        if coefficients[name] > 0:
            effort[name] = float(min(caps.get(name, math.inf), budget))
            budget -= effort[name]
    return Allocation(effort, sum(effort.values()), fit.predict_next_interval(effort), fit.label)
