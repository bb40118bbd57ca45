"""The ops. `z` is `[..., N]`, `prototypes` `[K, N]`, `radii` `[K]`, and `target` has one label for each row of `z`.

Results are float64 if any input is, and otherwise float32, under autocast too. The autograd Functions behind the ops
take only `[B, N]` features and int64 labels. Under a `torch.func` transform the ops use the definition instead.
"""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as is_transformed

from rckernels.head import checks, torch_backend
from rckernels.head.backend import LossInputs, LossOptions
from rckernels.head.definition import IGNORE_INDEX, LossWeights, Reduction
from rckernels.head.distributed import create_processes
from rckernels.head.functions import (
    DEFAULT_WEIGHTS,
    INFORMATION_ALONE,
    Membership,
    NearestPrototype,
    PrototypeLoss,
    ShannonCriterion,
    SoftConfusion,
    SquaredDistance,
)

_SMALL_INTEGERS = frozenset([torch.int32, torch.int16, torch.int8, torch.uint8])


def squared_distance(z: Tensor, prototypes: Tensor) -> Tensor:
    """The `[..., K]` squared Euclidean distances, never negative."""
    if _has_leading_dimensions(z):
        return squared_distance(z.flatten(0, -2), prototypes).unflatten(0, z.shape[:-1])
    if is_transformed():
        return torch_backend.squared_distance(z, prototypes, checks.check_head(z, prototypes))
    return SquaredDistance.apply(z, prototypes)


def nearest_prototype(z: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The `[...]` squared distance to the nearest prototype and its index, with no `[..., K]` matrix in memory."""
    if _has_leading_dimensions(z):
        distances, indices = nearest_prototype(z.flatten(0, -2), prototypes)
        return distances.view(z.shape[:-1]), indices.view(z.shape[:-1])
    if is_transformed():
        return torch_backend.nearest_prototype(z, prototypes, checks.check_search(z, prototypes))
    return NearestPrototype.apply(z, prototypes)


def membership(z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool = False) -> Tensor:
    """The `[..., K]` values of `1 - distance / (N * radius)` (eq 5): negative outside a radius, or 0 with `relu`."""
    if _has_leading_dimensions(z):
        return membership(z.flatten(0, -2), prototypes, radii, relu).unflatten(0, z.shape[:-1])
    if is_transformed():
        return torch_backend.membership(z, prototypes, radii, relu, checks.check_head(z, prototypes, radii))
    return Membership.apply(z, prototypes, radii, relu)


def soft_confusion(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """The `[4, K]` smoothed TP, FP, FN and TN (eq 12-15) of the rows whose label is not `ignore_index`."""
    z, target = _flatten_rows(z, target)
    if is_transformed():
        dtype = checks.check_head(z, prototypes, radii, target)
        return torch_backend.soft_confusion(z, prototypes, radii, target, ignore_index, dtype)
    return SoftConfusion.apply(z, prototypes, radii, target, ignore_index)


def shannon_criterion(counts: Tensor, straight_through: bool = False) -> Tensor:
    """Each class's criterion J (eq 7-11), from `[4, K]` counts.

    The clamps of eq 16-19 have no gradient where a class does worse than chance; `straight_through` passes it on.
    """
    if is_transformed():
        return torch_backend.shannon_criterion(counts, checks.check_counts(counts), straight_through)
    return ShannonCriterion.apply(counts, straight_through)


def information_loss(
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
    target: Tensor,
    ignore_index: int = IGNORE_INDEX,
    straight_through: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """`1 - shannon_criterion(soft_confusion(...)).mean()` (eq 6), fused. See `prototype_loss` for `group`."""
    return prototype_loss(
        z, prototypes, radii, target, INFORMATION_ALONE, 0.0, 0.0, ignore_index, straight_through, group
    )


def prototype_loss(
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
    *,
    class_weights: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """One level's eq 31, plus the cross-entropy of the logits `-scale * distance / N`, fused.

    `class_weights`, `reduction` and a `target` of class probabilities act on the row terms as in `cross_entropy`. With
    `group`, each of its processes passes a shard of one batch and gets the loss of the whole; the mean of their
    gradients, which DistributedDataParallel takes, is that loss's.
    """
    rows, target = _flatten_rows(z, target)
    is_soft = isinstance(target, Tensor) and target.is_floating_point()
    if reduction != "mean" or is_soft or is_transformed() or (class_weights is not None and label_smoothing):
        options = checks.create_loss_options(weights, scale, label_smoothing, ignore_index, straight_through)
        loss = _compute_general_loss((rows, prototypes, radii, target, class_weights), options, reduction, group)
        return loss.view(z.shape[:-1]) if reduction == "none" else loss
    if not torch.is_grad_enabled():
        rows, prototypes, radii = _detach(rows, prototypes, radii)
    return PrototypeLoss.apply(
        rows,
        prototypes,
        radii,
        target,
        weights,
        scale,
        label_smoothing,
        ignore_index,
        straight_through,
        group,
        class_weights,
    )


def _compute_general_loss(
    inputs: LossInputs, options: LossOptions, reduction: Reduction, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """Compute the loss for the arguments that `PrototypeLoss` does not take."""
    z, prototypes, radii, target, class_weights = inputs
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}: pass 'mean', 'sum' or 'none'")
    is_soft = isinstance(target, Tensor) and target.is_floating_point()
    dtype = checks.check_head(z, prototypes, radii) if is_soft else checks.check_head(z, prototypes, radii, target)
    if is_soft:
        checks.check_soft_target(target, z, radii.shape[0])
    if class_weights is not None:
        checks.check_class_weights(class_weights, z, radii.shape[0])
        class_weights = class_weights.to(dtype)
    if reduction == "sum" and not is_soft and group is None:
        mean = prototype_loss(*inputs[:4], LossWeights(*options[:5]), *options[5:], class_weights=class_weights)
        is_labeled = target != options.ignore_index
        if class_weights is None:
            return mean * is_labeled.sum()
        return mean * (class_weights[target.clamp(0, radii.shape[0] - 1)] * is_labeled).sum()
    processes = None if group is None else create_processes(group)
    inputs = z, prototypes, radii, target, class_weights
    return torch_backend.compute_unfused_loss(squared_distance, inputs, options, reduction, processes, dtype)


def _has_leading_dimensions(z: Tensor) -> bool:
    return isinstance(z, Tensor) and z.ndim > 2


def _flatten_rows(z: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return `z` as `[B, N]`, and `target` as int64 `[B]` or floating `[B, K]`. Other errors are left to `checks`."""
    if not isinstance(target, Tensor):
        return z, target
    if target.dtype in _SMALL_INTEGERS:
        target = target.long()
    if not _has_leading_dimensions(z):
        return z, target
    if target.shape[: z.ndim - 1] != z.shape[:-1]:
        raise ValueError(f"target has shape {list(target.shape)}: pass {list(z.shape[:-1])}, a class for each row of z")
    return z.flatten(0, -2), target.flatten(0, z.ndim - 2)


def _detach(*inputs: Tensor) -> list[Tensor]:
    """A Function cannot see `no_grad`, and would prepare gradients that are never used."""
    return [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in inputs]
