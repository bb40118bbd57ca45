"""Poisson processes with a constant rate, or with one change point. Their maxima have closed forms."""

import math

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.reliability.change_points import ChangePointProfile
from rcmodel.reliability.data import Failures
from rcmodel.reliability.fits import TimeFit, to_durations
from rcmodel.reliability.model_uncertainty import compute_radii
from rcmodel.reliability.profile_likelihood import Function, Point
from rcmodel.reliability.results import compute_critical_value

CONSTANT_RATE, CHANGE_POINT = "constant-rate", "change-point"
# A change time is the best of many candidates. With one term in the AIC, it would be selected on many data that have
# no change; with three, a short run of clean intervals before a level rate is often taken for a rising rate.
CHANGE_TIME_TERM_COUNT = 2


class PiecewiseRateFit(TimeFit):
    """The rate changes once; a constant rate is the case of a change at time 0.

    `point.theta` is (change time, rate before it), and `point.log_scale` is the log of the rate after it.
    """

    def __init__(self, data: Failures, model: str, covariates: tuple[str, ...] = ()) -> None:
        super().__init__(data, model, covariates)
        self.term_count = 2 + CHANGE_TIME_TERM_COUNT if model == CHANGE_POINT else 1
        self._check_term_count()
        self._profile = profile = ChangePointProfile(data, has_change=model == CHANGE_POINT)
        self.log_likelihood = profile.log_likelihood
        before, after = profile.rates[:, profile.best_index].tolist()
        change_time = float(profile.durations[0, profile.best_index])
        self.parameters = self._name_values(before, after, change_time)
        self.status = "interior" if all(self.parameters.values()) else "boundary"
        self.point = _create_point(change_time, before, after)

    @property
    def explanation(self) -> str | None:
        return None if self.status == "interior" else "The maximum is at the boundary where one of the rates is 0."

    def mean_value(self, t: ArrayLike) -> np.ndarray:
        return self._compute_hazard(self.point, 0, to_durations(t, "t"))

    def intensity(self, t: ArrayLike) -> np.ndarray:
        (change_time, rate_before), log_rate = self.point
        return np.where(to_durations(t, "t") < change_time, rate_before, math.exp(log_rate))

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        radius = compute_radii([self], level)[0][1]
        # The likelihood ratio of a change point is not chi-squared: its distribution function is (1 - e^(-x/2))^2.
        max_deviance = -2 * math.log(1 - math.sqrt(level)) * (radius / compute_critical_value(level)) ** 2
        times = self._profile.durations[0, self._profile.deviances <= max_deviance]
        before = self._profile.compute_rate_bounds(0, radius) if self.model == CHANGE_POINT else (0.0, 0.0)
        after = self._profile.compute_rate_bounds(1, radius)
        return self._name_values(before, after, (float(times.min()), float(times.max())))

    def _name_values[Value](self, before: Value, after: Value, change_time: Value) -> dict[str, Value]:
        if self.model != CHANGE_POINT:
            return {"rate": after}
        return {"rate_before": before, "rate_after": after, "change_time": change_time}

    def _compute_hazard(self, point: Point, starts: ArrayLike, durations: ArrayLike) -> np.ndarray:
        (change_time, rate_before), log_rate = point
        duration_before = np.clip(change_time - np.asarray(starts), 0, durations)
        return rate_before * duration_before + math.exp(log_rate) * (durations - duration_before)

    def _compute_bounds(self, function: Function, radius: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = (function(_create_point(0, 0, rate)) for rate in self._profile.compute_rate_bounds(1, radius))
        return lower, upper


def _create_point(change_time: float, rate_before: float, rate_after: float) -> Point:
    return Point(np.array([change_time, rate_before]), math.log(rate_after) if rate_after else -math.inf)
