"""Page's CUSUM test for an increase of a binomial rate.

Each statistic is a log-likelihood ratio against a rate that an undisturbed stream does not exceed. It then reaches a
threshold h at most once in exp(h) independent observations on average, however often it is tested (Lorden, 1971).
"""

import math

import numpy as np
from numpy.typing import NDArray

ODDS_RATIOS = np.array([[3.0], [10.0], [60.0]])  # the alternative hypotheses


def compute_threshold(false_alarms: float, test_count: int) -> float:
    return math.log(len(ODDS_RATIOS) * test_count / false_alarms)


def compute_cusum(hits: NDArray[np.bool_], null_rate: float | NDArray[np.float64]) -> tuple[float, int]:
    """Return the largest log-likelihood ratio for a rate above `null_rate` in a suffix of `hits`, and its start."""
    if not len(hits):
        return 0.0, 0
    ratios = hits * np.log(ODDS_RATIOS) - np.log1p((ODDS_RATIOS - 1) * null_rate)
    suffix_sums = ratios[:, ::-1].cumsum(1).max(0)
    return float(suffix_sums.max()), len(hits) - 1 - int(suffix_sums.argmax())


def estimate_upper_rate(count: float, total: float) -> float:
    """Bound the binomial rate `count / total` by the Beta(0.25, 2.25) posterior mean plus 1.5 standard deviations."""
    mean = (count + 0.25) / (total + 2.5)
    return mean + 1.5 * math.sqrt(mean * (1 - mean) / (total + 3.5))
