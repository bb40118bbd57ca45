"""The forward kernels of the general path: the `[B, K]` ops, and the sums behind the counts and the losses."""

import triton
import triton.language as tl

from rckernels.head.backend import LossOptions
from rckernels.head.triton.arithmetic import (
    as_int32,
    compute_distances,
    get_padding_distance,
    index_range,
    load_row_operands,
    relu,
    sum_columns,
    sum_vector,
    to_scalar,
)
from rckernels.head.triton.criterion import load_counts, store_counts
from rckernels.head.triton.layout import BLOCK, COUNTS, MEMBERSHIP, Layout, Size
from rckernels.head.triton.terms import (
    complete_counts,
    compute_information,
    compute_row_terms,
    compute_separation,
    compute_softmax_rate,
    invert_total_weight,
    split_memberships,
)

MEAN_COLUMNS = tl.constexpr(16)  # of the mean prototype, in one task of `reduce_tiles`


@triton.jit
def locate_task(row_count: tl.tensor, layout: Layout, job: tl.constexpr) -> tuple:
    """Return this program's tile of rows, its chunk, and the chunk's first and end class.

    Consecutive programs share a chunk, so that it is read from device memory once.
    """
    row_tiles = row_count // job.distance.rows
    chunk = tl.program_id(0) // row_tiles
    if job.resident:
        first_class = (chunk * layout.chunk).to(tl.int32)
        end_class = tl.minimum(first_class + layout.chunk, layout.classes).to(tl.int32)
    else:  # the compiler removes a loop of one iteration, which frees registers
        first_class = (chunk * job.distance.columns).to(tl.int32)
        end_class = first_class + job.distance.columns
    return tl.program_id(0) % row_tiles, chunk, first_class, end_class


@triton.jit
def write_matrix(state: tl.tensor, out: tl.tensor, size: Size, layout: Layout, job: tl.constexpr) -> None:
    row_tile, _, first_class, end_class = locate_task(layout.batch, layout, job)
    rows = index_range(row_tile, job.distance.rows)
    z = load_row_operands(state, layout, rows, job)
    for start in range(first_class, end_class, job.distance.columns):
        classes = start + tl.arange(0, job.distance.columns)
        value = compute_distances(state, layout, z, rows, start, job)
        if job.op == MEMBERSHIP:
            value = 1 - value * tl.load(state + layout.falloff + classes)[None, :]
            if job.relu:
                value = relu(value)
        real = (rows < size.batch)[:, None] & (classes < size.classes)[None, :]
        tl.store(out + rows[:, None] * size.classes + classes[None, :], value, real)


@triton.jit
def find_nearest(
    state: tl.tensor, minima: tl.tensor, indices: tl.tensor, chunk_size: int, layout: Layout, job: tl.constexpr
) -> None:
    """Write the least distance and its class for a tile of rows and a chunk of classes. A NaN counts as -1."""
    row_tiles = layout.batch // job.distance.rows
    rows, chunk = index_range(tl.program_id(0) % row_tiles, job.distance.rows), tl.program_id(0) // row_tiles
    z = load_row_operands(state, layout, rows, job)
    first_class = (chunk * chunk_size).to(tl.int32)
    end_class = tl.minimum(first_class + chunk_size, layout.classes).to(tl.int32)
    minimum = tl.full((job.distance.rows,), float("inf"), state.dtype.element_ty)
    nearest = tl.full((job.distance.rows,), 0, tl.int32)
    for start in range(first_class, end_class, job.distance.columns):
        distance = compute_distances(state, layout, z, rows, start, job)
        distance = tl.where(distance >= get_padding_distance(state), float("inf"), distance)
        tile_minimum, column = tl.min(tl.where(distance != distance, -1.0, distance), 1, return_indices=True)
        nearest = tl.where(tile_minimum < minimum, start + column, nearest)
        minimum = tl.minimum(minimum, tile_minimum)
    tl.store(minima + chunk * layout.batch + rows, minimum)
    tl.store(indices + chunk * layout.batch + rows, nearest)


