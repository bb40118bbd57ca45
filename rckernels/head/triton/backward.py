"""The backward kernels of the general path.

With G the slope of the result by each squared distance, the gradient of z is 2 (rowsum(G) z - G P) and that of the
prototypes 2 (colsum(G) P - Gᵀ z). `write_slopes` writes a slab of G, `multiply_slopes` multiplies it both ways, and
`finish_gradients` adds up the products whose sums were split among programs.
"""

import triton
import triton.language as tl

from rckernels.head.backend import LossOptions
from rckernels.head.triton.arithmetic import (
    address_operands,
    address_rows,
    as_int32,
    compute_distances,
    compute_scales,
    index_range,
    load_row_operands,
    multiply,
    multiply_split,
    store_operands,
    sum_columns,
    to_scalar,
)
from rckernels.head.triton.criterion import load_counts
from rckernels.head.triton.forward import locate_task
from rckernels.head.triton.layout import (
    BLOCK,
    COUNTS,
    DISTANCE,
    FLOAT32,
    LOSS,
    MEMBERSHIP,
    BackwardLayout,
    Layout,
    Size,
)
from rckernels.head.triton.terms import compute_count_slopes, compute_row_slopes, compute_softmax_rate


@triton.jit
def write_slopes(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    grad_strides: "tuple[int, int]",
    options: LossOptions,
    shard_count: int,
    first_row: int,
    size: Size,
    layout: Layout,
    backward: BackwardLayout,
    job: tl.constexpr,
) -> None:
    """Write G for a tile of rows and a chunk of classes, from recomputed distances, with its row and column sums."""
    dtype: tl.constexpr = state.dtype.element_ty
    slab_rows = tl.minimum(backward.slab, layout.batch - first_row)
    slab_tile, chunk, first_class, end_class = locate_task(slab_rows, layout, job)
    row_tile = first_row // job.distance.rows + slab_tile
    rows = index_range(row_tile, job.distance.rows)
    if job.op != DISTANCE:
        z = load_row_operands(state, layout, rows, job)
    if job.op >= COUNTS:
        label = tl.load(as_int32(state + layout.label) + rows)
    if job.op == LOSS:
        factor = tl.load(grad) * to_scalar(shard_count, state)

    column_sums = scratch + backward.column_sums + row_tile * layout.classes
    plane = layout.batch // job.distance.rows * layout.classes
    columns, lines = tl.arange(0, job.distance.columns), index_range(slab_tile, job.distance.rows)
    row_sum = tl.full((job.distance.rows,), 0, dtype)
    for start in range(first_class, end_class, job.distance.columns):
        classes = start + columns
        real = classes < tl.cast(size.classes, tl.int32)
        if job.op != DISTANCE:
            distance = compute_distances(state, layout, z, rows, start, job)
            falloff = tl.load(state + layout.falloff + classes)

        if job.op <= MEMBERSHIP:
            mask = (rows < size.batch)[:, None] & real[None, :]
            slope = tl.load(grad + rows[:, None] * grad_strides[0] + classes[None, :] * grad_strides[1], mask, 0.0)
            if job.op == MEMBERSHIP:
                slope *= -falloff[None, :]
                if job.relu:
                    slope = tl.where(1 - distance * falloff[None, :] <= 0, 0.0, slope)
        else:
            if job.op == COUNTS:
                by_tp, by_fp, by_fn, by_tn = load_counts(grad, grad_strides, classes, real, dtype)
                by_own, by_other = by_tp - by_fn, by_fp - by_tn
            else:
                by_own = factor * tl.load(state + layout.column_slopes + classes)
                by_other = factor * tl.load(state + layout.column_slopes + layout.classes + classes)
            own = (label - start)[:, None] == columns[None, :]
            slope = compute_count_slopes(distance, falloff, label, own, by_own, by_other)
        if job.op != DISTANCE:
            tl.store(column_sums + plane + classes, tl.sum(slope * distance, 0))
        if job.row_terms:
            row_slopes, row_factor = state + layout.row_slopes + rows, factor * tl.load(state + layout.scalars)
            row_by_own = row_factor * tl.load(row_slopes)
            row_by_other = row_factor * tl.load(row_slopes + layout.batch)
            by_numerator = row_factor * tl.load(row_slopes + 2 * layout.batch)
            nearest, rate = tl.load(row_slopes + 3 * layout.batch), compute_softmax_rate(options, size, dtype)
            numerator = tl.exp2((nearest[:, None] - distance) * rate)
            row_slope = compute_row_slopes(own, numerator, row_by_own, row_by_other, by_numerator)
            slope += tl.where(real[None, :], row_slope, 0.0)

        row_sum += tl.sum(slope, 1)
        tl.store(column_sums + classes, tl.sum(slope, 0))
        if job.precision == FLOAT32:
            up, down = compute_scales(tl.max(tl.max(tl.abs(slope), 1)))
            tl.store(
                scratch + backward.slope_scale + (slab_tile * layout.classes + start) // job.distance.columns, down
            )
            slope *= up
        slab = address_operands(scratch + backward.slopes, layout.classes, lines[:, None], classes[None, :], job)
        store_operands(slab, layout.classes, slope, job)
    tl.store(scratch + backward.row_sums + chunk * layout.batch + rows, row_sum)


