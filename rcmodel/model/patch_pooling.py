"""From an image's patch tokens to one descriptor that keeps small defects.

A mean over all patches hides a defect that covers a few of them. So beside that global part, the descriptor has a
local part: the mean of the patches that are farthest from a bank of ordinary patches, as in AnomalyDINO (Damm et
al., 2025), and the mean of their residuals from the bank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rckernels import nearest_prototype

# Chosen by grouped cross-validation. A patch's anomaly is in units of the mean anomaly of ordinary patches.
POOLED_PATCH_COUNT = 48
POOLING_TEMPERATURE = 0.15
SCORED_PATCH_COUNT = 4  # the image's anomaly score is the logarithm of the mean of so many largest anomalies
CENTROIDS_PER_PART = 384
KMEANS_ITERATIONS = 4
SCALE_SAMPLE_COUNT = 512  # patches of each part, from which the mean anomaly is estimated
MIN_SCALE = 1e-3  # of a squared distance; float32 cannot resolve less between layer-normalised tokens


class PatchPooling(nn.Module):
    """The descriptor is [class tokens, mean patches, pooled patches, pooled residuals, anomaly score]."""

    centroids: Tensor  # [blocks, count, D]
    block_weights: Tensor  # [blocks]; the weighted sum of an ordinary patch's squared distances is about 1
    typical_score: Tensor  # the median anomaly score of the reference images

    def __init__(self, block_count: int, token_size: int) -> None:
        super().__init__()
        self.descriptor_size = 4 * block_count * token_size + 1
        self.register_buffer("centroids", torch.zeros(block_count, 1, token_size))
        self.register_buffer("block_weights", torch.full((block_count,), 1 / (block_count * token_size)))
        self.register_buffer("typical_score", torch.tensor(0.0))

    def forward(self, tokens: Tensor, is_excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the descriptors, and each patch's anomaly [B, patches]. `is_excluded` [B, count] hides centroids."""
        patches = tokens[:, :, 1:]
        nearest = [self._find_nearest(patches[:, block], block, is_excluded) for block in range(len(self.centroids))]
        residuals = patches - torch.stack(nearest, 1)
        anomaly = (residuals.square().sum(3) * self.block_weights[:, None]).sum(1)
        largest, indices = anomaly.topk(min(POOLED_PATCH_COUNT, anomaly.shape[1]))
        weights = torch.zeros_like(anomaly).scatter(1, indices, (largest / POOLING_TEMPERATURE).softmax(1))
        pooled = [(weights[:, None, None] @ values)[:, :, 0] for values in (patches, residuals)]
        score = (largest[:, :SCORED_PATCH_COUNT].mean(1, keepdim=True) + 1e-3).log()
        parts = tokens[:, :, 0], patches.mean(2), *pooled
        return torch.cat([*(part.flatten(1) for part in parts), score], 1), anomaly

    @torch.no_grad()
    def fit_(self, parts: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        """Cluster each of `parts`, patches [blocks, count, D] of disjoint images, and return each centroid's part.

        A training image is later scored without its own part's centroids, as a new image would be.
        """
        clusters = [torch.stack([_run_kmeans(block.float(), generator) for block in part]) for part in parts]
        self.centroids = torch.cat(clusters, 1)
        part_indices = torch.cat([torch.full((cluster.shape[1],), index) for index, cluster in enumerate(clusters)])
        samples = [part[:, :: -(-part.shape[1] // SCALE_SAMPLE_COUNT)].float() for part in parts]
        distances = []
        for index, sample in enumerate(samples):
            is_excluded = (part_indices == index)[None].to(sample.device) if len(parts) > 1 else None
            nearest = [self._find_nearest(rows[None], block, is_excluded)[0] for block, rows in enumerate(sample)]
            distances.append((sample - torch.stack(nearest)).square().sum(2))
        variances = torch.cat(samples, 1).var(1, correction=0).sum(1).clamp_min(MIN_SCALE)
        mean_distances = torch.cat(distances, 1).mean(1).clamp_min(MIN_SCALE)
        self.block_weights = 1 / (variances * (mean_distances / variances).sum())
        return part_indices

    def _find_nearest(self, patches: Tensor, block: int, is_excluded: Tensor | None) -> Tensor:
        """Return the nearest centroid of each of `patches` [B, count, D]."""
        centroids = self.centroids[block]
        if is_excluded is None and not torch.compiler.is_exporting():
            return centroids[nearest_prototype(patches.detach(), centroids)[1]]
        offsets = centroids.square().sum(1) / 2
        if is_excluded is not None:
            offsets = torch.where(is_excluded, torch.inf, offsets)[:, None]
        return centroids[(patches.detach() @ centroids.T).sub_(offsets).max(2).indices]


def _run_kmeans(points: Tensor, generator: torch.Generator) -> Tensor:
    """A few of Lloyd's iterations on the device of `points`. A centroid that loses all its points stays in place."""
    count = min(CENTROIDS_PER_PART, -(-len(points) // 2))
    centroids = points[torch.randperm(len(points), generator=generator)[:count]]
    for _ in range(KMEANS_ITERATIONS):
        nearest = nearest_prototype(points, centroids)[1]
        # A matrix product, since index_add is not deterministic on a GPU.
        membership = (nearest == torch.arange(count, device=points.device)[:, None]).to(points.dtype)
        sizes = membership.sum(1, keepdim=True)
        centroids = torch.where(sizes > 0, membership @ points / sizes, centroids)
    return centroids
