"""Thresholds for a requested rejection rate, from the scores of held-out images."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcmodel.errors import InputError
from rcmodel.model.probability import NO_LIMIT

DEFAULT_REJECTION = 0.05
AMBIGUOUS_FRACTION = 0.5  # of the rejections, at most; the others are unfamiliar
MAX_AMBIGUOUS_LOG_ODDS = 3.0  # a class with a probability above 95% is never ambiguous
RADIUS_PRIOR_COUNT = 30  # a class with this many held-out images weights its own and the pooled distance equally


class HeldOutScores(NamedTuple):
    """The scores of held-out images. The model file stores them, so the rate can change without the images."""

    nearest: Tensor  # [count, levels]
    distance: Tensor  # [count, levels], to the nearest prototype, divided by N
    familiarity: Tensor  # [count]
    log_odds: Tensor | None = None  # [count], calibrated; if present, they decide ambiguity instead of class radii


class Thresholds(NamedTuple):
    familiarity: float
    log_odds: float
    radii: list[Tensor]  # for each level


def check_rejection_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise InputError(f"rejection must be a fraction in [0, 1), such as 0.05, got {rate}")
    return rate


def compute_thresholds(scores: HeldOutScores, prototype_counts: list[int], rate: float) -> Thresholds:
    """Return the thresholds that leave the fraction `rate` of new images without a class."""
    radii = [torch.full((count,), NO_LIMIT) for count in prototype_counts]
    if check_rejection_rate(rate) == 0:
        return Thresholds(-NO_LIMIT, -NO_LIMIT, radii)
    # A new score exceeds the k-th largest of n with probability k / (n + 1).
    rejected_count = rate * (len(scores.familiarity) + 1)
    if prototype_counts[0] == 1:  # a single class is never ambiguous
        return Thresholds(-_interpolate_rank(-scores.familiarity, rejected_count), -NO_LIMIT, radii)
    ambiguous_count = AMBIGUOUS_FRACTION * rejected_count
    if scores.log_odds is not None:
        ambiguous_count = min(ambiguous_count, int((scores.log_odds < MAX_AMBIGUOUS_LOG_ODDS).sum()))
    min_familiarity = -_interpolate_rank(-scores.familiarity, rejected_count - ambiguous_count)
    is_familiar = scores.familiarity >= min_familiarity
    # The image at the familiarity threshold is accepted, but uses one rank.
    ambiguous_count = max(rejected_count - int((~is_familiar).sum()) - 1, AMBIGUOUS_FRACTION * rejected_count / 2)
    for level, count in enumerate(prototype_counts):
        nearest = scores.nearest[is_familiar, level]
        log_distance = scores.distance[is_familiar, level].clamp_min(1e-6).log()
        means = _compute_shrunk_means(nearest, log_distance, count)
        radii[level] = (means + _interpolate_rank(log_distance - means[nearest], ambiguous_count)).exp()
    if scores.log_odds is None:
        return Thresholds(min_familiarity, -NO_LIMIT, radii)
    radii[0].fill_(NO_LIMIT)
    min_log_odds = -_interpolate_rank(-scores.log_odds[is_familiar], ambiguous_count)
    return Thresholds(min_familiarity, min(min_log_odds, MAX_AMBIGUOUS_LOG_ODDS), radii)


def _compute_shrunk_means(nearest: Tensor, log_distance: Tensor, prototype_count: int) -> Tensor:
    """Return each prototype's mean `log_distance`, shrunk towards the overall mean."""
    sums = torch.zeros(prototype_count).index_add(0, nearest, log_distance)
    counts = nearest.bincount(minlength=prototype_count)
    return (sums + RADIUS_PRIOR_COUNT * log_distance.mean()) / (counts + RADIUS_PRIOR_COUNT)


def _interpolate_rank(values: Tensor, rank: float) -> float:
    """Return the value of `rank`, where the largest has rank 1. A rank below 1 extrapolates an exponential tail."""
    ordered = values.sort(descending=True).values.tolist()
    if rank < 1:
        tail = ordered[: max(3, len(ordered) // 4)]
        return ordered[0] - math.log(rank) * (sum(tail) / len(tail) - tail[-1] + 1e-4)
    return float(np.interp(rank, np.arange(1, len(ordered) + 1), ordered))