@triton.jit
def multiply_slopes(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    z_gradient: tl.tensor,
    p_gradient: tl.tensor,
    discreteness: float,
    first_row: int,
    size: Size,
    layout: Layout,
    backward: BackwardLayout,
    job: tl.constexpr,
    direct_z: tl.constexpr,
    direct_p: tl.constexpr,
) -> None:
    """Compute one tile of G P or Gᵀ z over one part of its sum. If that is the whole sum (`direct_*`), finish it."""
    task = tl.program_id(0).to(tl.int64)
    slab_rows = tl.minimum(backward.slab, layout.batch - first_row)
    column_tiles: tl.constexpr = job.width // job.gradient.columns
    columns = index_range(tl.program_id(0) % column_tiles, job.gradient.columns)
    task //= column_tiles
    row_tiles = slab_rows // job.gradient.rows
    z_tasks = row_tiles * tl.cdiv(layout.classes, backward.z_depth)
    if task < z_tasks:
        part, lines = task // row_tiles, index_range(task % row_tiles, job.gradient.rows)
        start = part * backward.z_depth
        length = tl.minimum(backward.z_depth, layout.classes - start)
        product = _multiply(state, scratch, layout, backward, lines, columns, start, length, layout.batch, False, job)
        rows = first_row + lines
        if direct_z:
            _store_z_gradient(
                state, scratch, grad, z_gradient, product, rows, columns, discreteness, size, layout, backward, job
            )
        else:
            parts = scratch + backward.z_parts + (part * layout.batch + rows)[:, None] * job.width + columns[None, :]
            tl.store(parts, product)
    else:
        task -= z_tasks
        class_tiles = layout.classes // job.gradient.rows
        part, lines = task // class_tiles, index_range(task % class_tiles, job.gradient.rows)
        start = part * backward.p_depth
        length = tl.minimum(backward.p_depth, slab_rows - start)
        product = _multiply(state, scratch, layout, backward, lines, columns, start, length, first_row, True, job)
        if direct_p:
            _store_p_gradient(state, scratch, grad, p_gradient, product, lines, columns, size, layout, backward, job)
        else:
            parts = scratch + backward.p_parts + (part * layout.classes + lines)[:, None] * job.width + columns[None, :]
            if first_row > 0:
                product += tl.load(parts)
            tl.store(parts, product)


