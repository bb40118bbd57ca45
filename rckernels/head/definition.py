"""The head in plain PyTorch: the oracle for the compiled back ends, and the back end of every other device."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-6  # eq 8-11
IGNORE_INDEX = -100
CENTER_GROUP_SIZE = 8  # prototypes in each of the three groups of `compute_center`

type Reduction = Literal["mean", "sum", "none"]


class LossWeights(NamedTuple):
    """The weight of each term of `prototype_loss`. The paper has 1, 1, 0.001, 0.001 and 0, which train worse."""

    information: float = 0.1  # eq 6
    contrastive: float = 0.1  # eq 20
    separation: float = 0.001  # eq 21
    discreteness: float = 0.001  # eq 29
    cross_entropy: float = 1.0  # over the logits -scale * distance / N


def compute_center(prototypes: Tensor) -> Tensor:
    """Return a vector near most prototypes. Subtracting it changes no distance, but keeps their terms from cancelling.

    It is the median of the means of three groups of evenly spaced prototypes, so one corrupt prototype cannot move it
    far. It is 0 unless it is nearer than the origin to more than half of those.
    """
    class_count, width = prototypes.shape
    if class_count == 0:
        return prototypes.new_zeros(width)
    sample_count = 3 * CENTER_GROUP_SIZE
    sample = prototypes.detach()[torch.arange(sample_count, device=prototypes.device) * class_count // sample_count]
    a, b, c = sample.view(3, CENTER_GROUP_SIZE, width).mean(1).unbind()
    center = a.minimum(b).maximum(a.maximum(b).minimum(c))
    votes = ((center * (2 * sample - center)).sum(1) > 0).sum()
    return torch.where(2 * votes > sample_count, center, 0.0)


def squared_distance(z: Tensor, prototypes: Tensor) -> Tensor:
    center = compute_center(prototypes)
    z, prototypes = z - center, prototypes - center
    expanded = z.square().sum(-1, keepdim=True) - 2 * z @ prototypes.T + prototypes.square().sum(1)
    # This corrects rounding near a prototype, and keeps the curvature there.
    return expanded - expanded.detach().clamp_max(0)


def nearest_prototype(z: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    indices = squared_distance(z.detach(), prototypes.detach()).argmin(-1)
    return compute_distance_to(z, prototypes, indices), indices


def compute_distance_to(z: Tensor, prototypes: Tensor, indices: Tensor) -> Tensor:
    """Return each row's squared distance to one prototype, from their difference, which does not cancel."""
    return (z - prototypes[indices]).square().sum(-1)


def membership(z: Tensor, prototypes: Tensor, radii: Tensor, relu: bool = False) -> Tensor:
    signed = _compute_membership(squared_distance(z, prototypes), radii, z.shape[-1])
    return signed.relu() if relu else signed


