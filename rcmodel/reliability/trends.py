"""The Laplace trend test and the running mean time between failures."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rcmodel.reliability.data import FailureCounts, Failures
from rcmodel.reliability.results import Result, compute_critical_value

MIN_BIN_COUNT = 5  # of failure times; with fewer, a steep trend is indistinguishable from overdispersion


@dataclass(frozen=True, eq=False)
class Trend(Result):
    verdict: Literal["growth", "decay", "no trend"]
    laplace: float  # standard normal at a constant failure rate; negative when the rate decreases
    threshold: float  # the critical value of abs(`laplace`), increased for overdispersion
    running_laplace: np.ndarray  # on the data up to each row
    running_mean: np.ndarray  # the time per failure up to each row


def trend(data: Failures, level: float = 0.95) -> Trend:
    """Test the null hypothesis of a constant failure rate."""
    times, cumulative = data.times, data.cumulative
    with np.errstate(all="ignore"):
        if isinstance(data, FailureCounts):
            counts, ends, widths = data.counts, times / data.end, data.widths / data.end
            midpoints = ends - widths / 2
            variance = (ends**2 - (widths**3).cumsum() / ends) / 12  # of a failure's midpoint, at a constant rate
            running = ((counts * midpoints).cumsum() / cumulative - ends / 2) / np.sqrt(variance / cumulative)
            running[0] = np.nan
            laplace = running[-1]
        else:
            counts = bin_times(times, data.end)
            widths = np.full(counts.size, 1 / counts.size)
            running = ((times.cumsum() - times) / (cumulative - 1) / times - 0.5) * np.sqrt(12 * (cumulative - 1))
            is_censored = data.end > times[-1]
            laplace = (times.mean() / data.end - 0.5) * np.sqrt(12 * len(data)) if is_censored else running[-1]
        # Differences of adjacent rates estimate the dispersion, and are barely affected by a trend.
        squares = np.diff(counts / widths) ** 2 / (1 / widths[1:] + 1 / widths[:-1])
        dispersion = squares.sum() / squares.size / cumulative[-1]
        if not isinstance(data, FailureCounts) and counts.size < MIN_BIN_COUNT:
            dispersion = 1
        running_mean = np.where(cumulative > 0, times / cumulative, np.nan)
    threshold = compute_critical_value(level) * float(np.sqrt(np.fmax(1, dispersion)))
    if abs(laplace) > threshold:
        return Trend("growth" if laplace < 0 else "decay", float(laplace), threshold, running, running_mean)
    return Trend("no trend", float(laplace), threshold, running, running_mean)


def bin_times(times: np.ndarray, end: float) -> np.ndarray:
    """Count `times` in up to 30 equal bins of [0, `end`], with at least five in a bin on average."""
    return np.histogram(np.clip(times, 0, end), max(1, min(times.size // 5, 30)), (0, end))[0]
