"""The loss when one tile holds every prototype. It reads z in place, once in each pass, and stores nothing per row.

`state` holds, in this order: the center `[width]`; the slopes by own and other memberships `[2, classes]`; SCALARS
values; and for each program TP, FP and the member count `[3, classes]`, then SCALARS values of which two are used.
"""

import triton
import triton.language as tl

from rckernels.head.backend import LossOptions
from rckernels.head.triton.arithmetic import (
    address_rows,
    as_operands,
    get_padding_distance,
    index_range,
    multiply,
    relu,
    sum_columns,
)
from rckernels.head.triton.inputs import (
    is_center_accepted,
    load_labels,
    load_radii,
    load_row_weights,
    propose_center,
    report_labels,
    report_radii,
)
from rckernels.head.triton.layout import FLOAT32, Size
from rckernels.head.triton.terms import (
    complete_counts,
    compute_count_slopes,
    compute_information,
    compute_row_slopes,
    compute_row_terms,
    compute_separation,
    compute_softmax_rate,
    invert_total_weight,
    split_memberships,
)

SCALARS = tl.constexpr(16)
INVERSE_WEIGHT, SEPARATION, BY_RADIUS, BY_OFFSET = map(tl.constexpr, range(4))
SUMMED_COLUMNS = tl.constexpr(32)  # by one program of `sum_gradient_parts`


@triton.jit
def sum_rows(
    state: tl.tensor,
    out: tl.tensor,
    z: tl.tensor,
    prototypes: tl.tensor,
    radii: tl.tensor,
    target: tl.tensor,
    class_weights: tl.tensor,
    errors: tl.tensor,
    options: LossOptions,
    size: Size,
    job: tl.constexpr,
) -> None:
    """Sum the counts and the row terms over this program's tiles of rows."""
    classes, columns = tl.arange(0, job.classes), tl.arange(0, job.width)
    center, first_gain, second_gain, third_gain = propose_center(prototypes, columns, size, tl.float32, job.packed)
    center = tl.where(is_center_accepted(first_gain, second_gain, third_gain), center, 0.0)
    _, p = _load_operands(state, prototypes, classes, size.classes, center, size, job)
    p_norm = _compute_norms(p)
    radius, falloff, is_invalid_radius = load_radii(radii, classes, size, tl.float32)
    scalars = state + job.width + 2 * job.classes
    if tl.program_id(0) == 0:
        report_radii(errors, classes, is_invalid_radius)
        mean = tl.sum(p.to(tl.float32), 0) / size.classes
        terms = compute_separation(tl.sum(radius), tl.sum(p_norm), tl.sum(mean * mean), options, size)
        tl.store(state + columns, center)
        for index in tl.static_range(3):
            tl.store(scalars + SEPARATION + index, terms[index])
    p_norm = tl.where(classes < size.classes, p_norm, get_padding_distance(state))

    tp = tl.full((job.classes,), 0, tl.float32)
    fp = tl.full((job.classes,), 0, tl.float32)
    member_count = tl.full((job.classes,), 0, tl.float32)
    row_loss = tl.full((job.rows,), 0, tl.float32)
    total_weight = tl.full((job.rows,), 0, tl.float32)
    tile_count = tl.cdiv(size.batch, job.rows).to(tl.int32)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), num_stages=job.stages):
        rows = index_range(tl.cast(tile, tl.int64), job.rows)
        given, x = _load_operands(state, z, rows, size.batch, center, size, job)
        label, is_invalid_label, given_label = load_labels(target, rows, options.ignore_index, size)
        report_labels(errors, given_label, is_invalid_label, options.ignore_index, size)
        weight, own = load_row_weights(class_weights, label, job.weighted), label[:, None] == classes[None, :]
        distance = _compute_distances(x, tl.where(is_invalid_label, float("nan"), _compute_norms(x)), p, p_norm)
        own_membership, other_membership = split_memberships(distance, falloff, label, own)
        tp += tl.sum(own_membership, 0)
        fp += tl.sum(other_membership, 0)
        member_count += tl.sum(own.to(tl.float32), 0)
        loss = _reduce_distances(distance, own, options, size)[1][0]
        row_loss += weight * (loss + tl.full((), options.discreteness, tl.float32) * tl.sum(given * (1 - given), 1))
        total_weight += weight

    if job.single:
        _store_loss(state, out, tp, fp, member_count, tl.sum(row_loss), tl.sum(total_weight), options, size, job)
    else:
        part = scalars + SCALARS + tl.program_id(0) * (3 * job.classes + SCALARS)
        tl.store(part + classes, tp)
        tl.store(part + job.classes + classes, fp)
        tl.store(part + 2 * job.classes + classes, member_count)
        sums = tl.where(tl.arange(0, 2) == 0, tl.sum(row_loss), tl.sum(total_weight))
        tl.store(part + 3 * job.classes + tl.arange(0, 2), sums)