@triton.jit
def sum_tiles(state: tl.tensor, options: LossOptions, size: Size, layout: Layout, job: tl.constexpr) -> None:
    """Reduce the distances between a tile of rows and a chunk of classes to a few sums for each row and class."""
    dtype: tl.constexpr = state.dtype.element_ty
    row_tile, chunk, first_class, end_class = locate_task(layout.batch, layout, job)
    rows = index_range(row_tile, job.distance.rows)
    z = load_row_operands(state, layout, rows, job)
    label = tl.load(as_int32(state + layout.label) + rows)
    rate = compute_softmax_rate(options, size, dtype)
    mass = tl.full((job.distance.rows,), 0, dtype)
    own_distance = tl.full((job.distance.rows,), 0, dtype)
    others = tl.full((job.distance.rows,), 0, dtype)
    nearest = mass + get_padding_distance(state)
    column_parts = state + layout.column_parts + row_tile * layout.classes
    plane = layout.batch // job.distance.rows * layout.classes
    for start in range(first_class, end_class, job.distance.columns):
        classes = start + tl.arange(0, job.distance.columns)
        distance = compute_distances(state, layout, z, rows, start, job)
        own = (label - start)[:, None] == tl.arange(0, job.distance.columns)[None, :]
        if job.row_terms:
            real = (classes < tl.cast(size.classes, tl.int32)).to(dtype)[None, :]
            nearer = tl.minimum(nearest, tl.min(distance, 1))
            mass *= tl.exp2((nearer - nearest) * rate)
            mass += tl.sum(tl.exp2((nearer[:, None] - distance) * rate) * real, 1)
            nearest = nearer
            own_distance += tl.sum(tl.where(own, distance, 0.0), 1)
            others += tl.sum(tl.where(own, 0.0, distance) * real, 1)
        tp, fp = split_memberships(distance, tl.load(state + layout.falloff + classes), label, own)
        tl.store(column_parts + classes, tl.sum(tp, 0))
        tl.store(column_parts + plane + classes, tl.sum(fp, 0))
    if job.row_terms:
        row_parts = state + layout.row_parts + chunk * layout.batch + rows
        plane = tl.cdiv(layout.classes, layout.chunk) * layout.batch
        tl.store(row_parts, nearest)
        tl.store(row_parts + plane, mass)
        tl.store(row_parts + 2 * plane, own_distance)
        tl.store(row_parts + 3 * plane, others)


