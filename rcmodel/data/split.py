"""Selection of held-out images, with near-duplicates kept in one split."""

import torch
from torch import Tensor

from rcmodel.data.duplicates import SIMILARITY_THRESHOLDS, SMALL_GROUP_SIZE, compute_signatures, compute_thumbnails
from rcmodel.data.sampling import group_by_class
from rcmodel.data.store import ImageStore

MAX_SKIPPED_FRACTION = 0.25
MIN_CLASS_SIZE = 4  # smaller classes keep every image for training


def split_held_out(
    store: ImageStore, labels: Tensor, fraction: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the training indices, and the held-out indices: about `fraction` of each class."""
    is_held_out = torch.zeros(len(labels), dtype=torch.bool)
    signatures = compute_signatures(compute_thumbnails(store))
    for members in group_by_class(labels, generator):
        if len(members) >= MIN_CLASS_SIZE:
            is_held_out[members[_select_groups(signatures[members], max(1, round(fraction * len(members))))]] = True
    return (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]


def _select_groups(signatures: Tensor, target_count: int) -> Tensor:
    """Return a mask of about `target_count` rows, none of which has a near-duplicate outside the mask."""
    max_count = max(target_count, min(2 * target_count, len(signatures) // 2))
    # One large group would dominate the held-out set, so large groups stay in training if they are rare.
    max_group_size = max(SMALL_GROUP_SIZE, target_count // 10)
    mask, skipped_fraction = _collect_groups(
        signatures, SIMILARITY_THRESHOLDS[0], target_count, max_count, max_group_size
    )
    if mask.sum() >= target_count and skipped_fraction <= MAX_SKIPPED_FRACTION:
        return mask
    for threshold in SIMILARITY_THRESHOLDS:
        mask, _ = _collect_groups(signatures, threshold, target_count, max_count, max_count)
        if 2 * mask.sum() >= target_count:
            break
    return mask


def _collect_groups(
    signatures: Tensor, threshold: float, target_count: int, max_count: int, max_group_size: int
) -> tuple[Tensor, float]:
    """Return a mask of whole groups with at most `max_count` rows, and the fraction of tried rows that it omits."""
    mask = torch.zeros(len(signatures), dtype=torch.bool)
    is_visited = mask.clone()
    selected_count = tried_count = 0
    while selected_count < target_count and tried_count < min(len(signatures), 4 * target_count + 16):
        if not is_visited[tried_count]:
            max_size = min(max_group_size, max_count - selected_count)
            group = _find_group(signatures, tried_count, threshold, max_size)
            is_visited |= group
            if group.sum() <= max_size:
                mask |= group
                selected_count = int(mask.sum())
        tried_count += 1
    return mask, 1 - float(mask[:tried_count].float().mean())


def _find_group(signatures: Tensor, start_index: int, threshold: float, max_size: int) -> Tensor:
    """Return a mask of the rows linked to `start_index`, by a breadth-first search that stops past `max_size` rows."""
    group = torch.zeros(len(signatures), dtype=torch.bool)
    frontier = group.clone()
    frontier[start_index] = True
    while frontier.any():
        group |= frontier
        if group.sum() > max_size:
            break
        frontier = (signatures @ signatures[frontier].T > threshold).any(1) & ~group
    return group
