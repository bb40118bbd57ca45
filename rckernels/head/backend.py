"""What a back end of the head computes. A back end is a module with the functions of `Backend`.

Checks, dispatch and autograd are shared, so a back end may count on these:

- Shapes agree and B, N, K >= 1. The tensors share one device, which need not be the current one.
- Each floating input has its own dtype, from fp16 to fp64, and any strides, 0 included. `target` is int64.
- `class_weights` is contiguous and in `dtype`, and comes without label smoothing.
- Autograd is off, but autocast may be on. An input without `requires_grad` needs no gradient: None will do.

And it owes these:

- Sums and results are in `dtype`: float64 if any input is, else float32. An incoming `grad` is in `dtype` too.
- It returns new contiguous tensors and writes to no input. A gradient is in `dtype` or in the dtype of its input.
- Values and gradients are those of `definition`, the same from run to run, and NaN wherever those values are.
- A label that is neither a class nor `ignore_index` indexes nothing. On the CPU it raises at once, as does a radius
  that is not positive. On CUDA either makes the result NaN, and is reported without waiting for the device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class LossOptions(NamedTuple):
    """The arguments of `prototype_loss`, flat. `information_loss` is the case where only the first weight is not 0."""

    information: float
    contrastive: float
    separation: float
    discreteness: float
    cross_entropy: float
    scale: float
    label_smoothing: float
    ignore_index: int
    straight_through: bool


class Processes(NamedTuple):
    """The processes that each hold a shard of one batch.

    A back end calls `all_reduce` once, before the criterion, on a contiguous `[4 * K + 2]` tensor of `dtype`: TP,
    FP, FN and TN, then the sum over labeled rows of the weighted row terms, then their total weight. The call
    replaces each by its sum over the shards. The gradient that flows through this shard's rows is multiplied by `size`,
    and that of the separation term is not, so that the mean over processes is the gradient of the joined batch.
    """

    all_reduce: Callable[[Tensor], object]
    size: int


type Gradients = tuple[Tensor | None, ...]  # one for each floating input, in order
type LossInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # z, prototypes, radii, target, class_weights


class Backend(Protocol):
    def squared_distance(self, z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> Tensor: ...

    def squared_distance_backward(self, grad: Tensor, z: Tensor, prototypes: Tensor) -> Gradients: ...

    def nearest_prototype(self, z: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]: ...

    def membership(self, z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool, dtype: torch.dtype) -> Tensor: ...

    def membership_backward(
        self, grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool
    ) -> Gradients: ...

    def soft_confusion(
        self, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
    ) -> Tensor: ...

    def soft_confusion_backward(
        self, grad: Tensor, z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int
    ) -> Gradients: ...

    def shannon_criterion(self, counts: Tensor, dtype: torch.dtype) -> Tensor: ...

    def shannon_criterion_backward(self, grad: Tensor, counts: Tensor, straight_through: bool) -> Tensor: ...

    def loss(
        self,
        inputs: LossInputs,
        options: LossOptions,
        with_gradients: bool,
        processes: Processes | None,
        dtype: torch.dtype,
        product_dtype: torch.dtype | None,
        flat: bool = False,
    ) -> tuple[Tensor, Tensor | None, Any]:
        """Return the 0-d loss, which is no view, and if `with_gradients` the `state` and `context` of `loss_backward`.

        Operands of matrix products may be rounded to `product_dtype`, which is that of autocast. With `flat`, `state`
        must be the three gradients, end to end in one `[B*N + K*N + K]` tensor of `dtype`.
        """

    def loss_backward(self, grad: Tensor, state: Tensor, context: Any, inputs: LossInputs) -> Gradients:
        """Return the 0-d `grad` times the gradients of `loss`. `state` may be used again.

        Any rounding to a half dtype comes after the product, or a loss scale could not save small gradients.
        """


def create_label_error(label: int, class_count: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target holds the label {label}: pass labels from 0 to {class_count - 1}, "
        f"or ignore_index ({ignore_index}) for an unlabeled row"
    )


def create_radius_error(index: int) -> ValueError:
    return ValueError(f"radii[{index}] is not positive: pass radii above 0, or let rckernels.PrototypeHead hold them")