@triton.jit
def reduce_tiles(
    state: tl.tensor, out: tl.tensor, options: LossOptions, size: Size, layout: Layout, job: tl.constexpr
) -> None:
    """Join the tiles' sums: tasks for the mean prototype, which are the longest, then for rows, then for classes."""
    task = tl.program_id(0).to(tl.int64)
    if job.row_terms:
        mean_tasks: tl.constexpr = job.width // MEAN_COLUMNS
        if task < mean_tasks:
            columns = index_range(task, MEAN_COLUMNS)
            sums = sum_columns(state + layout.block_sum, layout.classes // BLOCK, job.width, columns, 256)
            tl.store(state + layout.mean + columns, sums / to_scalar(size.classes, state))
        elif task < mean_tasks + layout.batch // BLOCK:
            _reduce_rows(task - mean_tasks, state, options, size, layout)
        task -= mean_tasks + layout.batch // BLOCK
    if task >= 0:
        _reduce_classes(task, state, out, options, size, layout, job)


@triton.jit
def apply_criterion(state: tl.tensor, options: LossOptions, size: Size, layout: Layout) -> None:
    """Apply the criterion to counts that were summed over processes."""
    task = tl.program_id(0).to(tl.int64)
    classes = index_range(task, BLOCK)
    real = classes < size.classes
    counts = load_counts(state + layout.totals, (size.classes, 1), classes, real, state.dtype.element_ty)
    _store_information(task, state, counts, options, size, layout)


@triton.jit
def write_loss(
    state: tl.tensor, out: tl.tensor, options: LossOptions, size: Size, layout: Layout, job: tl.constexpr
) -> None:
    """One program: add up the loss, and store the scalars that the backward pass needs."""
    row_blocks, class_blocks = layout.batch // BLOCK, layout.classes // BLOCK
    loss = sum_vector(state + layout.information, class_blocks)
    if job.row_terms:
        first_totals = state + layout.block_totals
        second_totals = first_totals + row_blocks + class_blocks
        if job.sharded:
            row_loss = tl.load(state + layout.totals + 4 * size.classes)
            total_weight = tl.load(state + layout.totals + 4 * size.classes + 1)
        else:
            row_loss = sum_vector(state + layout.row_loss, row_blocks)
            total_weight = sum_vector(second_totals, row_blocks)
        squares = tl.zeros((256,), loss.dtype)
        for start in range(0, job.width, 256):
            columns = start + tl.arange(0, 256)
            mean = tl.load(state + layout.mean + columns, columns < job.width, 0.0)
            squares += mean * mean
        radius_sum = sum_vector(first_totals + row_blocks, class_blocks)
        norm_sum = sum_vector(second_totals + row_blocks, class_blocks)
        separation, by_radius, by_offset = compute_separation(radius_sum, norm_sum, tl.sum(squares), options, size)
        inverse_weight = invert_total_weight(total_weight)
        tl.store(state + layout.scalars, inverse_weight)
        tl.store(state + layout.scalars + 1, by_radius)
        tl.store(state + layout.scalars + 2, by_offset)
        loss += row_loss * inverse_weight + separation
    tl.store(out, loss)


@triton.jit
def _reduce_classes(
    task: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    options: LossOptions,
    size: Size,
    layout: Layout,
    job: tl.constexpr,
) -> None:
    classes, row_tiles = index_range(task, BLOCK), layout.batch // job.distance.rows
    tp = sum_columns(state + layout.column_parts, row_tiles, layout.classes, classes, 32)
    fp = sum_columns(state + layout.column_parts + row_tiles * layout.classes, row_tiles, layout.classes, classes, 32)
    member_count = tl.load(as_int32(state + layout.members) + classes).to(tp.dtype)
    counts = complete_counts(tp, fp, member_count, sum_vector(state + layout.block_totals, layout.batch // BLOCK))
    if job.op == COUNTS:
        store_counts(out, size.classes, classes, counts)
    elif job.sharded:
        store_counts(state + layout.totals, size.classes, classes, counts)
    else:
        _store_information(task, state, counts, options, size, layout)


@triton.jit
def _store_information(
    task: tl.tensor, state: tl.tensor, counts: "tuple", options: LossOptions, size: Size, layout: Layout
) -> None:
    classes = index_range(task, BLOCK)
    information, by_own, by_other = compute_information(counts, classes < size.classes, options, size)
    tl.store(state + layout.information + task, information)
    tl.store(state + layout.column_slopes + classes, by_own)
    tl.store(state + layout.column_slopes + layout.classes + classes, by_other)


@triton.jit
def _reduce_rows(task: tl.tensor, state: tl.tensor, options: LossOptions, size: Size, layout: Layout) -> None:
    """Store a block's sum of the row terms (eq 20 and 29, cross-entropy), and each row's slopes."""
    dtype: tl.constexpr = state.dtype.element_ty
    rows, chunk_count = index_range(task, BLOCK), tl.cdiv(layout.classes, layout.chunk)
    rate, plane = compute_softmax_rate(options, size, dtype), chunk_count * layout.batch
    mass = tl.zeros((BLOCK,), dtype)
    own = tl.zeros((BLOCK,), dtype)
    others = tl.zeros((BLOCK,), dtype)
    nearest = mass + get_padding_distance(state)
    for start in range(0, chunk_count, 16):
        chunks = start + tl.arange(0, 16)[:, None]
        parts, mask = state + layout.row_parts + chunks * layout.batch + rows[None, :], chunks < chunk_count
        near = tl.load(parts, mask, get_padding_distance(state))
        nearer = tl.minimum(nearest, tl.min(near, 0))
        masses = tl.load(parts + plane, mask, 0.0) * tl.exp2((nearer[None, :] - near) * rate)
        mass = mass * tl.exp2((nearer - nearest) * rate) + tl.sum(masses, 0)
        nearest = nearer
        own += tl.sum(tl.load(parts + 2 * plane, mask, 0.0), 0)
        others += tl.sum(tl.load(parts + 3 * plane, mask, 0.0), 0)

    loss, by_own, by_other, by_numerator = compute_row_terms(own, others, nearest, mass, options, size)
    loss += to_scalar(options.discreteness, state) * tl.load(state + layout.discreteness + rows)
    weight = tl.load(state + layout.row_weight + rows)
    tl.store(state + layout.row_loss + task, tl.sum(weight * loss))
    slopes = state + layout.row_slopes + rows
    tl.store(slopes, weight * by_own)
    tl.store(slopes + layout.batch, weight * by_other)
    tl.store(slopes + 2 * layout.batch, weight * by_numerator)
    tl.store(slopes + 3 * layout.batch, nearest)
