"""The back end that `torch.compile` sees: `torch.ops.rckernels`, opaque calls into the CPU or Triton back end.

Eager calls bypass these ops, whose dispatch costs more than a small loss does.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from rckernels.head import dispatch, torch_backend
from rckernels.head.backend import Gradients, LossInputs, LossOptions, Processes
from rckernels.head.distributed import GroupSum, create_processes

_LIBRARY = torch.library.Library("rckernels", "DEF")
_PAIR = "Tensor z, Tensor prototypes"
_HEAD = f"{_PAIR}, Tensor radii"
_LABELED = f"{_HEAD}, Tensor target, int ignore_index"


def _define_op(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rckernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.rckernels, name).default


def _define_forward(name: str, arguments: str, shape: Callable[..., tuple[int, ...]]) -> Any:
    def real(*inputs: Any) -> Tensor:
        return getattr(dispatch.get_compiled_backend(inputs[0]), name)(*inputs)

    def fake(*inputs: Any) -> Tensor:
        return inputs[0].new_empty(shape(*inputs), dtype=inputs[-1])

    return _define_op(name, f"({arguments}, ScalarType dtype) -> Tensor", real, fake)


def _define_backward(name: str, arguments: str, count: int) -> Any:
    """The op for the gradients of the first `count` arguments."""

    def real(grad: Tensor, *inputs: Any) -> Any:
        gradients = getattr(dispatch.get_compiled_backend(grad), name)(
            grad, *_require_gradients(*inputs[:count]), *inputs[count:]
        )
        if count == 1:
            return gradients.to(inputs[0].dtype)
        return tuple(gradient.to(x.dtype) for gradient, x in zip(gradients, inputs, strict=False))

    def fake(grad: Tensor, *inputs: Any) -> Any:
        gradients = tuple(x.new_empty(x.shape) for x in inputs[:count])
        return gradients[0] if count == 1 else gradients

    return _define_op(name, f"(Tensor grad, {arguments}) -> ({', '.join(['Tensor'] * count)})", real, fake)


def _require_gradients(*inputs: Tensor) -> list[Tensor]:
    """A compiled graph drops `requires_grad`, without which a back end may leave a gradient out."""
    return [x.detach().requires_grad_() for x in inputs]


def _get_matrix_shape(z: Tensor, prototypes: Tensor, *_: object) -> tuple[int, int]:
    return z.shape[0], prototypes.shape[0]


squared_distance = _define_forward("squared_distance", _PAIR, _get_matrix_shape)
squared_distance_backward = _define_backward("squared_distance_backward", _PAIR, 2)
membership = _define_forward("membership", f"{_HEAD}, bool relu", _get_matrix_shape)
membership_backward = _define_backward("membership_backward", f"{_HEAD}, bool relu", 3)
soft_confusion = _define_forward("soft_confusion", _LABELED, lambda z, prototypes, *_: (4, prototypes.shape[0]))
soft_confusion_backward = _define_backward("soft_confusion_backward", _LABELED, 3)
shannon_criterion = _define_forward("shannon_criterion", "Tensor counts", lambda counts, _: (counts.shape[1],))
shannon_criterion_backward = _define_backward("shannon_criterion_backward", "Tensor counts, bool straight_through", 1)


nearest_prototype = _define_op(
    "nearest_prototype",
    f"({_PAIR}, ScalarType dtype) -> (Tensor, Tensor)",
    lambda z, prototypes, dtype: dispatch.get_compiled_backend(z).nearest_prototype(z, prototypes, dtype),
    lambda z, _, dtype: (z.new_empty(z.shape[0], dtype=dtype), z.new_empty(z.shape[0], dtype=torch.int64)),
)


def _compute_loss(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    class_weights, numbers, straight_through, group_name, with_gradients, dtype, product_dtype = rest
    if with_gradients:
        z, prototypes, radii = _require_gradients(z, prototypes, radii)
    options = LossOptions._make([*numbers, ignore_index, straight_through])
    processes = None
    if group_name is not None:
        processes = create_processes(torch.distributed.distributed_c10d._resolve_process_group(group_name))
    inputs = z, prototypes, radii, target, class_weights
    with torch.no_grad():
        backend = dispatch.get_compiled_backend(z)
        value, flat, _ = backend.loss(inputs, options, with_gradients, processes, dtype, product_dtype, flat=True)
    return value, value.new_empty(0) if flat is None else flat


def _create_fake_loss(z: Tensor, prototypes: Tensor, radii: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    with_gradients, dtype, _ = rest[-3:]
    size = z.numel() + prototypes.numel() + radii.numel() if with_gradients else 0
    return z.new_empty((), dtype=dtype), z.new_empty(size, dtype=dtype)


_LOSS = (
    f"{_LABELED}, Tensor? class_weights, float[] numbers, bool straight_through, str? group, bool with_gradients, "
    "ScalarType dtype, ScalarType? product_dtype"
)
_loss = _define_op("loss", f"({_LOSS}) -> (Tensor, Tensor)", _compute_loss, _create_fake_loss)


def loss(
    inputs: LossInputs,
    options: LossOptions,
    with_gradients: bool,
    processes: Processes | None,
    dtype: torch.dtype,
    product_dtype: torch.dtype | None,
    flat: bool = False,
) -> tuple[Tensor, Tensor | None, None]:
    """The state is always flat, since only that has a size which follows from symbolic shapes."""
    group_name = None if processes is None else cast(GroupSum, processes.all_reduce).group.group_name
    *numbers, ignore_index, straight_through = options
    settings = numbers, straight_through, group_name, with_gradients, dtype, product_dtype
    value, gradients = _loss(*inputs[:4], ignore_index, inputs[4], *settings)
    return value, gradients, None


def loss_backward(grad: Tensor, state: Tensor, context: None, inputs: LossInputs) -> Gradients:
    """Left open to the compiler, which fuses it with what comes next."""
    return torch_backend.loss_backward(grad, state, context, inputs)
