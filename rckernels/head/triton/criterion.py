"""The Shannon criterion of eq 7-11 and 16-19, and its derivatives."""

import triton
import triton.language as tl

from rckernels.head import definition
from rckernels.head.triton.arithmetic import index_range
from rckernels.head.triton.layout import BLOCK

EPSILON = tl.constexpr(definition.EPSILON)


@triton.jit
def compute_criterion(tp: tl.tensor, fp: tl.tensor, fn: tl.tensor, tn: tl.tensor, straight_through: tl.tensor) -> tuple:
    """Return the criterion, then its derivatives by TP, FP, FN and TN."""
    positives, negatives = tp + fn + EPSILON, fp + tn + EPSILON
    d1, alpha, d2, beta = tp / positives, fn / positives, tn / negatives, fp / negatives
    first, by_d1, by_beta = _compute_entropy(d1 + EPSILON, beta + EPSILON, straight_through)
    second, by_d2, by_alpha = _compute_entropy(d2 + EPSILON, alpha + EPSILON, straight_through)
    return (
        1 + first + second,
        (by_d1 * ((fn + EPSILON) / positives) - by_alpha * alpha) / positives,
        (by_beta * ((tn + EPSILON) / negatives) - by_d2 * d2) / negatives,
        (by_alpha * ((tp + EPSILON) / positives) - by_d1 * d1) / positives,
        (by_d2 * ((fp + EPSILON) / negatives) - by_beta * beta) / negatives,
    )


@triton.jit
def _compute_entropy(right: tl.tensor, wrong: tl.tensor, straight_through: tl.tensor) -> tuple:
    """Return minus half the entropy of two clamped rates, and its derivatives by each."""
    high, low = tl.where(right < 0.5, 0.5, right), tl.where(wrong > 0.5, 0.5, wrong)
    both = high + low
    high_fraction, low_fraction = high / both, low / both
    high_log, low_log = tl.log2(high_fraction), tl.log2(low_fraction)
    slope = 0.5 * (high_log - low_log) / both
    by_right = tl.where((right >= 0.5) | straight_through, slope * low_fraction, 0.0)
    by_wrong = tl.where((wrong <= 0.5) | straight_through, -slope * high_fraction, 0.0)
    return 0.5 * (high_fraction * high_log + low_fraction * low_log), by_right, by_wrong


@triton.jit
def load_counts(
    counts: tl.tensor, strides: "tuple[int, int]", classes: tl.tensor, real: tl.tensor, dtype: tl.constexpr
) -> tuple:
    first = counts + classes * strides[1]
    tp, fp = tl.load(first, real, 0.0), tl.load(first + strides[0], real, 0.0)
    fn, tn = tl.load(first + 2 * strides[0], real, 0.0), tl.load(first + 3 * strides[0], real, 0.0)
    return tp.to(dtype), fp.to(dtype), fn.to(dtype), tn.to(dtype)


@triton.jit
def store_counts(counts: tl.tensor, pitch: tl.tensor, classes: tl.tensor, values: "tuple") -> None:
    for row in tl.static_range(4):
        tl.store(counts + row * pitch + classes, values[row], classes < pitch)


@triton.jit
def criterion_forward(out: tl.tensor, counts: tl.tensor, strides: "tuple[int, int]", length: int) -> None:
    classes = index_range(tl.program_id(0).to(tl.int64), BLOCK)
    tp, fp, fn, tn = load_counts(counts, strides, classes, classes < length, out.dtype.element_ty)
    tl.store(out + classes, compute_criterion(tp, fp, fn, tn, False)[0], classes < length)


@triton.jit
def criterion_backward(
    out: tl.tensor,
    counts: tl.tensor,
    grad: tl.tensor,
    strides: "tuple[int, int]",
    grad_stride: int,
    length: int,
    straight_through: "bool",
) -> None:
    classes = index_range(tl.program_id(0).to(tl.int64), BLOCK)
    tp, fp, fn, tn = load_counts(counts, strides, classes, classes < length, out.dtype.element_ty)
    _, tp, fp, fn, tn = compute_criterion(tp, fp, fn, tn, straight_through)
    weight = tl.load(grad + classes * grad_stride, classes < length)
    store_counts(out, length, classes, (weight * tp, weight * fp, weight * fn, weight * tn))
