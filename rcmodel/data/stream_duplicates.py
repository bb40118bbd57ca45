"""Near-duplicates in a stream of images, so that the frames of one scene count as one observation."""

from collections.abc import Container, Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.data.duplicates import SIGNATURE_SIDE, compute_thumbnails

DEFAULT_RADIUS, MAX_RADIUS = 0.01, 0.1  # in 1 - correlation; the default applies without replay data
REFERENCE_COUNT, CHUNK_SIZE, SEARCHED_COUNT = 2048, 256, 4096  # images: for the radius; new and earlier, in one search
CONSECUTIVE_FACTOR = 3.0  # on the radius. Independent images are rarely both similar and consecutive


def compute_signatures(images: Iterable[Tensor]) -> Tensor:
    """Return grayscale thumbnails with zero mean and unit norm, which are invariant to exposure."""
    chunks = [compute_thumbnails(torch.stack(chunk)) for chunk in batched(images, 64)]
    thumbnails = torch.cat([torch.zeros(0, SIGNATURE_SIDE**2), *chunks])
    return functional.normalize(thumbnails - thumbnails.mean(1, keepdim=True), eps=1e-2)


def estimate_radius(training: Sequence[Tensor], validation: Sequence[Tensor]) -> float:
    """Return half the lower quartile of the distance from a validation image to its nearest training image.

    Those images are distinct, so the radius is small where all images look alike, as on an inspection line.
    """
    if not (training and validation):
        return DEFAULT_RADIUS
    known, new = (compute_signatures(images[:REFERENCE_COUNT]) for images in (training, validation))
    distances = 1 - (new @ known.T).amax(1)
    return min(max(float(distances.quantile(0.25)) / 2, 1e-5), MAX_RADIUS)


def compute_distances(earlier: Tensor, new: Tensor) -> Tensor:
    """Return the distances [len(new), len(earlier) + len(new)] of `new` signatures to their predecessors; else inf."""
    distances = 1 - new @ torch.cat([earlier, new]).T
    distances.diagonal(len(earlier) - 1).div_(CONSECUTIVE_FACTOR)
    return distances.masked_fill(torch.ones_like(distances, dtype=torch.bool).triu(len(earlier)), torch.inf)


class DuplicateIndex[Key]:
    """The signatures of the latest `SEARCHED_COUNT` images, each under a key."""

    def __init__(self, radius: float, keys: Sequence[Key], images: Sequence[Tensor]) -> None:
        self.radius = radius
        self._keys, self._signatures = list(keys[-SEARCHED_COUNT:]), compute_signatures(images[-SEARCHED_COUNT:])

    def add(self, keys: Sequence[Key], images: Tensor) -> list[Key | None]:
        """Add `images`, and return for each the key of its nearest earlier near-duplicate, or None."""
        matches: list[Key | None] = []
        for start in range(0, len(images), CHUNK_SIZE):
            new = compute_signatures(images[start : start + CHUNK_SIZE])
            distances, indices = (column.tolist() for column in compute_distances(self._signatures, new).min(1))
            known = [*self._keys, *keys[start : start + CHUNK_SIZE]]
            matches += [known[i] if d < self.radius else None for d, i in zip(distances, indices, strict=True)]
            self._keys, self._signatures = known[-SEARCHED_COUNT:], torch.cat([self._signatures, new])[-SEARCHED_COUNT:]
        return matches

    def retain(self, keys: Container[Key]) -> None:
        """Keep only the latest image of each of `keys`."""
        rows = sorted({key: row for row, key in enumerate(self._keys) if key in keys}.values())
        self._keys, self._signatures = [self._keys[row] for row in rows], self._signatures[rows]
