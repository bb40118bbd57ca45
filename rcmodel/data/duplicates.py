"""Detection of near-duplicate images, such as one part at several exposures."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.data.sampling import Labels, group_by_class
from rcmodel.data.store import ImageStore

SIGNATURE_SIDE = 12
# Correlations above which two images are near-duplicates. If a class is so uniform that a threshold links much of it
# into one group, the next is used; the last links nothing.
SIMILARITY_THRESHOLDS = (0.9, 0.97, 0.995, 0.99999, 2.0)
SMALL_GROUP_SIZE = 8
MAX_GROUP_FRACTION = 0.5  # of a class
CHUNK_ELEMENT_COUNT = 1 << 22  # of the similarity matrix


def compute_thumbnails(images: ImageStore | Tensor) -> Tensor:
    """Return a flat grey thumbnail of each image on the CPU. The results of separate batches can be concatenated."""
    batches: Iterable[Tensor] = (
        images.split(64) if isinstance(images, Tensor) else images.batches(torch.arange(len(images)))
    )
    return torch.cat(
        [functional.adaptive_avg_pool2d(batch.cpu().float(), SIGNATURE_SIDE).mean(1).flatten(1) for batch in batches]
    )


def compute_signatures(thumbnails: Tensor) -> Tensor:
    """Return unit vectors without each image's exposure and without the layout that all images share."""
    thumbnails = functional.normalize(thumbnails - thumbnails.mean(1, keepdim=True))
    return functional.normalize(thumbnails - thumbnails.mean(0))


def find_duplicate_groups(images: ImageStore | Tensor, labels: Labels) -> Tensor:
    """Return an int64 group index for each image, numbered from 0. A group is a chain of near-duplicates in a class."""
    return group_thumbnails(compute_thumbnails(images), labels)


def group_thumbnails(thumbnails: Tensor, labels: Labels) -> Tensor:
    """Return `find_duplicate_groups` from the output of `compute_thumbnails`."""
    group_indices = torch.zeros(len(labels), dtype=torch.int64)
    signatures, group_count = compute_signatures(thumbnails), 0
    for members in filter(len, group_by_class(labels)):
        max_size = max(SMALL_GROUP_SIZE, int(MAX_GROUP_FRACTION * len(members)))
        for threshold in SIMILARITY_THRESHOLDS:
            if (components := _find_components(signatures[members], threshold, max_size)) is not None:
                group_indices[members] = group_count + components
                group_count += int(components.max()) + 1
                break
    return group_indices


def _find_components(signatures: Tensor, threshold: float, max_size: int) -> Tensor | None:
    """Return each row's connected component, or None if one has more than `max_size` rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count = len(signatures)
    components = np.arange(row_count)
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // row_count)
    for start in range(0, row_count, chunk_size):
        rows, columns = (signatures[start : start + chunk_size] @ signatures[start:].T > threshold).numpy().nonzero()
        edges = np.ones(len(rows), bool), (components[start + rows], components[start + columns])
        components = connected_components(coo_array(edges, (row_count, row_count)), directed=False)[1][components]
        if np.bincount(components).max() > max_size:
            return None
    return torch.from_numpy(np.unique_inverse(components).inverse_indices)