@triton.jit
def sum_loss_parts(
    state: tl.tensor, out: tl.tensor, part_count: int, options: LossOptions, size: Size, job: tl.constexpr
) -> None:
    """One program: add up the sums of `sum_rows`, and store the loss."""
    classes, parts = tl.arange(0, job.classes), state + job.width + 2 * job.classes + SCALARS
    pitch: tl.constexpr = 3 * job.classes + SCALARS
    step: tl.constexpr = 4096 // job.classes
    tp = sum_columns(parts, part_count, pitch, classes, step)
    fp = sum_columns(parts + job.classes, part_count, pitch, classes, step)
    member_count = sum_columns(parts + 2 * job.classes, part_count, pitch, classes, step)
    row_loss, total_weight = tl.split(sum_columns(parts + 3 * job.classes, part_count, pitch, tl.arange(0, 2), 512))
    _store_loss(state, out, tp, fp, member_count, row_loss, total_weight, options, size, job)


@triton.jit
def differentiate_rows(
    state: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    z: tl.tensor,
    prototypes: tl.tensor,
    radii: tl.tensor,
    target: tl.tensor,
    class_weights: tl.tensor,
    z_gradient: tl.tensor,
    p_gradient: tl.tensor,
    radii_gradient: tl.tensor,
    options: LossOptions,
    size: Size,
    job: tl.constexpr,
) -> None:
    """Write the gradient of this program's rows of z, and their part of the other two: `[classes, width + 1]`."""
    classes, columns = tl.arange(0, job.classes), tl.arange(0, job.width)
    real, center, factor = classes < size.classes, tl.load(state + columns), tl.load(grad)
    _, p = _load_operands(state, prototypes, classes, size.classes, center, size, job)
    p_norm = tl.where(real, _compute_norms(p), get_padding_distance(state))
    falloff = load_radii(radii, classes, size, tl.float32)[1]
    by_own = factor * tl.load(state + job.width + classes)
    by_other = factor * tl.load(state + job.width + job.classes + classes)
    scalars = state + job.width + 2 * job.classes
    row_factor = factor * tl.load(scalars + INVERSE_WEIGHT)

    product = tl.full((job.width, job.classes), 0, tl.float32)  # (Gᵀ z)ᵀ
    column_sum = tl.full((job.classes,), 0, tl.float32)
    moment = tl.full((job.classes,), 0, tl.float32)
    tile_count = tl.cdiv(size.batch, job.rows).to(tl.int32)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), num_stages=job.stages):
        rows = index_range(tl.cast(tile, tl.int64), job.rows)
        x = _load_operands(state, z, rows, size.batch, center, size, job)[1]
        label = load_labels(target, rows, options.ignore_index, size)[0]
        weight = row_factor * load_row_weights(class_weights, label, job.weighted)
        own = label[:, None] == classes[None, :]
        distance = _compute_distances(x, _compute_norms(x), p, p_norm)
        slope = compute_count_slopes(distance, falloff, label, own, by_own, by_other)
        moment += tl.sum(slope * distance, 0)
        numerator, terms = _reduce_distances(distance, own, options, size)
        row_slope = compute_row_slopes(own, numerator, weight * terms[1], weight * terms[2], weight * terms[3])
        slope += tl.where(real[None, :], row_slope, 0.0)
        column_sum += tl.sum(slope, 0)
        operand = slope.to(p.dtype)
        product = multiply(tl.trans(x), operand, product)

        discreteness = weight * tl.full((), options.discreteness, tl.float32)
        gradient = (tl.sum(slope, 1) - discreteness)[:, None] * x.to(tl.float32)
        gradient += discreteness[:, None] * (0.5 - center)[None, :]
        gradient = 2 * (gradient - multiply(operand, p, tl.full((job.rows, job.width), 0, tl.float32)))
        pointers, mask = address_rows(z_gradient, rows, size.batch, columns, size.width, job.packed)
        tl.store(pointers, gradient, mask)

    # Loaded again, since a copy held through the loop would spill.
    center = tl.load(state + columns, volatile=True)
    points = _load_operands(state, prototypes, classes, size.classes, center, size, job)[1].to(tl.float32)
    p_part = 2 * (column_sum[:, None] * points - tl.trans(product))
    radii_part = -moment * falloff * size.width
    if tl.program_id(0) == 0:
        p_part += factor * tl.load(scalars + BY_OFFSET) * (points - (tl.sum(points, 0) / size.classes)[None, :])
        radii_part += factor * tl.load(scalars + BY_RADIUS)
    if job.single:
        p_pointers, p_mask = address_rows(p_gradient, classes, size.classes, columns, size.width, job.packed)
        tl.store(p_pointers, p_part, p_mask)
        tl.store(radii_gradient + classes, radii_part, real)
    else:
        part = scratch + tl.program_id(0) * (job.classes * (job.width + 1))
        tl.store(part + classes[:, None] * job.width + columns[None, :], p_part)
        tl.store(part + job.classes * job.width + classes, radii_part)


