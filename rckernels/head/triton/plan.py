"""From a shape to its buffers and launches. A plan is computed once for each shape, and holds no tensor of a call."""

import functools
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from rckernels.head.backend import LossInputs, LossOptions, Processes
from rckernels.head.triton import backward, few_classes, forward, layout, prepare, tuning
from rckernels.head.triton.input_errors import get_error_buffer
from rckernels.head.triton.launch import Kernel, get_kernel
from rckernels.head.triton.layout import BackwardLayout, FewClassJob, Job, Layout, Size, Tile
from rckernels.head.triton.tuning import BFLOAT16, BLOCK, FLOAT16, FLOAT32, FLOAT64, FewClassTuning, Tuning

DISTANCE, MEMBERSHIP, COUNTS, LOSS = map(int, layout.OPS)
MAX_INT32 = 2**31 - 1  # labels, loop counters and the grid are 32-bit

type Outputs = tuple[Tensor, Tensor, Tensor]  # the gradients of z, the prototypes and the radii


class Signature(NamedTuple):
    """The dtypes of a call."""

    z: torch.dtype
    prototypes: torch.dtype
    radii: torch.dtype
    result: torch.dtype
    product: torch.dtype | None  # of autocast
    flat: bool  # the gradients are in `result`, not in their inputs' dtypes

    def get_gradient_dtypes(self) -> tuple[torch.dtype, ...]:
        return (self.result,) * 3 if self.flat else self[:3]


