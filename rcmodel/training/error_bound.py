"""A threshold at which the wrong fraction of the answers is at most `max_error`, at 95% confidence.

It is fixed-sequence testing as in Learn then Test (Angelopoulos et al., 2021): thresholds are tested from strict to
lenient with the Clopper-Pearson bound, and the last one before the first failure is used.
"""

import math

import numpy as np
from scipy import optimize, special
from torch import Tensor

from rcmodel.errors import InputError

SIGNIFICANCE = 0.05
# (fraction of the images answered at the start of a sequence, its fraction of SIGNIFICANCE). A sequence that started
# with very few answers would end at one mislabelled image. The second serves data in which half cannot be answered.
SEQUENCES = (1 / 2, 0.8), (1 / 8, 0.2)
STEP_COUNT = 25  # thresholds in a sequence
MAX_SCALE = 1000.0  # the largest multiple of the data that the error message suggests


class BoundNotShownError(InputError):
    """The calibration images do not show that `max_error` holds."""


def count_required_answers(max_error: float, significance: float = SIGNIFICANCE) -> int:
    """Return the number of independent answers, all correct, that show an error rate of at most `max_error`."""
    return math.ceil(math.log(significance) / math.log1p(-max_error))


def check_image_count(max_error: float, image_count: int, kind: str) -> None:
    """Raise before any training if `image_count` images cannot show the bound even with no error."""
    if image_count < (required_count := count_required_answers(max_error)):
        raise BoundNotShownError(
            f"max_error={max_error:g} takes at least {required_count:,} {kind} images, all answered correctly and none "
            f"a near-duplicate of another, but there are {image_count:,}; add images or raise max_error"
        )


def find_threshold(scores: Tensor, is_wrong: Tensor, groups: Tensor, max_error: float) -> float:
    """Return the lowest threshold on `scores` for which the bound is shown. `-inf` marks an image that is rejected.

    A group of near-duplicates counts as one observation, as if its images were all right or all wrong together.
    """
    order = scores.argsort(descending=True, stable=True)[: int(scores.isfinite().sum())]
    ordered = scores[order].numpy()
    # A threshold accepts all ties, so only the last index of each distinct score is a candidate.
    ends = np.flatnonzero(np.diff(ordered, append=-np.inf))
    answer_counts = ends + 1
    error_rates = is_wrong[order].numpy().cumsum()[ends] / answer_counts
    effective_counts = _compute_effective_counts(groups[order].numpy())[ends]

    starts = [
        (_find_start(answer_counts, effective_counts, fraction, max_error, weight * SIGNIFICANCE), weight)
        for fraction, weight in SEQUENCES
    ]
    if starts[1][0] >= starts[0][0]:  # too few images for two sequences, so one gets the whole significance level
        starts = [(_find_start(answer_counts, effective_counts, SEQUENCES[0][0], max_error, SIGNIFICANCE), 1.0)]
    passed: list[int] = []
    for start, weight in starts:
        if start < len(ends):
            steps = np.linspace(start, len(ends) - 1, STEP_COUNT).round().astype(int)
            bounds = _compute_upper_bound(error_rates[steps], effective_counts[steps], weight * SIGNIFICANCE)
            passed += steps[np.logical_and.accumulate(bounds <= max_error)].tolist()
    if passed:
        return float(ordered[ends[max(passed)]])
    half = np.searchsorted(answer_counts, len(ordered) / 2)
    error_rate, effective_count = (error_rates[half], effective_counts[half]) if len(ends) else (1.0, 1.0)
    raise BoundNotShownError(_describe_failure(max_error, len(scores), error_rate, effective_count))


def _find_start(
    answer_counts: np.ndarray, effective_counts: np.ndarray, fraction: float, max_error: float, significance: float
) -> int:
    """Return the first candidate that answers `fraction` of the images and could pass. It reads no label."""
    could_pass = effective_counts >= count_required_answers(max_error, significance)
    candidates = np.flatnonzero(could_pass & (answer_counts >= fraction * answer_counts.max(initial=0)))
    return int(candidates[0]) if len(candidates) else len(answer_counts)


def _compute_effective_counts(groups: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size, `(Σ size)² / Σ size²` over the groups, of each prefix of `groups`."""
    order = groups.argsort(kind="stable")
    earlier_counts = np.empty(len(groups))
    earlier_counts[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return np.arange(1, len(groups) + 1) ** 2 / (2 * earlier_counts + 1).cumsum()


def _compute_upper_bound(error_rate: np.ndarray | float, count: np.ndarray | float, significance: float) -> np.ndarray:
    correct_count = np.maximum((1 - error_rate) * count, 1e-9)
    return np.asarray(special.betaincinv(error_rate * count + 1, correct_count, 1 - significance))


def _describe_failure(max_error: float, image_count: int, error_rate: float, effective_count: float) -> str:
    def compute_excess(scale: float) -> float:
        significance = SEQUENCES[0][1] * SIGNIFICANCE
        return float(_compute_upper_bound(error_rate, scale * effective_count, significance)) - max_error

    message = (
        f"{image_count:,} calibration images do not show max_error={max_error:g}: the most certain half of their "
        f"answers is {error_rate:.1%} wrong, which bounds the error at {compute_excess(1) + max_error:.3f}"
    )
    if compute_excess(MAX_SCALE) >= 0:
        return (
            f"{message}; at that error rate no number of images would show it, so check the labels or raise max_error"
        )
    scale = optimize.brentq(compute_excess, 1, MAX_SCALE) if compute_excess(1) > 0 else 2.0
    return f"{message}; at that error rate it takes about {math.ceil(scale * image_count):,} images"
