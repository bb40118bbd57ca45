"""The curves of the compiled model families: NHPP in time, exponential gaps, discrete Cox, and Poisson regression."""

import math
from abc import abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.reliability.data import Columns
from rcmodel.reliability.fits import TimeFit, to_durations
from rcmodel.reliability.likelihood_fit import LikelihoodFit
from rcmodel.reliability.profile_likelihood import Point

MAX_LOG_HAZARD = 10  # exp(-exp(10)) is 0 in double precision
MAX_LOG_MEAN = 600  # sums of a million such means are finite
MAX_INTERVAL_COUNT = 100_000  # a discrete model's rate is held constant beyond this many future intervals


def _to_hazard(log_hazard: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(log_hazard, MAX_LOG_HAZARD))


class NhppFit(LikelihoodFit, TimeFit):
    """A non-homogeneous Poisson process, with a finite or an unbounded mean value function."""

    def mean_value(self, t: ArrayLike) -> np.ndarray:
        return self._compute_hazard(self.point, 0, to_durations(t, "t"))

    def intensity(self, t: ArrayLike) -> np.ndarray:
        instant = 1e-40 * self.data.end  # an interval's hazard is computed without subtraction
        return self._compute_hazard(self.point, to_durations(t, "t"), instant) / instant

    def _compute_hazard(self, point: Point, starts: ArrayLike, durations: ArrayLike) -> np.ndarray:
        likelihood, (theta, log_scale) = self.likelihood, point
        log_hazards = likelihood.compute_log_hazards(theta, starts, durations)
        if likelihood.model.is_persistent:
            return likelihood.failure_count * np.exp(np.minimum(log_scale + log_hazards, MAX_LOG_MEAN))
        remaining = np.exp(log_scale - _to_hazard(likelihood.compute_log_hazards(theta, 0, starts)))
        return likelihood.failure_count * remaining * -np.expm1(-_to_hazard(log_hazards))


class GapFit(LikelihoodFit, TimeFit):
    """Jelinski-Moranda and geometric: the failure rate is a function of the number of failures found."""

    def mean_value(self, t: ArrayLike) -> np.ndarray:
        return self._integrate_rate(self.point, 0, to_durations(t, "t"))

    def intensity(self, t: ArrayLike) -> np.ndarray:
        return self._compute_rate(self.point, self.mean_value(t))

    def _compute_rate(self, point: Point, found_count: ArrayLike) -> np.ndarray:
        n = len(self.data)
        initial_rate = n * np.exp(point.log_scale) / self.data.end
        if self.model == "geometric":
            return initial_rate * np.exp(-np.exp(point.theta[0]) / n * np.asarray(found_count))
        failures_left = self._predict_failures_left(point)
        return initial_rate * np.maximum(n - np.asarray(found_count) + failures_left, 0) / (n + failures_left)

    def _integrate_rate(self, point: Point, found_count: int, t: np.ndarray) -> np.ndarray:
        """Solve m' = rate(m) for the time `t` from m = `found_count`. For Jelinski-Moranda this is the exact mean."""
        n, linear_mean = len(self.data), self._compute_rate(point, found_count) * t
        if self.model == "geometric":
            decay = np.exp(point.theta[0]) / n
            return np.log1p(decay * linear_mean) / decay
        remaining = n - found_count + self._predict_failures_left(point)
        return -remaining * np.expm1(-linear_mean / remaining)

    def _predict_failures_left(self, point: Point) -> float:
        return math.inf if self.model == "geometric" else float(len(self.data) * np.exp(point.theta[0]))

    def _predict_failures(self, point: Point, offsets: np.ndarray, future: Columns) -> np.ndarray:
        return self._integrate_rate(point, len(self.data), offsets)

    def _compute_hazard(self, point: Point, starts: ArrayLike, durations: ArrayLike) -> np.ndarray:
        future_count = self._predict_failures(point, np.maximum(np.subtract(starts, self.data.end), 0), {})
        return self._compute_rate(point, np.searchsorted(self.data.times, starts, "right") + future_count) * durations

    def _predict_failure_times(self, count: int, future: Columns) -> np.ndarray:
        """Return the cumulative sums of the mean gaps."""
        indices = np.arange(count)
        with np.errstate(divide="ignore", over="ignore"):
            gaps = 1 / self._compute_rate(self.point, len(self.data) + indices)
        return np.where(self.failures_left - indices > 1e-6, gaps, math.inf).cumsum()

    def _compute_compensator(self) -> np.ndarray:
        rates = self._compute_rate(self.point, self.data.cumulative - 1)
        return (rates * np.diff(self.data.times, prepend=0)).cumsum()


