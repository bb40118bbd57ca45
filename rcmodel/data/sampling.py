"""Class-balanced sampling. `labels` is a tensor of class indices, or a sequence of any hashable class keys."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

Labels = Tensor | Sequence[Hashable]


def group_by_class(labels: Labels, generator: torch.Generator | None = None) -> tuple[Tensor, ...]:
    """Return the sample indices of each class: shuffled with `generator`, or in their given order if it is None."""
    class_indices = _encode_labels(labels)
    order = torch.arange(len(labels)) if generator is None else torch.randperm(len(labels), generator=generator)
    if not len(order):
        return ()
    return order[class_indices[order].argsort(stable=True)].split(class_indices.bincount().tolist())


def sample_round_robin(labels: Labels, max_count: int, generator: torch.Generator | None = None) -> Tensor:
    """Return at most `max_count` distinct indices: one of each class, then a second of each, and so on.

    If `generator` is None, each class's samples are taken in their given order.
    """
    if not (groups := group_by_class(labels, generator)):
        return torch.zeros(0, dtype=torch.int64)
    ranks = torch.cat([torch.arange(len(group)) for group in groups])
    return torch.cat(groups)[ranks.argsort(stable=True)[:max_count]]


def sample_balanced_epoch(labels: Labels, max_repeats: int, generator: torch.Generator) -> Tensor:
    """Return at least `len(labels)` shuffled indices with equal class counts, as far as `max_repeats` allows."""
    groups = [group for group in group_by_class(labels, generator) if len(group)]
    class_sizes = torch.tensor([len(group) for group in groups])
    max_quota = -(-len(labels) // len(groups))
    while (quotas := (max_repeats * class_sizes).clamp_max(max_quota)).sum() < len(labels):
        max_quota += -(-(len(labels) - int(quotas.sum())) // len(groups))
    indices = torch.cat([group[torch.arange(quota) % len(group)] for group, quota in zip(groups, quotas, strict=True)])
    return indices[torch.randperm(len(indices), generator=generator)]


def compute_balanced_weights(labels: Labels) -> Tensor:
    """Return a CPU weight for each sample such that each class sums to 1, for `torch.multinomial` or a loss."""
    class_indices = _encode_labels(labels)
    return 1 / class_indices.bincount()[class_indices]


def _encode_labels(labels: Labels) -> Tensor:
    """Return class indices on the CPU. Keys are numbered in order of first occurrence."""
    if isinstance(labels, Tensor):
        return labels.cpu()
    indices: dict[Hashable, int] = {}
    return torch.tensor([indices.setdefault(label, len(indices)) for label in labels], dtype=torch.int64)