@triton.jit
def sum_gradient_parts(
    scratch: tl.tensor, p_gradient: tl.tensor, radii_gradient: tl.tensor, part_count: int, size: Size, job: tl.constexpr
) -> None:
    """Add up the parts of `differentiate_rows`. The last program does the radii."""
    pitch: tl.constexpr = job.classes * (job.width + 1)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        classes = tl.arange(0, job.classes)
        radii_sums = sum_columns(scratch + job.classes * job.width, part_count, pitch, classes, 2048 // job.classes)
        tl.store(radii_gradient + classes, radii_sums, classes < size.classes)
    else:
        index = index_range(tl.program_id(0), SUMMED_COLUMNS)
        row, column = index // job.width, index % job.width
        sums = sum_columns(scratch, part_count, pitch, index, 64)
        tl.store(p_gradient + row * size.width + column, sums, column < size.width)


@triton.jit
def _load_operands(
    state: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    center: tl.tensor,
    size: Size,
    job: tl.constexpr,
) -> tuple:
    """Return whole rows as given, and centered in the precision of the products. Padding is 0 in both."""
    pointers, mask = address_rows(matrix, rows, row_count, tl.arange(0, job.width), size.width, job.packed)
    given = tl.load(pointers, mask, 0.0).to(tl.float32)
    x = tl.where((rows < row_count)[:, None], given - center[None, :], 0.0)
    if job.precision != FLOAT32:
        x = x.to(as_operands(state, job.precision).dtype.element_ty)
    return given, x


@triton.jit
def _compute_norms(operands: tl.tensor) -> tl.tensor:
    x = operands.to(tl.float32)
    return tl.sum(x * x, 1)


@triton.jit
def _compute_distances(x: tl.tensor, x_norm: tl.tensor, p: tl.tensor, p_norm: tl.tensor) -> tl.tensor:
    dot = multiply(x, tl.trans(p), tl.zeros((x.shape[0], p.shape[0]), tl.float32))
    return relu(x_norm[:, None] - 2 * dot + p_norm[None, :])


@triton.jit
def _reduce_distances(distance: tl.tensor, own: tl.tensor, options: LossOptions, size: Size) -> tuple:
    """Return the softmax's numerators, and the result of `compute_row_terms`."""
    real = (tl.arange(0, distance.shape[1]) < size.classes)[None, :]
    nearest = tl.min(distance, 1)
    numerator = tl.exp2((nearest[:, None] - distance) * compute_softmax_rate(options, size, tl.float32))
    own_distance, others = tl.sum(tl.where(own, distance, 0.0), 1), tl.sum(tl.where(real & ~own, distance, 0.0), 1)
    mass = tl.sum(tl.where(real, numerator, 0.0), 1)
    return numerator, compute_row_terms(own_distance, others, nearest, mass, options, size)


@triton.jit
def _store_loss(
    state: tl.tensor,
    out: tl.tensor,
    tp: tl.tensor,
    fp: tl.tensor,
    member_count: tl.tensor,
    row_loss: tl.tensor,
    total_weight: tl.tensor,
    options: LossOptions,
    size: Size,
    job: tl.constexpr,
) -> None:
    classes, scalars = tl.arange(0, job.classes), state + job.width + 2 * job.classes
    counts = complete_counts(tp, fp, member_count, tl.sum(member_count))
    information, by_own, by_other = compute_information(counts, classes < size.classes, options, size)
    inverse_weight = invert_total_weight(total_weight)
    tl.store(state + job.width + classes, by_own)
    tl.store(state + job.width + job.classes + classes, by_other)
    tl.store(scalars + INVERSE_WEIGHT, inverse_weight)
    tl.debug_barrier()  # a single program stored the separation term itself
    tl.store(out, information + row_loss * inverse_weight + tl.load(scalars + SEPARATION))
