"""A constant rate until an onset, and the plateau model after it: a system that is attacked and then adapts."""

import math

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.errors import InputError
from rcmodel.reliability.change_points import ChangePointProfile, compute_poisson_bounds
from rcmodel.reliability.data import FailureCounts, Failures, FailureTimes
from rcmodel.reliability.fits import TimeFit, to_durations
from rcmodel.reliability.model_families import NhppFit
from rcmodel.reliability.model_uncertainty import compute_radii
from rcmodel.reliability.piecewise_rates import CHANGE_TIME_TERM_COUNT
from rcmodel.reliability.profile_likelihood import Function, Point
from rcmodel.reliability.trends import bin_times

ONSET_PLATEAU = "onset-plateau"
PLATEAU_TERM_COUNT = 3


class OnsetPlateauFit(TimeFit):
    """The onset is the best change point up to the highest observed rate. Intervals are conditional on it."""

    def __init__(self, data: Failures, model: str, covariates: tuple[str, ...] = ()) -> None:
        from scipy.special import gammaln, xlogy

        super().__init__(data, model, covariates)
        self.term_count = 1 + CHANGE_TIME_TERM_COUNT + PLATEAU_TERM_COUNT
        self._check_term_count()
        index, self._onset, tail = _split_counts(data) if isinstance(data, FailureCounts) else _split_times(data)
        self._count_before = float(data.cumulative[-1] - tail.cumulative[-1])
        self._rate_before = self._count_before / self._onset
        self._tail_fit = NhppFit(tail, "plateau")
        self.point, self.status = self._tail_fit.point, self._tail_fit.status
        parameters_before = {"rate_before": self._rate_before, "onset": self._onset}
        self.parameters = self._tail_fit.parameters and parameters_before | self._tail_fit.parameters
        log_likelihood = xlogy(self._count_before, self._rate_before) - self._count_before
        if isinstance(data, FailureCounts):
            counts = data.counts[:index]
            log_likelihood += counts @ np.log(data.widths[:index]) - gammaln(counts + 1).sum()
        self.log_likelihood = float(log_likelihood) + self._tail_fit.log_likelihood

    @property
    def explanation(self) -> str | None:
        return self._tail_fit.explanation

    def mean_value(self, t: ArrayLike) -> np.ndarray:
        return self._compute_hazard(self.point, 0, to_durations(t, "t"))

    def intensity(self, t: ArrayLike) -> np.ndarray:
        offsets = to_durations(t, "t") - self._onset
        return np.where(offsets < 0, self._rate_before, self._tail_fit.intensity(np.maximum(offsets, 0)))

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]] | None:
        radius = compute_radii([self], level)[0][1]
        lower, upper = compute_poisson_bounds(np.array(self._count_before), np.array(radius**2))
        intervals = {"rate_before": (float(lower) / self._onset, float(upper) / self._onset), "onset": (math.nan,) * 2}
        tail_intervals = self._tail_fit.intervals(level)
        return tail_intervals and intervals | tail_intervals

    def _compute_hazard(self, point: Point, starts: ArrayLike, durations: ArrayLike) -> np.ndarray:
        offsets = np.subtract(starts, self._onset)
        duration_before = np.clip(-offsets, 0, durations)
        hazard_after = self._tail_fit._compute_hazard(point, np.maximum(offsets, 0), durations - duration_before)
        return self._rate_before * duration_before + hazard_after

    def _compute_bounds(self, function: Function, radius: float) -> tuple[np.ndarray, np.ndarray]:
        return self._tail_fit._compute_bounds(function, radius)


# Each of these returns the index of the first row after the onset, the onset, and the data after it.
def _split_counts(data: FailureCounts) -> tuple[int, float, Failures]:
    peak_index = max(1, int((data.counts / data.widths).argmax()))
    index = min(ChangePointProfile(data.truncate(peak_index + 1)).best_index + 1, len(data) - PLATEAU_TERM_COUNT)
    if not data.counts[index:].any():
        raise InputError(f"{ONSET_PLATEAU} requires a failure after the first interval")
    onset = float(data.times[index - 1])
    return index, onset, FailureCounts(data.counts[index:], data.times[index:] - onset)


def _split_times(data: FailureTimes) -> tuple[int, float, Failures]:
    bin_counts = bin_times(data.times, data.end)
    peak_end = data.end * (bin_counts.argmax() + 1) / bin_counts.size
    profile = ChangePointProfile(FailureTimes(data.times[data.times <= peak_end], peak_end))
    distinct_times = np.unique(data.times[data.times > 0])
    first_time = data.times[min(int(profile.counts[0, profile.best_index]), len(data) - 1)]
    distinct_index = min(int(np.searchsorted(distinct_times, first_time)), distinct_times.size - PLATEAU_TERM_COUNT)
    first_time, second_time = distinct_times[distinct_index : distinct_index + 2]
    index = int(np.searchsorted(data.times, first_time))
    # The plateau model has no likelihood for a failure at its time 0, so the onset precedes it by up to one gap.
    previous_time = data.times[index - 1] if index else 0
    onset = float(max(2 * first_time - second_time, (previous_time + first_time) / 2))
    return index, onset, FailureTimes(data.times[index:] - onset, data.end - onset)
