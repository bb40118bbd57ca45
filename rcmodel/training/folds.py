"""Cross-validation folds that keep near-duplicates and consecutive images together."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from rcmodel.data import group_by_class

NO_FOLD = -1  # of an image that is in the training set of every fold


def sort_by_name(paths: Sequence[str | None]) -> Tensor:
    """Return the indices of `paths` with numbers ordered by value. Images without a path keep their order."""

    def split_numbers(index: int) -> list[str | int]:
        parts = re.split(r"([0-9]+)", paths[index] or "")
        return [int(part) if position % 2 else part for position, part in enumerate(parts)]

    return torch.tensor(sorted(range(len(paths)), key=split_numbers))


def assign_folds(labels: Tensor, groups: Tensor, order: Tensor, fold_count: int) -> Tensor:
    """Return a fold for each image. Each class is cut, along `order`, into runs of whole `groups`.

    Images taken one after another resemble each other, so random folds would overestimate the accuracy on later ones.
    A class with one group cannot be both trained on and scored, and gets `NO_FOLD`.
    """
    folds = torch.full_like(labels, NO_FOLD)
    for class_index, positions in enumerate(group_by_class(labels[order])):
        members = order[positions]
        _, group_indices, sizes = groups[members].unique(return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            continue
        first_positions = torch.zeros_like(sizes).scatter_reduce(
            0, group_indices, torch.arange(len(members)), "amin", include_self=False
        )
        group_order = first_positions.argsort()
        midpoints = (sizes[group_order].cumsum(0) - sizes[group_order] / 2) / len(members)
        group_folds = torch.empty_like(sizes)
        # The rotation spreads the classes that have fewer groups than folds.
        group_folds[group_order] = ((midpoints * fold_count).long() + class_index) % fold_count
        folds[members] = group_folds[group_indices]
    return folds