def soft_confusion(
    z: Tensor, prototypes: Tensor, radii: Tensor, target: Tensor, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    return _compute_counts(membership(z, prototypes, radii, relu=True), *_create_masks(target, radii, ignore_index))


def shannon_criterion(counts: Tensor, straight_through: bool = False) -> Tensor:
    tp, fp, fn, tn = counts
    positives, negatives = tp + fn + EPSILON, fp + tn + EPSILON
    right = torch.stack([tp / positives, tn / negatives]) + EPSILON  # D1, D2
    wrong = torch.stack([fp / negatives, fn / positives]) + EPSILON  # β, α
    clamped_right, clamped_wrong = right.clamp_min(0.5), wrong.clamp_max(0.5)
    if straight_through:
        clamped_right = right + (clamped_right - right).detach()
        clamped_wrong = wrong + (clamped_wrong - wrong).detach()
    fractions = torch.cat([clamped_right, clamped_wrong]) / (clamped_right + clamped_wrong).repeat(2, 1)
    return 1 + 0.5 * (fractions * fractions.log2()).sum(0)


def information_loss(
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
    target: Tensor,
    ignore_index: int = IGNORE_INDEX,
    straight_through: bool = False,
) -> Tensor:
    return 1 - shannon_criterion(soft_confusion(z, prototypes, radii, target, ignore_index), straight_through).mean()


def prototype_loss(
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
    target: Tensor,
    weights: LossWeights = LossWeights(),  # noqa: B008
    scale: float = 32.0,
    label_smoothing: float = 0.0,
    ignore_index: int = IGNORE_INDEX,
    straight_through: bool = False,
    *,
    class_weights: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    options = weights, scale, label_smoothing, ignore_index, straight_through
    distance = squared_distance(z, prototypes)
    return compute_loss_from_distances(distance, z, prototypes, radii, target, class_weights, *options, reduction)


def compute_loss_from_distances(
    distance: Tensor,
    z: Tensor,
    prototypes: Tensor,
    radii: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    weights: LossWeights,
    scale: float,
    label_smoothing: float,
    ignore_index: int,
    straight_through: bool,
    reduction: Reduction = "mean",
    all_reduce: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The rest of `prototype_loss`. `all_reduce` returns the sum of its argument over the shards of the batch."""
    class_count, width = prototypes.shape
    own, other = _create_masks(target, radii, ignore_index)
    counts = _compute_counts(_compute_membership(distance, radii, width).relu(), own, other)

    labeled = own.sum(1)
    smoothed = (1 - label_smoothing) * own + label_smoothing / class_count * labeled[:, None]
    row_weight = labeled
    if class_weights is not None:
        smoothed, row_weight = smoothed * class_weights, (own * class_weights).sum(1)
    contrastive = (distance * own).sum(1) / ((distance * other).sum(1) + 1)
    discreteness = (z * (1 - z)).sum(1)
    cross_entropy = -(smoothed * (-scale / width * distance).log_softmax(1)).sum(1)
    row_terms = row_weight * (weights.contrastive * contrastive + weights.discreteness * discreteness)
    row_terms = row_terms + weights.cross_entropy * cross_entropy

    # As in cross_entropy, a mean over soft targets divides by the row count, whatever the class weights.
    normalizer = labeled if target.is_floating_point() else row_weight
    row_sum, total_weight = row_terms.sum(), normalizer.sum()
    if all_reduce is not None:
        totals = all_reduce(torch.cat([counts.flatten(), row_sum[None], total_weight[None]]))
        counts, row_sum, total_weight = totals[:-2].view(4, class_count), totals[-2], totals[-1]

    batch_terms = weights.information * (1 - shannon_criterion(counts, straight_through).mean())
    if class_count > 1:
        pairs = 2 * class_count * (prototypes - prototypes.mean(0)).square().sum()  # the double sum of eq 22
        batch_terms = batch_terms + weights.separation * radii.mean() / (pairs / (width * (class_count - 1) ** 2) + 1)
    if reduction == "mean":
        return batch_terms + row_sum / torch.where(total_weight == 0, 1.0, total_weight)
    return batch_terms * total_weight + row_sum if reduction == "sum" else batch_terms * normalizer + row_terms


def _compute_membership(distance: Tensor, radii: Tensor, width: int) -> Tensor:
    return 1 - distance / (width * radii)


def _create_masks(target: Tensor, radii: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return the y and 1 - y of eq 12-15, both zero in an ignored row. A soft target is y itself."""
    if target.is_floating_point():
        return target, target.sum(1, keepdim=True) - target
    own = target[:, None] == torch.arange(len(radii), device=target.device)
    labeled = (target != ignore_index)[:, None]
    return (own & labeled).to(radii.dtype), (~own & labeled).to(radii.dtype)


def _compute_counts(membership: Tensor, own: Tensor, other: Tensor) -> Tensor:
    tp, fp = (membership * own).sum(0), (membership * other).sum(0)
    return torch.stack([tp, fp, own.sum(0) - tp, other.sum(0) - fp])
