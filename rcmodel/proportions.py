"""95% confidence intervals in which the independent unit is a group of near-duplicate images, or a trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import scipy  # which loads its submodules on first use, so that `predict` does not wait for them
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
# Discordant groups added to the variance of a paired estimate, z² / 2 in each direction as in Agresti and Coull's
# interval. Without them, two results that agree on every image would get an interval of zero width.
PSEUDO_GROUP_COUNT = 2


@dataclass(frozen=True)
class Estimate:
    """`value` with its 95% interval, from `count` observations in `group_count` independent groups."""

    value: float
    low: float
    high: float
    count: int
    group_count: int


def estimate_proportion(values: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return the mean of `values`, each in [0, 1]. `groups` has one id per value; NaN values are ignored.

    The interval is Clopper and Pearson's at the effective sample size (Korn and Graubard, 1998). With no `groups` and
    binary `values` it is the exact binomial interval.
    """
    observed = np.asarray(values, dtype=float)
    is_present = ~np.isnan(observed)
    indices = _index_groups(groups, is_present)
    observed = observed[is_present]
    mean, sizes = float(observed.mean()), np.bincount(indices)
    # One fully correlated pseudo-group keeps the design effect defined, and conservative, when errors are rare.
    typical_size = _compute_typical_size(sizes)
    clustered = np.square(np.bincount(indices, observed - mean)).sum() + typical_size**2
    design_effect = max(1.0, clustered / (len(observed) * mean * (1 - mean) + typical_size))
    if len(sizes) < len(observed):
        design_effect *= (_get_t_quantile(len(sizes) - 1) / _get_t_quantile(len(observed) - 1)) ** 2
    effective_count = max(1.0, len(observed) / design_effect)
    return Estimate(mean, *_compute_binomial_bounds(mean, effective_count), len(observed), len(sizes))


def estimate_weighted_proportion(values: ArrayLike, weights: ArrayLike) -> Estimate:
    """Return the weighted mean of independent `values` in [0, 1], with an interval at Kish's effective sample size."""
    observed, factors = np.asarray(values, dtype=float), np.asarray(weights, dtype=float)
    mean = float(np.average(observed, weights=factors))
    bounds = _compute_binomial_bounds(mean, compute_effective_count(factors))
    return Estimate(mean, *bounds, len(observed), len(observed))


def combine_strata(estimates: Sequence[Estimate], fractions: Sequence[float]) -> Estimate:
    """Return the mean of independent `estimates` of strata that make up these `fractions` of a population.

    The margins on each side add in quadrature (Zou and Donner's method of variance estimates recovery).
    """
    low, value, high = np.transpose([(item.low, item.value, item.high) for item in estimates]) * fractions
    below, above, total = math.hypot(*(value - low)), math.hypot(*(high - value)), float(value.sum())
    counts = sum(item.count for item in estimates), sum(item.group_count for item in estimates)
    return Estimate(total, max(0.0, total - below), min(1.0, total + above), *counts)


