"""Sums in a fixed order, and matrix products in each precision.

For an exact product, a float32 times a power of two is split into a high and a low float16, which keep 22 of its 24
bits. Each row of a split matrix holds its high parts and then its low parts. Other precisions are stored unscaled.
"""

import triton
import triton.language as tl

from rckernels.head.triton.layout import BFLOAT16, FLOAT32, FLOAT64, Layout

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def index_range(index: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return tl.arange(0, length) + index * length


@triton.jit
def to_scalar(value: float, buffer: tl.tensor) -> tl.tensor:
    return tl.full((), value, buffer.dtype.element_ty)


@triton.jit
def as_int32(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def as_operands(pointer: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if precision == BFLOAT16:
        pointer = pointer.to(tl.pointer_type(tl.bfloat16))
    elif precision != FLOAT64:
        pointer = pointer.to(tl.pointer_type(tl.float16))
    return pointer


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def get_padding_distance(buffer: tl.tensor) -> tl.tensor:
    """The distance to a padding class: never the nearest, yet finite, so that a weight of 0 removes it from sums."""
    if buffer.dtype.element_ty == tl.float64:
        distance = tl.full((), 1e307, tl.float64)
    else:
        distance = tl.full((), 1e38, tl.float32)
    return distance


@triton.jit
def sum_vector(pointer: tl.tensor, count: tl.tensor) -> tl.tensor:
    sums = tl.zeros((1024,), pointer.dtype.element_ty)
    for start in range(0, count, 1024):
        index = start + tl.arange(0, 1024)
        sums += tl.load(pointer + index, index < count, 0.0)
    return tl.sum(sums)


@triton.jit
def sum_columns(
    pointer: tl.tensor, row_count: tl.tensor, pitch: tl.tensor, columns: tl.tensor, step: tl.constexpr
) -> tl.tensor:
    """Sum some columns of a `[row_count, pitch]` matrix, loading `step` rows at a time."""
    sums = tl.zeros((step, columns.shape[0]), pointer.dtype.element_ty)
    for start in range(0, row_count, step):
        rows = start + tl.arange(0, step)[:, None]
        sums += tl.load(pointer + rows * pitch + columns[None, :], rows < row_count, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def address_rows(
    matrix: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, width: tl.tensor, packed: tl.constexpr
) -> tuple:
    """Return the pointers to a tile of a caller's contiguous `[row_count, width]` matrix, and their mask."""
    if packed:
        width = width // 8 * 8  # tells the compiler that it may vectorise
        pointers = tl.multiple_of(matrix + rows[:, None] * width + columns[None, :], (1, 16))
    else:
        pointers = matrix + rows[:, None] * width + columns[None, :]
    return pointers, (rows < row_count)[:, None] & (columns < width)[None, :]


@triton.jit
def compute_scales(largest: tl.tensor) -> tuple:
    """Return the power of two that takes the float32 `largest` to just under 2^15, and its inverse."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 255, 15)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def address_operands(
    matrix: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor, job: tl.constexpr
) -> tl.tensor:
    """Return pointers into a matrix of operands. In a split matrix the low parts are `width` further on."""
    parts: tl.constexpr = 2 if job.precision == FLOAT32 else 1
    return as_operands(matrix, job.precision) + rows * (parts * width) + columns


@triton.jit
def store_operands(pointers: tl.tensor, width: tl.tensor, x: tl.tensor, job: tl.constexpr) -> None:
    high = x.to(pointers.dtype.element_ty)
    tl.store(pointers, high)
    if job.precision == FLOAT32:
        tl.store(pointers + width, (x - high.to(tl.float32)).to(tl.float16))


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Return `accumulator + a @ b`, with no rounding of the operands."""
    if a.dtype.primitive_bitwidth > 16:
        accumulator = tl.dot(a, b, accumulator, input_precision="ieee", out_dtype=accumulator.dtype)
    else:
        if INTERPRETED:  # whose bfloat16 product is wrong
            a, b = a.to(tl.float32), b.to(tl.float32)
        accumulator = tl.dot(a, b, accumulator)
    return accumulator


@triton.jit
def multiply_split(a: tl.tensor, a_width: tl.tensor, b: tl.tensor, b_width: tl.tensor) -> tl.tensor:
    """Multiply two tiles of split matrices, given by pointers.

    Tensor cores truncate as they add, which would bias a long sum. So the small terms go first, and the caller adds
    up the tiles' products with ordinary rounding.
    """
    a_high, b_high = tl.load(a), tl.load(b)
    product = tl.dot(tl.load(a + a_width), b_high)
    product = tl.dot(a_high, tl.load(b + b_width), product)
    return tl.dot(a_high, b_high, product)


@triton.jit
def load_row_operands(state: tl.tensor, layout: Layout, rows: tl.tensor, job: tl.constexpr) -> tl.tensor:
    """Return the tile of z if `job.resident`, else its pointers."""
    z = address_operands(
        state + layout.by_row, job.width, rows[:, None], tl.arange(0, job.distance.depth)[None, :], job
    )
    if job.resident:
        z = tl.load(z)
    return z


@triton.jit
def compute_distances(
    state: tl.tensor, layout: Layout, z: tl.tensor, rows: tl.tensor, first_class: tl.tensor, job: tl.constexpr
) -> tl.tensor:
    """Return a tile of squared distances. `z` is the result of `load_row_operands`."""
    first_point = layout.batch + first_class
    columns, inner = tl.arange(0, job.distance.columns), tl.arange(0, job.distance.depth)
    p = address_operands(state + layout.by_row, job.width, first_point, 0, job)
    p += columns[None, :] * (job.width * (2 if job.precision == FLOAT32 else 1)) + inner[:, None]
    dot = tl.full((rows.shape[0], job.distance.columns), 0, state.dtype.element_ty)
    if job.precision == FLOAT32:
        for start in range(0, job.width, job.distance.depth):
            dot += multiply_split(z + start, job.width, p + start, job.width)
        dot *= tl.load(state + layout.row_scale + rows)[:, None]
        dot *= tl.load(state + layout.row_scale + first_point + columns)[None, :]
    elif job.resident:
        dot = multiply(z, tl.load(p), dot)
    else:
        for start in range(0, job.width, job.distance.depth):
            dot = multiply(tl.load(z + start), tl.load(p + start), dot)
    partial = tl.load(state + layout.norm + rows)[:, None] - 2 * dot
    return relu(partial + tl.load(state + layout.norm + first_point + columns)[None, :])