class IntervalFit(LikelihoodFit):
    """A model of counts with covariates. Future intervals have the length `default_step` and a constant rate each."""

    @abstractmethod
    def _accumulate_means(self, point: Point, start_index: int, widths: np.ndarray, columns: Columns) -> np.ndarray:
        """Return the cumulative expected failures of consecutive intervals; `start_index` is 0 or `len(data)`."""

    @cached_property
    def fitted(self) -> np.ndarray:
        return self._accumulate_means(self.point, 0, np.diff(self.data.times, prepend=0), self._columns)

    def get_coefficients(self) -> dict[str, float]:
        """Return the coefficient of each covariate, which a fit with no finite total also has."""
        self._require_curve()
        coefficients = self.point.theta[self.likelihood.shape_count :] / self.likelihood.spread
        return dict(zip(self.covariates, coefficients.tolist(), strict=True))

    def predict_next_interval(self, covariates: dict[str, float]) -> float:
        """Return the expected failures in the next interval under `covariates`."""
        future = {name: np.array([value]) for name, value in covariates.items()}
        return self._predict_rows(np.array([self.default_step]), future).item()

    def _compute_linear_predictor(self, point: Point, columns: Columns) -> np.ndarray | float:
        if not self.covariates:
            return 0.0
        likelihood, values = self.likelihood, np.column_stack([columns[name] for name in self.covariates])
        return (values - likelihood.center) / likelihood.spread @ point.theta[likelihood.shape_count :]

    def _predict_rows(self, offsets: np.ndarray, future: Columns) -> np.ndarray:
        return self._accumulate_means(self.point, len(self.data), np.diff(offsets, prepend=0), future)

    def _predict_failures(self, point: Point, offsets: np.ndarray, future: Columns) -> np.ndarray:
        positions = offsets / self.default_step
        count = math.ceil(np.clip(positions.max(initial=0), 1, MAX_INTERVAL_COUNT))
        columns = {name: future[name].take(np.arange(count), mode="clip") for name in self.covariates}
        means = np.append(0, self._accumulate_means(point, len(self.data), np.full(count, self.default_step), columns))
        extrapolation = np.maximum(positions - count, 0) * (means[-1] - means[-2])
        return np.interp(positions, np.arange(count + 1), means) + extrapolation


class CoxFit(IntervalFit):
    """A discrete Cox NHPP. Its hazard depends on the index of an interval, not on its length."""

    def _accumulate_means(self, point: Point, start_index: int, widths: np.ndarray, columns: Columns) -> np.ndarray:
        log_hazards = self.likelihood.compute_log_hazards(point.theta, start_index + np.arange(widths.size), 1)
        hazards = _to_hazard(log_hazards + self._compute_linear_predictor(point, columns))
        remaining = self._predict_failures_left(point) + (0 if start_index else self.likelihood.failure_count)
        return remaining * -np.expm1(-hazards.cumsum())


class PoissonRegressionFit(IntervalFit):
    """A constant baseline rate, multiplied by exp(beta x)."""

    def _accumulate_means(self, point: Point, start_index: int, widths: np.ndarray, columns: Columns) -> np.ndarray:
        log_rates = np.minimum(point.log_scale + self._compute_linear_predictor(point, columns), MAX_LOG_MEAN)
        return self.likelihood.failure_count * (np.exp(log_rates) * widths / self.data.end).cumsum()