def estimate_difference(first: ArrayLike, second: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return `mean(first) - mean(second)` for paired values in [0, 1]. NaN marks an image that one side lacks."""
    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    value = float(np.nanmean(first) - np.nanmean(second))
    margin, *counts = _compute_paired_margin(first, second, 1.0, groups)
    return Estimate(value, max(-1.0, value - margin), min(1.0, value + margin), *counts)


def estimate_ratio(numerator: ArrayLike, denominator: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return `mean(numerator) / mean(denominator)` for paired values in [0, 1], or 0 if the denominator is 0."""
    numerator, denominator = np.asarray(numerator, dtype=float), np.asarray(denominator, dtype=float)
    scale = float(np.nanmean(denominator))
    value = float(np.nanmean(numerator)) / scale if scale else 0.0
    margin, count, group_count = _compute_paired_margin(numerator, denominator, value, groups)
    margin /= max(scale, 1 / count)
    return Estimate(value, max(0.0, value - margin), value + margin, count, group_count)


def add_trial_error(estimate: Estimate, trial_values: Sequence[float], is_bimodal: bool = False) -> Estimate:
    """Widen `estimate` by the uncertainty of the mean of `trial_values`; the two margins add in quadrature.

    The margin is Student's, which one trial does not have. If `is_bimodal`, a trial is either unharmed or destroyed,
    so that a few identical trials say little, and the margin is binomial.
    """
    if is_bimodal:
        binomial = estimate_proportion(np.clip(trial_values, 0, 1))
        below, above = binomial.value - binomial.low, binomial.high - binomial.value
    elif len(trial_values) > 1:
        standard_error = np.std(trial_values, ddof=1) / math.sqrt(len(trial_values))
        below = above = _get_t_quantile(len(trial_values) - 1) * float(standard_error)
    else:
        return estimate
    low = estimate.value - math.hypot(estimate.value - estimate.low, below)
    return replace(estimate, low=low, high=estimate.value + math.hypot(estimate.high - estimate.value, above))


def clip_interval(estimate: Estimate, low: float = 0.0, high: float = math.inf) -> Estimate:
    """Restrict the interval to the range that the quantity can take."""
    return replace(estimate, low=max(low, estimate.low), high=min(high, estimate.high))


def compute_paired_p_value(first: ArrayLike, second: ArrayLike, groups: ArrayLike | None = None) -> float:
    """Return the two-sided p-value for equal means of paired values.

    The test flips the sign of whole groups. If all nonzero group differences have one size, it is McNemar's exact test.
    """
    differences = np.asarray(first, dtype=float) - np.asarray(second, dtype=float)
    totals = np.bincount(_index_groups(groups, np.ones(len(differences), dtype=bool)), differences).round(9)
    totals = totals[totals != 0]
    if len(totals) < 2:
        return 1.0
    if np.ptp(np.abs(totals)) == 0:
        return float(scipy.stats.binomtest(int((totals > 0).sum()), len(totals)).pvalue)
    options = {"permutation_type": "samples", "batch": 500, "random_state": 0}
    return float(scipy.stats.permutation_test((totals,), np.sum, **options).pvalue)


def compute_effective_count(weights: ArrayLike) -> float:
    """Return Kish's effective sample size of observations with these `weights`."""
    factors = np.asarray(weights, dtype=float)
    return float(factors.sum()) / _compute_typical_size(factors)


def compute_sample_size(margin: float) -> int:
    """Return the number of trials at which any proportion has a 95% margin of at most `margin`."""
    return math.ceil((scipy.special.ndtri(1 - TAIL) / (2 * margin)) ** 2)


def compute_worst_margin(trial_count: float) -> float:
    """Return the 95% margin of a proportion of one half: the inverse of `compute_sample_size`."""
    return float(scipy.special.ndtri(1 - TAIL)) / (2 * math.sqrt(trial_count))


def _compute_paired_margin(
    first: np.ndarray, second: np.ndarray, factor: float, groups: ArrayLike | None
) -> tuple[float, int, int]:
    """Return the margin of `mean(first) - factor * mean(second)`, the image count and the group count."""
    is_present = ~(np.isnan(first) & np.isnan(second))
    indices = _index_groups(groups, is_present)
    counts = [int((~np.isnan(side)).sum()) for side in (first, second)]
    influence = [
        np.nan_to_num(side - np.nanmean(side))[is_present] / count
        for side, count in zip((first, second), counts, strict=True)
    ]
    sizes = np.bincount(indices)
    variance = np.square(np.bincount(indices, influence[0] - factor * influence[1])).sum()
    variance += PSEUDO_GROUP_COUNT * (1 + factor**2) * (_compute_typical_size(sizes) / fmean(counts)) ** 2
    return _get_t_quantile(len(sizes) - 1) * math.sqrt(variance), len(indices), len(sizes)


def _compute_binomial_bounds(mean: float, count: float) -> tuple[float, float]:
    successes, failures = mean * count, (1 - mean) * count
    low = scipy.special.betaincinv(successes, failures + 1, TAIL) if successes > 0 else 0.0
    high = scipy.special.betaincinv(successes + 1, failures, 1 - TAIL) if failures > 0 else 1.0
    return float(low), float(high)


def _compute_typical_size(sizes: np.ndarray) -> float:
    """Return the size of the group of a randomly chosen observation, on average."""
    return float(np.square(sizes).sum() / sizes.sum())


def _index_groups(groups: ArrayLike | None, is_present: np.ndarray) -> np.ndarray:
    if groups is None:
        return np.arange(is_present.sum())
    return np.unique(np.asarray(groups)[is_present], return_inverse=True)[1]


def _get_t_quantile(degrees_of_freedom: int) -> float:
    return float(scipy.special.stdtrit(max(1, degrees_of_freedom), 1 - TAIL))
