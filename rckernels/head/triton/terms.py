"""The terms of the loss and their slopes, on values in registers. Both paths of the loss use them."""

import triton
import triton.language as tl

from rckernels.head.backend import LossOptions
from rckernels.head.triton.arithmetic import relu
from rckernels.head.triton.criterion import compute_criterion
from rckernels.head.triton.layout import Size

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def compute_softmax_rate(options: LossOptions, size: Size, dtype: tl.constexpr) -> tl.tensor:
    """Return the rate for which a base-2 logit is `-distance * rate`.

    Callers subtract the least distance before they apply it. That is exact for the nearest class, so its probability
    is the same in both passes, however large the distances are.
    """
    return tl.full((), options.scale, dtype) / tl.cast(size.width, dtype) * tl.full((), LOG2_E, dtype)


@triton.jit
def split_memberships(distance: tl.tensor, falloff: tl.tensor, label: tl.tensor, own: tl.tensor) -> tuple:
    """Return each element's contribution to TP and to FP. An unlabeled row adds nothing, but passes on a NaN."""
    peak = tl.where(label >= 0, 1.0, float("-inf"))
    membership = relu(peak[:, None] - distance * falloff[None, :])
    return tl.where(own, membership, 0.0), tl.where(own, 0.0, membership)


@triton.jit
def complete_counts(tp: tl.tensor, fp: tl.tensor, member_count: tl.tensor, labeled_count: tl.tensor) -> tuple:
    tp, fp = tp + 0 * fp, fp + 0 * tp  # as in the definition, a NaN reaches all four counts
    return tp, fp, member_count - tp, labeled_count - member_count - fp


@triton.jit
def compute_information(counts: "tuple", real: tl.tensor, options: LossOptions, size: Size) -> tuple:
    """Return these classes' part of the weighted eq 6, and its slopes by the membership of own and of other rows."""
    dtype: tl.constexpr = counts[0].dtype
    criterion, by_tp, by_fp, by_fn, by_tn = compute_criterion(*counts, options.straight_through)
    weight = tl.full((), options.information, dtype) / tl.cast(size.classes, dtype)
    return (
        weight * tl.sum(tl.where(real, 1 - criterion, 0.0)),
        tl.where(real, weight * (by_fn - by_tp), 0.0),
        tl.where(real, weight * (by_tn - by_fp), 0.0),
    )


@triton.jit
def compute_row_terms(
    own: tl.tensor, others: tl.tensor, nearest: tl.tensor, mass: tl.tensor, options: LossOptions, size: Size
) -> tuple:
    """Return each row's weighted eq 20 plus cross-entropy, and the slopes that `compute_row_slopes` takes.

    `own` is the distance to the row's class, `others` the sum of the rest, `nearest` the least, and `mass` the
    softmax's denominator.
    """
    dtype: tl.constexpr = own.dtype
    inverse = 1 / (others + 1)
    contrastive = tl.full((), options.contrastive, dtype) * inverse
    entropy, smoothing = tl.full((), options.cross_entropy, dtype), tl.full((), options.label_smoothing, dtype)
    sharpness = tl.full((), options.scale, dtype) / tl.cast(size.width, dtype)
    uniform = smoothing / tl.cast(size.classes, dtype)
    expected = (1 - smoothing) * own + uniform * (own + others)
    loss = contrastive * own + entropy * (tl.log(mass) + sharpness * (expected - nearest))
    by_own = contrastive + entropy * sharpness * (1 - smoothing + uniform)
    by_other = entropy * sharpness * uniform - contrastive * own * inverse
    return loss, by_own, by_other, -entropy * sharpness / mass


@triton.jit
def compute_row_slopes(
    own: tl.tensor, numerator: tl.tensor, by_own: tl.tensor, by_other: tl.tensor, by_numerator: tl.tensor
) -> tl.tensor:
    """Return the slope of the row terms by each distance. `numerator` is that of the softmax."""
    return tl.where(own, by_own[:, None], by_other[:, None]) + by_numerator[:, None] * numerator


@triton.jit
def compute_count_slopes(
    distance: tl.tensor, falloff: tl.tensor, label: tl.tensor, own: tl.tensor, by_own: tl.tensor, by_other: tl.tensor
) -> tl.tensor:
    """Return the slope by each distance, given each class's slopes by the membership of its own and of other rows."""
    peak = tl.where(label >= 0, 1.0, float("-inf"))
    slope = tl.where(own, (-falloff * by_own)[None, :], (-falloff * by_other)[None, :])
    return tl.where(peak[:, None] - distance * falloff[None, :] <= 0, 0.0, slope)


@triton.jit
def compute_separation(
    radius_sum: tl.tensor, norm_sum: tl.tensor, mean_norm: tl.tensor, options: LossOptions, size: Size
) -> tuple:
    """Return the weighted eq 21, and its slopes by a radius and by a prototype's offset from the mean prototype.

    The norms are squared, and those of centered prototypes, so their difference does not cancel.
    """
    dtype: tl.constexpr = norm_sum.dtype
    classes = tl.cast(size.classes, dtype)
    gaps = tl.maximum(classes - 1, 1.0)
    pairs = 2 * classes / (tl.cast(size.width, dtype) * gaps * gaps)
    denominator = pairs * relu(norm_sum - classes * mean_norm) + 1
    by_radius = tl.full((), options.separation, dtype) / (classes * denominator)
    value = by_radius * radius_sum
    by_offset = -2 * pairs * value / denominator
    many = size.classes > 1
    return tl.where(many, value, 0.0), tl.where(many, by_radius, 0.0), tl.where(many, by_offset, 0.0)


@triton.jit
def invert_total_weight(total_weight: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total_weight == 0, 1.0, total_weight)
