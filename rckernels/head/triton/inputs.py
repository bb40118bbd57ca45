"""Reading a caller's tensors: the center, the labels and the radii."""

import triton
import triton.language as tl

from rckernels.head import definition
from rckernels.head.triton.arithmetic import address_rows, index_range
from rckernels.head.triton.layout import Size

GROUP_SIZE = tl.constexpr(definition.CENTER_GROUP_SIZE)


@triton.jit
def propose_center(
    prototypes: tl.tensor, columns: tl.tensor, size: Size, dtype: tl.constexpr, packed: tl.constexpr
) -> tuple:
    """Return some columns of the candidate of `definition.compute_center`, then each group's gains over those."""
    first = _load_group(prototypes, 0, columns, size, packed).to(dtype)
    second = _load_group(prototypes, 1, columns, size, packed).to(dtype)
    third = _load_group(prototypes, 2, columns, size, packed).to(dtype)
    a, b, c = tl.sum(first, 0), tl.sum(second, 0), tl.sum(third, 0)
    center = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c)) * (1 / GROUP_SIZE)
    row = center[None, :]
    return (
        center,
        tl.sum(row * (2 * first - row), 1),
        tl.sum(row * (2 * second - row), 1),
        tl.sum(row * (2 * third - row), 1),
    )


@triton.jit
def is_center_accepted(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    votes = (first > 0).to(tl.int32) + (second > 0).to(tl.int32) + (third > 0).to(tl.int32)
    return 2 * tl.sum(votes) > 3 * GROUP_SIZE


@triton.jit
def _load_group(
    prototypes: tl.tensor, group: tl.constexpr, columns: tl.tensor, size: Size, packed: tl.constexpr
) -> tl.tensor:
    rows = index_range(group, GROUP_SIZE).to(tl.int64) * size.classes // (3 * GROUP_SIZE)
    pointers, mask = address_rows(prototypes, rows, size.classes, columns, size.width, packed)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_labels(target: tl.tensor, rows: tl.tensor, ignore_index: tl.tensor, size: Size) -> tuple:
    """Return int32 labels, -1 for a row without a valid one; the mask of invalid labels; and the labels as given."""
    given = tl.load(target + rows, rows < size.batch, ignore_index)
    in_range = (given >= 0) & (given < size.classes)
    is_given = given != ignore_index
    return tl.where(is_given & in_range, given, -1).to(tl.int32), is_given & ~in_range, given


@triton.jit
def load_row_weights(class_weights: tl.tensor, label: tl.tensor, weighted: tl.constexpr) -> tl.tensor:
    if weighted:
        weight = tl.load(class_weights + label, label >= 0, 0.0)
    else:
        weight = (label >= 0).to(class_weights.dtype.element_ty)
    return weight


@triton.jit
def load_radii(radii: tl.tensor, classes: tl.tensor, size: Size, dtype: tl.constexpr) -> tuple:
    """Return the radii, `1 / (N * radius)` (0 for padding, NaN if invalid), and the mask of invalid radii."""
    real = classes < size.classes
    radius = tl.load(radii + classes, real, 0.0).to(dtype)
    invalid = real & (radius <= 0)
    falloff = 1 / (tl.cast(size.width, dtype) * tl.where(real & ~invalid, radius, 1.0))
    return radius, tl.where(invalid, float("nan"), tl.where(real, falloff, 0.0)), invalid


@triton.jit
def report_labels(errors: tl.tensor, given: tl.tensor, invalid: tl.tensor, ignore_index: tl.tensor, size: Size) -> None:
    """Write the first three words of `input_errors.ErrorBuffer`."""
    slot = errors + tl.zeros(given.shape, tl.int32)
    tl.store(slot, given, invalid)
    tl.store(slot + 1, size.classes, invalid)
    tl.store(slot + 2, ignore_index, invalid)


@triton.jit
def report_radii(errors: tl.tensor, classes: tl.tensor, invalid: tl.tensor) -> None:
    """Write the last word of `input_errors.ErrorBuffer`."""
    tl.store(errors + 3 + tl.zeros(classes.shape, tl.int32), classes + 1, invalid)