@triton.jit
def finish_gradients(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    z_gradient: tl.tensor,
    p_gradient: tl.tensor,
    radii_gradient: tl.tensor,
    discreteness: float,
    z_tasks: int,
    p_tasks: int,
    size: Size,
    layout: Layout,
    backward: BackwardLayout,
    job: tl.constexpr,
) -> None:
    """Add up one BLOCK x BLOCK tile of the gradient of z or of the prototypes, or one block of that of the radii."""
    task = tl.program_id(0).to(tl.int64)
    column_tiles: tl.constexpr = job.width // BLOCK
    columns = index_range(tl.program_id(0) % column_tiles, BLOCK)
    if task < z_tasks:
        rows = index_range(task // column_tiles, BLOCK)
        parts = scratch + backward.z_parts + rows[:, None] * job.width + columns[None, :]
        product = _sum_parts(parts, tl.cdiv(layout.classes, backward.z_depth), layout.batch * job.width)
        _store_z_gradient(
            state, scratch, grad, z_gradient, product, rows, columns, discreteness, size, layout, backward, job
        )
    elif task < z_tasks + p_tasks:
        classes = index_range((task - z_tasks) // column_tiles, BLOCK)
        parts = scratch + backward.p_parts + classes[:, None] * job.width + columns[None, :]
        product = _sum_parts(parts, tl.cdiv(backward.slab, backward.p_depth), layout.classes * job.width)
        _store_p_gradient(state, scratch, grad, p_gradient, product, classes, columns, size, layout, backward, job)
    elif job.op != DISTANCE:
        classes, row_tiles = index_range(task - z_tasks - p_tasks, BLOCK), layout.batch // job.distance.rows
        moments = scratch + backward.column_sums + row_tiles * layout.classes
        inverse_radius = to_scalar(size.width, state) * tl.load(state + layout.falloff + classes)
        gradient = -sum_columns(moments, row_tiles, layout.classes, classes, 32) * inverse_radius
        if job.row_terms:
            gradient += tl.load(grad) * tl.load(state + layout.scalars + 1)
        tl.store(radii_gradient + classes, gradient, classes < size.classes)


@triton.jit
def _multiply(
    state: tl.tensor,
    scratch: tl.tensor,
    layout: Layout,
    backward: BackwardLayout,
    lines: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first_point: tl.tensor,
    transposed: tl.constexpr,
    job: tl.constexpr,
) -> tl.tensor:
    """Multiply some rows of the slab, or if `transposed` some of its columns, by the points from `first_point` on."""
    depth: tl.constexpr = job.gradient.depth
    parts: tl.constexpr = 2 if job.precision == FLOAT32 else 1
    class_tiles = layout.classes // job.distance.columns
    inner = start + tl.arange(0, depth)
    operands = state + (layout.by_block if job.precision == FLOAT32 else layout.by_row)
    right = address_operands(operands, job.width, (first_point + inner)[:, None], columns[None, :], job)
    if transposed:
        left = address_operands(scratch + backward.slopes, layout.classes, inner[None, :], lines[:, None], job)
        left_step, scale_step = depth * parts * layout.classes, class_tiles
        scales = scratch + backward.slope_scale + lines // job.distance.columns
    else:
        left = address_operands(scratch + backward.slopes, layout.classes, lines[:, None], inner[None, :], job)
        left_step, scale_step = depth, 1
        scales = scratch + backward.slope_scale + lines // job.distance.rows * class_tiles
    product = tl.zeros((lines.shape[0], columns.shape[0]), state.dtype.element_ty)
    for done in tl.range(0, tl.cast(length, tl.int32), depth):
        if job.precision == FLOAT32:
            tile = (start + done) // (job.distance.rows if transposed else job.distance.columns)
            scale = tl.load(scales + tile * scale_step)
            scale *= tl.load(state + layout.block_scale + (first_point + start + done) // BLOCK)
            product += multiply_split(left, layout.classes, right, job.width) * scale[:, None]
        else:
            product = multiply(tl.load(left), tl.load(right), product)
        left += left_step
        right += depth * parts * job.width
    return product


@triton.jit
def _sum_parts(parts: tl.tensor, count: tl.tensor, plane: tl.tensor) -> tl.tensor:
    product = tl.load(parts)
    for part in tl.range(1, count, loop_unroll_factor=2):
        product += tl.load(parts + part * plane)
    return product


@triton.jit
def _load_points(
    state: tl.tensor, layout: Layout, points: tl.tensor, columns: tl.tensor, job: tl.constexpr
) -> tl.tensor:
    stored = address_operands(state + layout.by_row, job.width, points[:, None], columns[None, :], job)
    x = tl.load(stored).to(state.dtype.element_ty)
    if job.precision == FLOAT32:
        x = (x + tl.load(stored + job.width).to(tl.float32)) * tl.load(state + layout.row_scale + points)[:, None]
    return x


@triton.jit
def _store_z_gradient(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    product: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    discreteness: tl.tensor,
    size: Size,
    layout: Layout,
    backward: BackwardLayout,
    job: tl.constexpr,
) -> None:
    """`discreteness` is that term's weight times the number of shards."""
    x = _load_points(state, layout, rows, columns, job)
    sums = sum_columns(scratch + backward.row_sums, tl.cdiv(layout.classes, layout.chunk), layout.batch, rows, 16)
    gradient = 2 * (sums[:, None] * x - product)
    if job.row_terms:
        factor = to_scalar(discreteness, state) * tl.load(grad) * tl.load(state + layout.scalars)
        offset = 1 - 2 * tl.load(state + layout.center + columns)
        gradient += (factor * tl.load(state + layout.row_weight + rows))[:, None] * (offset[None, :] - 2 * x)
    pointers, mask = address_rows(out, rows, size.batch, columns, size.width, job.packed)
    tl.store(pointers, gradient, mask)


@triton.jit
def _store_p_gradient(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    product: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    size: Size,
    layout: Layout,
    backward: BackwardLayout,
    job: tl.constexpr,
) -> None:
    x = _load_points(state, layout, layout.batch + classes, columns, job)
    sums = sum_columns(scratch + backward.column_sums, layout.batch // job.distance.rows, layout.classes, classes, 16)
    gradient = 2 * (sums[:, None] * x - product)
    if job.row_terms:
        by_offset = tl.load(grad) * tl.load(state + layout.scalars + 2)
        gradient += by_offset * (x - tl.load(state + layout.mean + columns)[None, :])
    pointers, mask = address_rows(out, classes, size.classes, columns, size.width, job.packed)
    tl.store(pointers, gradient, mask)
