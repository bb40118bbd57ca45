"""The first two launches of the general path: choose the center, then copy the inputs as centered, padded operands."""

import triton
import triton.language as tl

from rckernels.head.triton.arithmetic import (
    address_operands,
    address_rows,
    as_int32,
    compute_scales,
    get_padding_distance,
    index_range,
    store_operands,
)
from rckernels.head.triton.inputs import (
    GROUP_SIZE,
    is_center_accepted,
    load_labels,
    load_radii,
    load_row_weights,
    propose_center,
    report_labels,
    report_radii,
)
from rckernels.head.triton.layout import BLOCK, COUNTS, DISTANCE, FLOAT32, Layout, Size

CLEARED_CLASSES = tl.constexpr(4096)  # by one program of `choose_center`


@triton.jit
def choose_center(state: tl.tensor, prototypes: tl.tensor, size: Size, layout: Layout, job: tl.constexpr) -> None:
    """Program 0 stores the center. The others clear the member counts."""
    dtype: tl.constexpr = state.dtype.element_ty
    if tl.program_id(0) > 0:
        classes = index_range(tl.program_id(0).to(tl.int64) - 1, CLEARED_CLASSES)
        tl.store(as_int32(state + layout.members) + classes, 0, classes < layout.classes)
    else:
        first = tl.zeros((GROUP_SIZE,), dtype)
        second = tl.zeros((GROUP_SIZE,), dtype)
        third = tl.zeros((GROUP_SIZE,), dtype)
        for start in range(0, job.width, 256):
            columns = start + tl.arange(0, 256)
            center, first_gain, second_gain, third_gain = propose_center(prototypes, columns, size, dtype, job.packed)
            tl.store(state + layout.center + columns, center, columns < job.width)
            first, second, third = first + first_gain, second + second_gain, third + third_gain
        if not is_center_accepted(first, second, third):
            tl.debug_barrier()
            for start in range(0, job.width, 256):
                columns = start + tl.arange(0, 256)
                tl.store(state + layout.center + columns, 0.0, columns < job.width)


@triton.jit
def prepare_inputs(
    state: tl.tensor,
    z: tl.tensor,
    prototypes: tl.tensor,
    radii: tl.tensor,
    target: tl.tensor,
    class_weights: tl.tensor,
    errors: tl.tensor,
    ignore_index: int,
    size: Size,
    layout: Layout,
    job: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    points = index_range(block, BLOCK)
    totals, block_count = state + layout.block_totals + block, (layout.batch + layout.classes) // BLOCK
    if block < layout.batch // BLOCK:
        norm = _copy_points(state, layout, size, z, points, size.batch, block, False, job)
        if job.op >= COUNTS:
            label, is_invalid_label, given = load_labels(target, points, ignore_index, size)
            report_labels(errors, given, is_invalid_label, ignore_index, size)
            weight = load_row_weights(class_weights, label, job.weighted)
            tl.store(as_int32(state + layout.label) + points, label)
            tl.store(state + layout.row_weight + points, weight)
            tl.store(totals, tl.sum((label >= 0).to(norm.dtype)))
            tl.store(totals + block_count, tl.sum(weight))
            # Integer sums are the same in any order.
            tl.atomic_add(as_int32(state + layout.members) + label, 1, label >= 0, sem="relaxed")
            norm = tl.where(is_invalid_label, float("nan"), norm)
    else:
        classes = points - layout.batch
        norm = _copy_points(state, layout, size, prototypes, classes, size.classes, block, True, job)
        if job.op != DISTANCE:
            radius, falloff, is_invalid_radius = load_radii(radii, classes, size, norm.dtype)
            report_radii(errors, classes, is_invalid_radius)
            tl.store(state + layout.falloff + classes, falloff)
            tl.store(totals, tl.sum(radius))
            tl.store(totals + block_count, tl.sum(norm))
        norm = tl.where(classes < size.classes, norm, get_padding_distance(state))
    tl.store(state + layout.norm + points, norm)


@triton.jit
def _copy_points(
    state: tl.tensor,
    layout: Layout,
    size: Size,
    matrix: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    block: tl.tensor,
    is_prototypes: tl.constexpr,
    job: tl.constexpr,
) -> tl.tensor:
    """Store one block of points as operands, with the sums that the loss needs, and return their squared norms."""
    dtype: tl.constexpr = state.dtype.element_ty
    points = index_range(block, BLOCK)
    if job.precision == FLOAT32:
        largest = tl.zeros((BLOCK, BLOCK), dtype)
        for start in range(0, job.width, BLOCK):
            _, x = _load_points(state, layout, size, matrix, rows, row_count, start + tl.arange(0, BLOCK), job)
            largest = tl.maximum(largest, tl.abs(x))
        row_largest = tl.max(largest, 1)
        row_up, row_down = compute_scales(row_largest)
        block_up, block_down = compute_scales(tl.max(row_largest))
        tl.store(state + layout.row_scale + points, row_down)
        tl.store(state + layout.block_scale + block, block_down)

    norm = tl.zeros((BLOCK,), dtype)
    discreteness = tl.zeros((BLOCK,), dtype)
    for start in tl.range(0, job.width, BLOCK, num_stages=3):
        columns = start + tl.arange(0, BLOCK)
        given, x = _load_points(state, layout, size, matrix, rows, row_count, columns, job)
        by_row = address_operands(state + layout.by_row, job.width, points[:, None], columns[None, :], job)
        if job.precision == FLOAT32:
            store_operands(by_row, job.width, x * row_up[:, None], job)
            if job.gradients:
                by_block = address_operands(state + layout.by_block, job.width, points[:, None], columns[None, :], job)
                store_operands(by_block, job.width, x * block_up, job)
        else:
            # With norms of the rounded points, a distance is exactly that between them, and does not cancel.
            x = x.to(by_row.dtype.element_ty).to(dtype)
            store_operands(by_row, job.width, x, job)
        norm += tl.sum(x * x, 1)
        if job.row_terms:
            if is_prototypes:
                block_sum = state + layout.block_sum + (block - layout.batch // BLOCK) * job.width
                tl.store(block_sum + columns, tl.sum(x, 0))
            else:
                discreteness += tl.sum(given * (1 - given), 1)
    if job.row_terms and not is_prototypes:
        tl.store(state + layout.discreteness + points, discreteness)
    return norm


@triton.jit
def _load_points(
    state: tl.tensor,
    layout: Layout,
    size: Size,
    matrix: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    columns: tl.tensor,
    job: tl.constexpr,
) -> tuple:
    """Return a tile as given, and centered. Padding is 0 in both."""
    pointers, mask = address_rows(matrix, rows, row_count, columns, size.width, job.packed)
    given = tl.load(pointers, mask, 0.0).to(state.dtype.element_ty)
    return given, tl.where(mask, given - tl.load(state + layout.center + columns)[None, :], 0.0)
