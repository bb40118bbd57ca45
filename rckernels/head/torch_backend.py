"""The definition as a back end: for other devices, tensor subclasses, empty inputs and second derivatives."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from rckernels.head import definition
from rckernels.head.backend import (
    Gradients,
    LossInputs,
    LossOptions,
    Processes,
    create_label_error,
    create_radius_error,
)
from rckernels.head.definition import Reduction
from rckernels.head.distributed import DifferentiableSum

type Formula = Callable[..., Tensor]

MAX_CHUNK_DISTANCES = 2**24


def squared_distance(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> Tensor:
    return _evaluate(definition.squared_distance, dtype, z, prototypes)


def squared_distance_backward(grad: Tensor, z: Tensor, prototypes: Tensor) -> Gradients:
    return _differentiate(definition.squared_distance, grad, z, prototypes)[1]


def nearest_prototype(z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not isinstance(z.shape[0], int) or torch.compiler.is_compiling():  # a loop would fix the batch size
        return _evaluate(definition.nearest_prototype, dtype, z, prototypes)
    chunks = z.split(max(1, MAX_CHUNK_DISTANCES // len(prototypes)))
    distances, indices = zip(
        *(_evaluate(definition.nearest_prototype, dtype, x, prototypes) for x in chunks), strict=True
    )
    return torch.cat(distances), torch.cat(indices)


def membership(z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool, dtype: torch.dtype) -> Tensor:
    check_values(radii)
    return _evaluate(partial(definition.membership, relu=relu), dtype, z, prototypes, radii)


def membership_backward(grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool) -> Gradients:
    return _differentiate(partial(definition.membership, relu=relu), grad, z, prototypes, radii)[1]


def soft_confusion(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    check_values(radii, target, ignore_index)
    formula = partial(definition.soft_confusion, target=target, ignore_index=ignore_index)
    return _evaluate(formula, dtype, z, prototypes, radii)


def soft_confusion_backward(
    grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int
) -> Gradients:
    formula = partial(definition.soft_confusion, target=target, ignore_index=ignore_index)
    return _differentiate(formula, grad, z, prototypes, radii)[1]


def shannon_criterion(counts: Tensor, dtype: torch.dtype, straight_through: bool = False) -> Tensor:
    return _evaluate(partial(definition.shannon_criterion, straight_through=straight_through), dtype, counts)


def shannon_criterion_backward(grad: Tensor, counts: Tensor, straight_through: bool) -> Tensor:
    return _differentiate(partial(definition.shannon_criterion, straight_through=straight_through), grad, counts)[1][0]


def loss(
    inputs: LossInputs,
    options: LossOptions,
    with_gradients: bool,
    processes: Processes | None,
    dtype: torch.dtype,
    product_dtype: torch.dtype | None,
    flat: bool = False,
) -> tuple[Tensor, Tensor | None, None]:
    def all_reduce(totals: Tensor) -> Tensor:
        assert processes is not None
        joined = totals.detach().clone()
        processes.all_reduce(joined)
        return joined + processes.size * (totals - totals.detach())

    z, prototypes, radii, target, class_weights = inputs
    check_values(radii, target, options.ignore_index)
    join = None if processes is None else all_reduce
    formula = partial(_compute_loss, definition.squared_distance, target, class_weights, options, "mean", join)
    floats = [x.to(dtype) for x in (z, prototypes, radii)]
    if not with_gradients:
        return _evaluate(formula, dtype, *floats), None, None
    value, gradients = _differentiate(formula, floats[0].new_ones(()), *floats)
    return value.detach().clone(), torch.cat([gradient.flatten() for gradient in gradients]), None


def loss_backward(grad: Tensor, state: Tensor, context: None, inputs: LossInputs) -> Gradients:
    parts = state.split([x.numel() for x in inputs[:3]])
    return tuple((part.view(x.shape) * grad).to(x.dtype) for part, x in zip(parts, inputs[:3], strict=True))


def compute_differentiable_gradients(
    grad: Tensor, inputs: LossInputs, options: LossOptions, processes: Processes | None
) -> Gradients:
    join = _create_differentiable_sum(processes)
    formula = partial(_compute_loss, definition.squared_distance, *inputs[3:], options, "mean", join)
    return _differentiate(formula, grad, *inputs[:3])[1]


def compute_unfused_loss(
    compute_distances: Formula,
    inputs: LossInputs,
    options: LossOptions,
    reduction: Reduction,
    processes: Processes | None,
    dtype: torch.dtype,
) -> Tensor:
    """Compute the loss under ordinary autograd, for the arguments that the kernels do not take."""
    z, prototypes, radii, target, class_weights = inputs
    check_values(radii, target, options.ignore_index)
    target = target.to(dtype) if target.is_floating_point() else target
    join = _create_differentiable_sum(processes)
    formula = partial(_compute_loss, compute_distances, target, class_weights, options, reduction, join)
    return _evaluate(formula, dtype, z, prototypes, radii)


def check_values(radii: Tensor, target: Tensor | None = None, ignore_index: int = 0) -> None:
    """Raise for an invalid radius or label: at once on the CPU, else by an assertion that does not stall the device."""
    if torch._C._are_functorch_transforms_active() and not torch.compiler.is_compiling():
        # A transform's tensors cannot be tested, but the batch of values that they wrap can.
        class_count, unwrap = len(radii), torch.func.debug_unwrap
        with torch._C._DisableFuncTorch():
            _check_plain_values(class_count, unwrap(radii), None if target is None else unwrap(target), ignore_index)
    else:
        _check_plain_values(radii.shape[0], radii, target, ignore_index)


def _check_plain_values(class_count: int, radii: Tensor, target: Tensor | None, ignore_index: int) -> None:
    is_readable = radii.is_cpu and type(radii) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    invalid = radii <= 0
    if not is_readable:
        torch._assert_async(~invalid.any(), "radii holds a value that is not positive")
    elif invalid.any():
        raise create_radius_error(int(invalid.nonzero()[0, -1]))
    if target is None or target.is_floating_point():
        return
    invalid = ((target < 0) | (target >= class_count)) & (target != ignore_index)
    if not is_readable:
        torch._assert_async(~invalid.any(), "target holds a label that is neither a class index nor ignore_index")
    elif invalid.any():
        raise create_label_error(int(target[invalid][0]), class_count, ignore_index)


def _create_differentiable_sum(processes: Processes | None) -> Formula | None:
    return None if processes is None else lambda totals: DifferentiableSum.apply(totals, processes)


def _compute_loss(
    compute_distances: Formula,
    target: Tensor,
    class_weights: Tensor | None,
    options: LossOptions,
    reduction: Reduction,
    all_reduce: Formula | None,
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
) -> Tensor:
    tensors = compute_distances(z, prototypes), z, prototypes, radii, target, class_weights
    weights = definition.LossWeights(*options[:5])
    return definition.compute_loss_from_distances(*tensors, weights, *options[5:], reduction, all_reduce)


def _disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _evaluate[Result](formula: Callable[..., Result], dtype: torch.dtype, *inputs: Tensor) -> Result:
    with _disable_autocast(inputs[0].device):
        return formula(*[x.to(dtype) for x in inputs])


def _differentiate(formula: Formula, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the value and the gradients, which are differentiable in turn if autograd is on."""
    with _disable_autocast(grad.device):
        if torch.compiler.is_dynamo_compiling():  # which cannot trace autograd.grad
            value, pull_back, *_ = torch.func.vjp(partial(_evaluate, formula, grad.dtype), *inputs)
            return value, pull_back(grad)
        create_graph = torch.is_grad_enabled()
        # This graph is our own, so the hooks of a surrounding checkpoint must not see it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            # A view for each input keeps their gradients apart when one was made from another.
            own = [x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_() for x in inputs]
            value = _evaluate(formula, grad.dtype, *own)
            return value, torch.autograd.grad(value, own, grad, create_graph=create_graph)
