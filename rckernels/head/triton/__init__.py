"""The Triton back end of the head: the functions of `rckernels.head.backend.Backend`. See docs/gpu-head.md."""

from typing import Any, cast

import torch
from torch import Tensor

from rckernels.head import definition
from rckernels.head.backend import Gradients, LossInputs, LossOptions, Processes
from rckernels.head.triton.criterion import criterion_backward, criterion_forward
from rckernels.head.triton.launch import get_kernel
from rckernels.head.triton.plan import BLOCK, COUNTS, DISTANCE, LOSS, MEMBERSHIP, GeneralPlan, Plan, get_plan

NO_LOSS = LossOptions(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0, False)


def squared_distance(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> Tensor:
    out = z.new_empty(len(z), len(prototypes), dtype=dtype)
    return _run_forward(DISTANCE, out, _add_placeholders(z, prototypes))


def squared_distance_backward(grad: Tensor, z: Tensor, prototypes: Tensor) -> Gradients:
    return _run_backward(DISTANCE, grad, _add_placeholders(z, prototypes))[:2]


def nearest_prototype(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    inputs = _add_placeholders(z, prototypes)
    plan = _get_general_plan(DISTANCE, inputs, dtype, False, False)
    state = z.new_empty(plan.state_size, dtype=dtype)
    plan.prepare(state, _make_dense(inputs), 0)
    indices = plan.find_nearest(state)
    with torch.autocast(z.device.type, enabled=False):
        return definition.compute_distance_to(z.to(dtype), prototypes, indices), indices


def membership(z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool, dtype: torch.dtype) -> Tensor:
    out = z.new_empty(len(z), len(prototypes), dtype=dtype)
    return _run_forward(MEMBERSHIP, out, _add_placeholders(z, prototypes, radii), relu)


def membership_backward(grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool) -> Gradients:
    return _run_backward(MEMBERSHIP, grad, _add_placeholders(z, prototypes, radii), relu)


def soft_confusion(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    out = z.new_empty(4, len(prototypes), dtype=dtype)
    return _run_forward(COUNTS, out, (z, prototypes, radii, target, None), True, ignore_index)


def soft_confusion_backward(
    grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int
) -> Gradients:
    return _run_backward(COUNTS, grad, (z, prototypes, radii, target, None), True, ignore_index)


def shannon_criterion(counts: Tensor, dtype: torch.dtype) -> Tensor:
    classes = counts.shape[1]
    out = counts.new_empty(classes, dtype=dtype)
    get_kernel(criterion_forward, (dtype, counts.dtype))(-(-classes // BLOCK), (out, counts), counts.stride(), classes)
    return out


def shannon_criterion_backward(grad: Tensor, counts: Tensor, straight_through: bool) -> Tensor:
    classes = counts.shape[1]
    out = grad.new_empty(4, classes)
    launch = get_kernel(criterion_backward, (grad.dtype, counts.dtype, grad.dtype))
    scalars = counts.stride(), grad.stride(0), classes, bool(straight_through)
    launch(-(-classes // BLOCK), (out, counts, grad), *scalars)
    return out


def loss(
    inputs: LossInputs,
    options: LossOptions,
    with_gradients: bool,
    processes: Processes | None,
    dtype: torch.dtype,
    product_dtype: torch.dtype | None,
    flat: bool = False,
) -> tuple[Tensor, Tensor | None, Any]:
    z, prototypes, radii, _, class_weights = inputs
    dtypes = z.dtype, prototypes.dtype, radii.dtype, dtype, product_dtype, flat
    flags = with_gradients, True, any(options[1:5]), class_weights is not None, processes is not None
    plan = get_plan(LOSS, z.shape, radii.numel(), dtypes, z.device, *flags)
    out = z.new_empty((), dtype=dtype)
    state, inputs = out.new_empty(plan.state_size), _make_dense(inputs)
    plan.forward(state, out, inputs, options, processes)
    shard_count = 1 if processes is None else processes.size
    if not with_gradients:
        return out, None, None
    if not flat:
        return out, state, (plan, options, shard_count)
    lengths = z.numel(), prototypes.numel(), radii.numel()
    gradients = out.new_empty(sum(lengths))
    plan.backward(state, torch.ones_like(out), cast(Any, gradients.split(lengths)), inputs, options, shard_count)
    return out, gradients, None


def loss_backward(grad: Tensor, state: Tensor, context: tuple[Plan, LossOptions, int], inputs: LossInputs) -> Gradients:
    plan, options, shard_count = context
    inputs = _make_dense(inputs)
    outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[1]), torch.empty_like(inputs[2])
    plan.backward(state, grad, outputs, inputs, options, shard_count)
    return outputs


def _add_placeholders(z: Tensor, prototypes: Tensor, radii: Tensor | None = None) -> LossInputs:
    """Fill the positions that an op lacks with a tensor that its kernels never access."""
    placeholder = z.new_empty(0)
    return z, prototypes, placeholder if radii is None else radii, placeholder, None


def _make_dense(inputs: LossInputs) -> LossInputs:
    """Copy any input that is not contiguous, and any matrix that does not start at a multiple of 16 bytes."""
    z, prototypes, radii, target, class_weights = inputs
    if not z.is_contiguous() or z.data_ptr() & 15:
        z = z.clone(memory_format=torch.contiguous_format)
    if not prototypes.is_contiguous() or prototypes.data_ptr() & 15:
        prototypes = prototypes.clone(memory_format=torch.contiguous_format)
    return z, prototypes, radii.contiguous(), target.contiguous(), class_weights


def _get_general_plan(op: int, inputs: LossInputs, dtype: torch.dtype, gradients: bool, relu: bool) -> GeneralPlan:
    z, prototypes, radii, *_ = inputs
    dtypes = z.dtype, prototypes.dtype, radii.dtype, dtype, None, False
    return cast(GeneralPlan, get_plan(op, z.shape, len(prototypes), dtypes, z.device, gradients, bool(relu)))


def _run_forward(op: int, out: Tensor, inputs: LossInputs, relu: bool = False, ignore_index: int = 0) -> Tensor:
    plan = _get_general_plan(op, inputs, out.dtype, False, relu)
    options = NO_LOSS._replace(ignore_index=ignore_index)
    plan.forward(out.new_empty(plan.state_size), out, _make_dense(inputs), options, None)
    return out


def _run_backward(op: int, grad: Tensor, inputs: LossInputs, relu: bool = False, ignore_index: int = 0) -> Gradients:
    plan = _get_general_plan(op, inputs, grad.dtype, True, relu)
    state = grad.new_empty(plan.state_size)
    plan.prepare(state, inputs := _make_dense(inputs), ignore_index)
    return loss_backward(grad, state, (plan, NO_LOSS, 1), inputs)
