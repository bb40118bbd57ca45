"""The autograd Functions. `.apply` takes the arguments of the op of the same name, by position."""

from typing import Any

import torch
from torch import Tensor

from rckernels.head import checks, custom_ops, dispatch, torch_backend
from rckernels.head.backend import Backend, Gradients, LossOptions
from rckernels.head.definition import IGNORE_INDEX, LossWeights
from rckernels.head.distributed import create_processes

DEFAULT_WEIGHTS = LossWeights()
INFORMATION_ALONE = LossWeights(1.0, 0.0, 0.0, 0.0, 0.0)

_ORDINARY = (Tensor, torch.nn.Parameter)


def _choose_backend(first: Tensor, second: Tensor) -> Backend:
    """Inside a Function, autograd is on only in a backward pass that will be differentiated."""
    if (
        torch.is_grad_enabled()
        or type(first) not in _ORDINARY
        or type(second) not in _ORDINARY
        or not (first.is_cpu or (first.is_cuda and dispatch.is_triton_usable()))
        or first.numel() == 0
        or second.numel() == 0
        or torch.jit.is_tracing()
    ):
        return torch_backend
    return custom_ops if torch.compiler.is_compiling() else dispatch.get_compiled_backend(first)


class SquaredDistance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, prototypes: Tensor) -> Tensor:
        dtype = checks.check_head(z, prototypes)
        ctx.save_for_backward(z, prototypes)
        return _choose_backend(z, prototypes).squared_distance(z, prototypes, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        z, prototypes = ctx.saved_tensors
        return _choose_backend(z, prototypes).squared_distance_backward(grad, z, prototypes)


class NearestPrototype(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        dtype = checks.check_search(z, prototypes)
        distances, indices = _choose_backend(z, prototypes).nearest_prototype(z, prototypes, dtype)
        ctx.save_for_backward(z, prototypes, indices)
        ctx.mark_non_differentiable(indices)
        return distances, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        z, prototypes, indices = ctx.saved_tensors
        z_gradient = 2 * grad[:, None] * (z.to(grad.dtype) - prototypes[indices].to(grad.dtype))
        if not ctx.needs_input_grad[1]:
            return z_gradient, None
        zeros = z_gradient.new_zeros(prototypes.shape)
        # Each of these adds in a fixed order on its own device.
        if z.is_cpu:
            return z_gradient, zeros.index_add(0, indices, -z_gradient)
        return z_gradient, zeros.index_put((indices,), -z_gradient, accumulate=True)


class Membership(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool = False) -> Tensor:
        dtype = checks.check_head(z, prototypes, radii)
        ctx.save_for_backward(z, prototypes, radii)
        ctx.relu = relu
        return _choose_backend(z, prototypes).membership(z, prototypes, radii, relu, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        z, prototypes, radii = ctx.saved_tensors
        return _pad_gradients(
            ctx, _choose_backend(z, prototypes).membership_backward(grad, z, prototypes, radii, ctx.relu)
        )


class SoftConfusion(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int = IGNORE_INDEX
    ) -> Tensor:
        dtype = checks.check_head(z, prototypes, radii, target)
        ctx.save_for_backward(z, prototypes, radii, target)
        ctx.ignore_index = ignore_index
        return _choose_backend(z, prototypes).soft_confusion(z, prototypes, radii, target, ignore_index, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        z, prototypes, radii, target = ctx.saved_tensors
        backend = _choose_backend(z, prototypes)
        return _pad_gradients(
            ctx, backend.soft_confusion_backward(grad, z, prototypes, radii, target, ctx.ignore_index)
        )


class ShannonCriterion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counts: Tensor, straight_through: bool = False) -> Tensor:
        dtype = checks.check_counts(counts)
        ctx.save_for_backward(counts)
        ctx.straight_through = straight_through
        return _choose_backend(counts, counts).shannon_criterion(counts, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (counts,) = ctx.saved_tensors
        return _pad_gradients(
            ctx, (_choose_backend(counts, counts).shannon_criterion_backward(grad, counts, ctx.straight_through),)
        )


class InformationLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        prototypes: Tensor,
        radii: Tensor,
        target: Tensor,
        ignore_index: int = IGNORE_INDEX,
        straight_through: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> Tensor:
        options = LossOptions(*INFORMATION_ALONE, 0.0, 0.0, ignore_index, bool(straight_through))
        return _run_loss_forward(ctx, z, prototypes, radii, target, None, options, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _run_loss_backward(ctx, grad)


class PrototypeLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        prototypes: Tensor,
        radii: Tensor,
        target: Tensor,
        weights: LossWeights = DEFAULT_WEIGHTS,
        scale: float = 32.0,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        straight_through: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        class_weights: Tensor | None = None,
    ) -> Tensor:
        if class_weights is not None and label_smoothing:
            raise ValueError("class_weights with label_smoothing is not fused: call rckernels.prototype_loss")
        options = checks.create_loss_options(weights, scale, label_smoothing, ignore_index, straight_through)
        return _run_loss_forward(ctx, z, prototypes, radii, target, class_weights, options, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _run_loss_backward(ctx, grad)


def _run_loss_forward(
    ctx: Any,
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    options: LossOptions,
    group: "torch.distributed.ProcessGroup | None",
) -> Tensor:
    dtype = checks.check_head(z, prototypes, radii, target)
    if class_weights is not None:
        checks.check_class_weights(class_weights, z, radii.shape[0])
        class_weights = class_weights.to(dtype).contiguous()
    processes = None if group is None else create_processes(group)
    with_gradients = z.requires_grad or prototypes.requires_grad or radii.requires_grad
    backend, inputs = _choose_backend(z, prototypes), (z, prototypes, radii, target, class_weights)
    device_type = "cuda" if z.is_cuda else "cpu"
    product_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    value, state, context = backend.loss(inputs, options, with_gradients, processes, dtype, product_dtype)
    ctx.save_for_backward(state, *inputs)
    ctx.call = backend, context, options, processes
    return value


def _run_loss_backward(ctx: Any, grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    backend, context, options, processes = ctx.call
    if torch.is_grad_enabled():
        gradients = torch_backend.compute_differentiable_gradients(grad, saved[1:], options, processes)
    else:
        gradients = backend.loss_backward(grad, saved[0], context, saved[1:])
    return _pad_gradients(ctx, gradients)


def _pad_gradients(ctx: Any, gradients: Gradients) -> Gradients:
    """Append a None for each other argument that `.apply` was given."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))