class GeneralPlan:
    """Any op at any shape, on padded copies of the inputs."""

    def __init__(self, size: Size, job: Job, tuned: Tuning, dtypes: Signature, device: torch.device) -> None:
        self.size, self.job, self.errors = size, job, get_error_buffer(device)
        self.layout, self.state_size = _create_layout(size, job, tuned)
        self.backward_layout, self.scratch_size = _create_backward_layout(self.layout, job, tuned)
        self._chunk_count = cdiv(self.layout.classes, self.layout.chunk)
        self._tile_tasks = self.layout.batch // job.distance.rows * self._chunk_count
        point_count = self.layout.batch + self.layout.classes
        if max(point_count * job.width // BLOCK**2, point_count, job.width, self._tile_tasks) > MAX_INT32:
            raise ValueError(f"{size} is too large for one call on a GPU, where sizes and tiles must number under 2^31")

        def get(function: Any, *types: torch.dtype, tile: Tile | None = None, more: tuple = ()) -> Kernel:
            options = (tile.warps, tile.stages, tile.registers) if tile else (4, 1)
            return get_kernel(function, (dtypes.result, *types), (job, *more), *options)

        result, gradients = dtypes.result, dtypes.get_gradient_dtypes()
        target = torch.int64 if job.op >= COUNTS else result
        self._direct_z = self.backward_layout.z_depth >= self.layout.classes
        self._direct_p = self.backward_layout.p_depth >= self.layout.batch
        direct = self._direct_z, self._direct_p
        self._center = get(prepare.choose_center, dtypes.prototypes)
        self._prepare = get(prepare.prepare_inputs, *dtypes[:3], target, result, torch.int64)
        self._matrix = get(forward.write_matrix, result, tile=replace(job.distance, warps=8))  # 4 would spill
        self._nearest = get(forward.find_nearest, result, torch.int64, tile=job.distance)
        self._sum = get(forward.sum_tiles, tile=job.distance)
        self._reduce = get(forward.reduce_tiles, result)
        self._criterion = get_kernel(forward.apply_criterion, (result,))
        self._loss = get(forward.write_loss, result)
        # Splitting 128 rows of slopes among 4 warps would spill registers.
        is_large_split = job.precision == FLOAT32 and job.distance.rows > BLOCK
        slope_tile = replace(job.distance, warps=8) if is_large_split else job.distance
        self._slopes = get(backward.write_slopes, result, result, tile=slope_tile)
        self._multiply = get(backward.multiply_slopes, result, result, *gradients[:2], tile=job.gradient, more=direct)
        self._finish = get(backward.finish_gradients, result, result, *gradients)

    def prepare(self, state: Tensor, inputs: LossInputs, ignore_index: int) -> None:
        """`state` stands in for each tensor that the op lacks."""
        z, prototypes, radii, target, class_weights = inputs
        sizes = self.size, self.layout
        self.errors.raise_pending_error()
        self._center(1 + cdiv(self.layout.classes, prepare.CLEARED_CLASSES.value), (state, prototypes), *sizes)
        weights = state if class_weights is None else class_weights
        tensors = state, z, prototypes, radii, target if self.job.op >= COUNTS else state, weights, self.errors.tensor
        self._prepare((self.layout.batch + self.layout.classes) // BLOCK, tensors, ignore_index, *sizes)
        if state.is_cpu:
            self.errors.raise_pending_error()

    def forward(
        self, state: Tensor, out: Tensor, inputs: LossInputs, options: LossOptions, processes: Processes | None
    ) -> None:
        job, sizes = self.job, (self.size, self.layout)
        self.prepare(state, inputs, options.ignore_index)
        if job.op <= MEMBERSHIP:
            self._matrix(self._tile_tasks, (state, out), *sizes)
            return
        self._sum(self._tile_tasks, (state,), options, *sizes)
        class_blocks = self.layout.classes // BLOCK
        row_tasks = job.width // forward.MEAN_COLUMNS.value + self.layout.batch // BLOCK
        self._reduce(class_blocks + job.row_terms * row_tasks, (state, out), options, *sizes)
        if processes is not None:
            processes.all_reduce(self._collect_totals(state))
            self._criterion(class_blocks, (state,), options, *sizes)
        if job.op == LOSS:
            self._loss(1, (state, out), options, *sizes)

    def backward(
        self, state: Tensor, grad: Tensor, outputs: Outputs, inputs: LossInputs, options: LossOptions, shard_count: int
    ) -> None:
        job, (batch, classes, *_), (slab, z_depth, p_depth, *_) = self.job, self.layout, self.backward_layout
        buffers = state, state.new_empty(self.scratch_size), grad
        sizes = self.size, self.layout, self.backward_layout
        grad_strides, discreteness = grad.stride() or (0, 0), options.discreteness * shard_count
        for first_row in range(0, batch, slab):
            row_count = min(slab, batch - first_row)
            tasks = row_count // job.distance.rows * self._chunk_count
            self._slopes(tasks, buffers, grad_strides, options, shard_count, first_row, *sizes)
            line_count = classes * cdiv(row_count, p_depth) + row_count * cdiv(classes, z_depth)
            tasks = line_count // job.gradient.rows * (job.width // job.gradient.columns)
            self._multiply(tasks, (*buffers, *outputs[:2]), discreteness, first_row, *sizes)
        z_tasks = 0 if self._direct_z else batch * job.width // BLOCK**2
        p_tasks = 0 if self._direct_p else classes * job.width // BLOCK**2
        self._finish(z_tasks + p_tasks + classes // BLOCK, (*buffers, *outputs), discreteness, z_tasks, p_tasks, *sizes)

    def find_nearest(self, state: Tensor) -> Tensor:
        """Return each row's nearest class, after `prepare`."""
        batch, classes, *_ = self.layout
        row_tiles = batch // self.job.distance.rows
        chunk_count = cdiv(4 * tuning.MULTIPROCESSOR_COUNT, row_tiles)
        chunk_size = _divide_evenly(classes, cdiv(classes, chunk_count), self.job.distance.columns)
        minima = state.new_empty(cdiv(classes, chunk_size), batch)
        indices = torch.empty_like(minima, dtype=torch.int64)
        self._nearest(row_tiles * len(minima), (state, minima, indices), chunk_size, self.layout)
        return indices.gather(0, minima.argmin(0, keepdim=True))[0, : self.size.batch].clone()

    def _collect_totals(self, state: Tensor) -> Tensor:
        row_blocks, class_blocks = self.layout.batch // BLOCK, self.layout.classes // BLOCK
        totals = state.narrow(0, self.layout.totals, 4 * self.size.classes + 2)
        totals[-2] = state.narrow(0, self.layout.row_loss, self.job.row_terms * row_blocks).sum()
        totals[-1] = state.narrow(0, self.layout.block_totals + row_blocks + class_blocks, row_blocks).sum()
        return totals


class FewClassPlan:
    """The loss of one process, on the inputs in place."""

    def __init__(
        self, size: Size, precision: int, weighted: bool, tuned: FewClassTuning, dtypes: Signature, device: torch.device
    ) -> None:
        classes, width = tuning.pad_few_class_size(size)
        self.size, self.errors, self._is_interpreted = size, get_error_buffer(device), device.type == "cpu"
        self._programs = min(cdiv(size.batch, tuned.rows), tuned.max_programs)
        packed, single = size.width % 8 == 0, self._programs == 1
        job = FewClassJob(precision, tuned.rows, classes, width, packed, weighted, single, tuned.stages)
        scalars = few_classes.SCALARS.value
        self.state_size = width + 2 * classes + scalars + self._programs * (3 * classes + scalars)
        self._scratch_size = self._programs * classes * (width + 1)
        self._sum_tasks = size.classes * width // few_classes.SUMMED_COLUMNS.value + 1

        result, gradients = dtypes.result, dtypes.get_gradient_dtypes()
        inputs, options = (*dtypes[:3], torch.int64, result), ((job,), tuned.warps, 1, tuned.registers)
        self._sum = get_kernel(few_classes.sum_rows, (result, result, *inputs, torch.int64), *options)
        self._sum_loss = get_kernel(few_classes.sum_loss_parts, (result, result), (job,), 8)
        self._differentiate = get_kernel(
            few_classes.differentiate_rows, (*(result,) * 3, *inputs, *gradients), *options
        )
        self._sum_gradients = get_kernel(few_classes.sum_gradient_parts, (result, *gradients[1:]), (job,))

    def forward(
        self, state: Tensor, out: Tensor, inputs: LossInputs, options: LossOptions, processes: Processes | None
    ) -> None:
        z, prototypes, radii, target, class_weights = inputs
        errors, weights = self.errors, state if class_weights is None else class_weights
        errors.raise_pending_error()
        self._sum(
            self._programs, (state, out, z, prototypes, radii, target, weights, errors.tensor), options, self.size
        )
        if self._programs > 1:
            self._sum_loss(1, (state, out), self._programs, options, self.size)
        if self._is_interpreted:
            errors.raise_pending_error()

    def backward(
        self, state: Tensor, grad: Tensor, outputs: Outputs, inputs: LossInputs, options: LossOptions, shard_count: int
    ) -> None:
        z, prototypes, radii, target, class_weights = inputs
        scratch = state.new_empty(self._scratch_size) if self._programs > 1 else state
        weights = state if class_weights is None else class_weights
        tensors = state, scratch, grad, z, prototypes, radii, target, weights, *outputs
        self._differentiate(self._programs, tensors, options, self.size)
        if self._programs > 1:
            self._sum_gradients(self._sum_tasks, (scratch, *outputs[1:]), self._programs, self.size)


type Plan = GeneralPlan | FewClassPlan


@functools.lru_cache(maxsize=1024)
def get_plan(
    op: int,
    z_shape: tuple[int, int],
    class_count: int,
    dtypes: tuple,
    device: torch.device,
    gradients: bool,
    relu: bool,
    row_terms: bool = False,
    weighted: bool = False,
    sharded: bool = False,
) -> Plan:
    """`dtypes` has the fields of a `Signature`, and is a plain tuple because that is faster to build."""
    size, signature = Size(z_shape[0], class_count, z_shape[1]), Signature(*dtypes)
    precision = _choose_precision(signature, device)
    if op == LOSS and not sharded and (few := tuning.choose_few_class_tuning(size, precision, device)):
        return FewClassPlan(size, precision, weighted, few, signature, device)
    tuned = tuning.choose_tuning(size, precision, device)
    width = _round_up(size.width, tuned.gradient.columns)
    distance = replace(tuned.distance, depth=min(tuned.distance.depth, width & -width))
    flags = precision < FLOAT32 and distance.depth == width, gradients, relu, row_terms, weighted, sharded
    job = Job(op, precision, width, size.width % 8 == 0, distance, tuned.gradient, *flags)
    return GeneralPlan(size, job, tuned, signature, device)


def _choose_precision(dtypes: Signature, device: torch.device) -> int:
    if dtypes.result == torch.float64:
        return FLOAT64
    # Flat gradients are computed before the loss scale is known, and float16 slopes would underflow without it.
    if dtypes.product == torch.float16 and not dtypes.flat:
        return FLOAT16
    has_bfloat16 = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
    return BFLOAT16 if dtypes.product == torch.bfloat16 and has_bfloat16 else FLOAT32


def _round_up(value: int, unit: int) -> int:
    return cdiv(value, unit) * unit


def _divide_evenly(length: int, max_part: int, unit: int) -> int:
    """Return the size of each of the fewest equal parts of `length` that are about `max_part` or less."""
    return _round_up(cdiv(length, cdiv(length, _round_up(max_part, unit))), unit)


def _get_padding_unit(job: Job) -> int:
    return max(BLOCK, job.distance.rows, job.distance.columns, job.gradient.rows)


def _count_operand_elements(count: int, job: Job) -> int:
    """Return the buffer elements that `count` operands take."""
    return count // 2 if job.precision < FLOAT32 else count


def _assign_offsets(lengths: dict[str, int]) -> tuple[dict[str, int], int]:
    *offsets, end = accumulate((_round_up(length, 64) for length in lengths.values()), initial=0)
    return dict(zip(lengths, offsets, strict=True)), end


def _create_layout(size: Size, job: Job, tuned: Tuning) -> tuple[Layout, int]:
    batch, classes = _round_up(size.batch, _get_padding_unit(job)), _round_up(size.classes, _get_padding_unit(job))
    points, row_tiles, is_split = batch + classes, batch // job.distance.rows, job.precision == FLOAT32
    max_chunk = cdiv(classes, max(tuned.distance_tasks // row_tiles, 1)) if job.resident else 1
    chunk = _divide_evenly(classes, max_chunk, job.distance.columns)
    offsets, end = _assign_offsets(
        {
            "center": job.width,
            "by_row": _count_operand_elements(points * job.width, job),
            "row_scale": is_split * points,
            "by_block": is_split * job.gradients * points * job.width,
            "block_scale": points // BLOCK,
            "norm": points,
            "label": batch,
            "row_weight": batch,
            "members": classes,
            "falloff": classes,
            "block_totals": 2 * points // BLOCK,
            "block_sum": classes // BLOCK * job.width,
            "mean": job.width,
            "discreteness": batch,
            "row_parts": job.row_terms * 4 * cdiv(classes, chunk) * batch,
            "column_parts": (job.op >= COUNTS) * 2 * row_tiles * classes,
            "row_slopes": 4 * batch,
            "column_slopes": 2 * classes,
            "row_loss": batch // BLOCK,
            "information": classes // BLOCK,
            "totals": job.sharded * (4 * classes + 2),
            "scalars": 3,
        }
    )
    return Layout(batch, classes, chunk, **offsets), end


def _create_backward_layout(forward_layout: Layout, job: Job, tuned: Tuning) -> tuple[BackwardLayout, int]:
    batch, classes, chunk, *_ = forward_layout
    row_bytes = classes * {FLOAT32: 4, FLOAT64: 8}.get(job.precision, 2)
    slab = _divide_evenly(batch, max(tuned.slab_bytes // row_bytes, job.width), _get_padding_unit(job))
    work = 2 * slab * classes * job.width // (job.gradient.rows * job.gradient.columns)
    depth = min(max(cdiv(work, tuned.gradient_tasks), 4 * BLOCK), tuned.max_depth)
    unit = max(BLOCK, job.gradient.depth)
    z_depth, p_depth = _divide_evenly(classes, depth, unit), _divide_evenly(slab, depth, unit)
    offsets, end = _assign_offsets(
        {
            "row_sums": cdiv(classes, chunk) * batch,
            "column_sums": 2 * batch // job.distance.rows * classes,
            "slopes": _count_operand_elements(slab * classes, job),
            "slope_scale": slab // job.distance.rows * (classes // job.distance.columns),
            "z_parts": (z_depth < classes) * cdiv(classes, z_depth) * batch * job.width,
            "p_parts": (p_depth < batch) * cdiv(slab, p_depth) * classes * job.width,
        }
    )
    return BackwardLayout(slab, z_depth, p_depth, **offsets), end
