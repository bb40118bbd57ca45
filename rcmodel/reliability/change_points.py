"""The profile likelihood of the time at which a Poisson rate changes."""

import numpy as np

from rcmodel.reliability.data import FailureCounts, Failures

MIN_SEGMENT_FRACTION = 0.05  # of the duration of failure times, whose likelihood is unbounded as a segment shrinks


class ChangePointProfile:
    """Two constant rates, fitted for each candidate change time. Arrays of two rows are (before, after).

    With `has_change=False` the only candidate is time 0, which gives a single rate.
    """

    def __init__(self, data: Failures, has_change: bool = True) -> None:
        from scipy.special import gammaln, xlogy

        times, counts = _list_candidates(data) if has_change else (np.zeros(1), np.zeros(1))
        self.counts = np.array([counts, data.cumulative[-1] - counts])
        self.durations = np.array([times, data.end - times])
        self.rates = np.divide(self.counts, self.durations, out=np.zeros_like(self.counts), where=self.durations > 0)
        log_likelihoods = xlogy(self.counts, self.rates).sum(axis=0) - data.cumulative[-1]
        self.best_index = int(log_likelihoods.argmax())
        self.deviances = 2 * (log_likelihoods[self.best_index] - log_likelihoods)
        self.log_likelihood = float(log_likelihoods[self.best_index])
        if isinstance(data, FailureCounts):
            self.log_likelihood += float(data.counts @ np.log(data.widths) - gammaln(data.counts + 1).sum())

    def compute_rate_bounds(self, segment_index: int, radius: float) -> tuple[float, float]:
        """Return the range of one segment's rate over the likelihood region, which spans several change times."""
        is_inside = self.deviances < radius**2
        counts, durations = self.counts[segment_index, is_inside], self.durations[segment_index, is_inside]
        lower, upper = compute_poisson_bounds(counts, radius**2 - self.deviances[is_inside])
        return float((lower / durations).min()), float((upper / durations).max())


def compute_poisson_bounds(counts: np.ndarray, deviances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two solutions of 2 (mean - count - count log(mean / count)) = deviance."""
    from scipy.special import lambertw

    argument = -np.exp(-1 - np.minimum(deviances / (2 * np.maximum(counts, 1)), 700))
    lower, upper = (-counts * lambertw(argument, branch).real for branch in (0, -1))
    return np.fmin(lower, counts), np.fmax(upper, counts + deviances / 2)


def _list_candidates(data: Failures) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which the likelihood can have its maximum, and the failure count before each."""
    if isinstance(data, FailureCounts):
        return data.times[:-1], data.cumulative[:-1]
    first, last = MIN_SEGMENT_FRACTION * data.end, (1 - MIN_SEGMENT_FRACTION) * data.end
    times = np.unique(np.append(data.times, [first, last]).clip(first, last))
    counts = [np.searchsorted(data.times, times, "left"), np.searchsorted(data.times, times, "right")]
    return np.tile(times, 2), np.concatenate(counts).astype(float)
