"""The CPU back end: hands the addresses of contiguous tensors to the C++ kernels of csrc/head."""

from functools import partial

import torch
from _rckernels import head as kernels
from torch import Tensor

from rckernels.head.backend import (
    Gradients,
    LossInputs,
    LossOptions,
    Processes,
    create_label_error,
    create_radius_error,
)

# A loss keeps its [B, K] distances between its two passes if they fit in this; else it computes them twice.
KEEP_BYTES = 128 << 20


def squared_distance(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> Tensor:
    return membership(z, prototypes, None, False, dtype)


def squared_distance_backward(grad: Tensor, z: Tensor, prototypes: Tensor) -> Gradients:
    return membership_backward(grad, z, prototypes, None, False)[:2]


def nearest_prototype(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    head, owners = _describe_inputs(dtype, z, prototypes)
    distances, indices = owners[0].new_empty(head[4]), z.new_empty(head[4], dtype=torch.int64)
    kernels.nearest_prototype(head, distances.data_ptr(), indices.data_ptr())
    return distances, indices


def membership(z: Tensor, prototypes: Tensor, radii: Tensor | None, relu: bool, dtype: torch.dtype) -> Tensor:
    head, _owners = _describe_inputs(dtype, z, prototypes, radii)
    out = z.new_empty((z.shape[0], prototypes.shape[0]), dtype=dtype)
    if status := kernels.pairwise(head, relu, out.data_ptr()):
        raise create_radius_error(-1 - status)
    return out


def membership_backward(grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor | None, relu: bool) -> Gradients:
    head, _owners = _describe_inputs(grad.dtype, z, prototypes, radii)
    grad = grad.contiguous()
    gradients, addresses = _allocate_gradients(grad.dtype, z, prototypes, radii)
    kernels.pairwise_backward(head, relu, grad.data_ptr(), addresses)
    return gradients


def soft_confusion(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    head, _owners = _describe_inputs(dtype, z, prototypes, radii, target, ignore_index)
    counts = z.new_empty((4, radii.shape[0]), dtype=dtype)
    if status := kernels.soft_confusion(head, counts.data_ptr()):
        raise _create_error(status, radii, target, ignore_index)
    return counts


def soft_confusion_backward(
    grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int
) -> Gradients:
    head, _owners = _describe_inputs(grad.dtype, z, prototypes, radii, target, ignore_index)
    grad = grad.contiguous()
    gradients, addresses = _allocate_gradients(grad.dtype, z, prototypes, radii)
    if status := kernels.soft_confusion_backward(head, grad.data_ptr(), addresses):
        raise _create_error(status, radii, target, ignore_index)
    return gradients


def shannon_criterion(counts: Tensor, dtype: torch.dtype) -> Tensor:
    counts = _make_dense(counts, dtype)
    out = counts.new_empty(counts.shape[1])
    kernels.shannon_criterion(counts.data_ptr(), counts.shape[1], dtype is torch.float64, out.data_ptr())
    return out


def shannon_criterion_backward(grad: Tensor, counts: Tensor, straight_through: bool) -> Tensor:
    counts, grad = _make_dense(counts, grad.dtype), grad.contiguous()
    out, is_double = torch.empty_like(counts), grad.dtype is torch.float64
    kernels.shannon_criterion_backward(
        counts.data_ptr(), counts.shape[1], is_double, straight_through, grad.data_ptr(), out.data_ptr()
    )
    return out


def loss(
    inputs: LossInputs,
    options: LossOptions,
    with_gradients: bool,
    processes: Processes | None,
    dtype: torch.dtype,
    product_dtype: torch.dtype | None,
    flat: bool = False,
) -> tuple[Tensor, Tensor | None, None]:
    """One call gives the value and the gradients, so the backward pass has only to scale them."""
    z, prototypes, radii, target, class_weights = inputs
    head, owners = _describe_inputs(dtype, z, prototypes, radii, target, options.ignore_index)
    value, gradients, addresses = owners[0].new_empty(()), None, (0, 0, 0)
    if with_gradients:
        rows, width, classes = head[4:7]
        z_size, prototypes_size = rows * width, classes * width
        gradients = value.new_empty(z_size + prototypes_size + classes)
        start, step = gradients.data_ptr(), dtype.itemsize
        addresses = (
            start if z.requires_grad else 0,
            start + z_size * step if prototypes.requires_grad else 0,
            start + (z_size + prototypes_size) * step,
        )
    weights = None if class_weights is None else class_weights.data_ptr()
    if processes is None:
        status = kernels.loss(head, weights, options, value.data_ptr(), addresses, None, 0, 1)
    else:
        totals = value.new_empty(4 * radii.numel() + 2)
        shards = partial(processes.all_reduce, totals), totals.data_ptr(), processes.size
        status = kernels.loss(head, weights, options, value.data_ptr(), addresses, *shards)
    if status:
        raise _create_error(status, radii, target, options.ignore_index)
    return value, gradients, None


def loss_backward(grad: Tensor, state: Tensor, context: None, inputs: LossInputs) -> Gradients:
    z, prototypes, radii, _, _ = inputs
    dtype = grad.dtype
    flat = _make_dense(state, dtype)  # a hook on saved tensors may have changed it
    gradients, addresses = _allocate_gradients(dtype, z, prototypes, radii)
    is_double = dtype is torch.float64
    kernels.scale(is_double, grad.data_ptr(), flat.data_ptr(), addresses, z.numel(), prototypes.numel(), radii.numel())
    return gradients


def _create_error(status: int, radii: Tensor, target: Tensor, ignore_index: int) -> Exception:
    """A kernel's `status` is 1 + the row of an invalid label, or -1 - the index of an invalid radius."""
    if status < 0:
        return create_radius_error(-1 - status)
    return create_label_error(int(target[status - 1]), len(radii), ignore_index)


def _make_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def _describe_inputs(
    dtype: torch.dtype,
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor | None = None,
    target: Tensor | None = None,
    ignore_index: int = 0,
) -> tuple["kernels._Inputs", tuple[Tensor, *tuple[Tensor | None, ...]]]:
    """Return what a kernel reads, and the contiguous tensors that must live while it does."""
    z, prototypes = _make_dense(z, dtype), _make_dense(prototypes, dtype)
    radii = None if radii is None else _make_dense(radii, dtype)
    target = None if target is None else target.contiguous()
    classes, width = prototypes.shape
    return (
        z.data_ptr(),
        prototypes.data_ptr(),
        None if radii is None else radii.data_ptr(),
        None if target is None else target.data_ptr(),
        z.numel() // width,
        width,
        classes,
        ignore_index,
        dtype is torch.float64,
        torch.get_num_threads(),
        KEEP_BYTES,
    ), (z, prototypes, radii, target)


def _allocate_gradients(
    dtype: torch.dtype, z: Tensor, prototypes: Tensor, radii: Tensor | None
) -> tuple[Gradients, tuple[int, int, int]]:
    """Return gradients to fill, and their addresses. Leaving out that of `z` or `prototypes` saves a matrix product."""
    of_z = _allocate_like(z, dtype) if z.requires_grad else None
    of_prototypes = _allocate_like(prototypes, dtype) if prototypes.requires_grad else None
    of_radii = None if radii is None else _allocate_like(radii, dtype)
    return (of_z, of_prototypes, of_radii), (
        0 if of_z is None else of_z.data_ptr(),
        0 if of_prototypes is None else of_prototypes.data_ptr(),
        0 if of_radii is None else of_radii.data_ptr(),
    )


def _allocate_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype and tensor.is_contiguous():
        return torch.empty_like(tensor)  # half the cost of any call that has a shape or keywords to parse
    return tensor.new_empty(tensor.shape, dtype=dtype)
