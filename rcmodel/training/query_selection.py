"""Ranking unlabeled images by how much their labels would teach, and clustering them by similarity."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from rcmodel.model.ood_scoring import Familiarity
from rcmodel.training.calibration import whiten_features

# Chosen on held-out folds of the training images of TrashNet and the magnetic tiles.
MARGIN_WEIGHT = 0.5  # relative to the familiarity
NEIGHBOR_COUNT, NEIGHBOR_WEIGHT = 8, 0.75
CLUSTER_SIMILARITY = 3.0  # the least mean similarity within a cluster, in standard deviations of unrelated images'
MIN_POOL_SIZE, POOL_FACTOR = 512, 4  # so many images, and per query, are compared with all others
MIN_CLUSTER_DISTANCE = 0.3  # in 1 - similarity; with few features, unrelated images vary more than that allows
MAX_CLUSTERED_COUNT = 2048  # later images are clusters of one
REFERENCE_COUNT = 256  # rows of the familiarity bank
MAX_CLUSTER_QUERY_COUNT = 10  # enough to learn a class; a cluster's further images wait for the other clusters


@torch.no_grad()
def rank_images(
    scorer: Familiarity, features: Sequence[Tensor | None], scores: Tensor, count: int
) -> tuple[list[int], Tensor]:
    """Return the indices of the images from which to draw `count` queries, best first, and their unit vectors.

    `scores` has each image's familiarity and logit margin. An odd image of a known class has ordinary neighbors,
    whereas those of an unknown class are as doubtful as itself, so each score is averaged with the neighbors'.
    """
    missing = torch.full_like(scorer.centre, torch.nan, device="cpu")  # such an image resembles no other
    stacked = torch.stack([missing if row is None else row for row in features]).to(scorer.bank)
    vectors, scores = whiten_features(scorer, stacked).nan_to_num(0, 0, 0).cpu(), scores.nan_to_num(0, 0, 0)
    scores = (scores - scores.mean(0)) / scores.std(0, correction=0).clamp_min(1e-9)
    scores = scores[:, 0] + MARGIN_WEIGHT * scores[:, 1]
    pool, smoothed = scores.argsort(stable=True)[: max(MIN_POOL_SIZE, POOL_FACTOR * count)], []
    for rows in pool.split(MIN_POOL_SIZE):
        similarities = (vectors[rows] @ vectors.T).scatter(1, rows[:, None], 0).clamp_min(0)
        weights, neighbors = similarities.topk(min(NEIGHBOR_COUNT, len(vectors)))
        differences = (weights * (scores[neighbors] - scores[rows, None])).sum(1) / weights.sum(1).clamp_min(1e-9)
        smoothed.append(scores[rows] + NEIGHBOR_WEIGHT * differences)
    pool = pool[torch.cat(smoothed).argsort(stable=True)]
    return pool.tolist(), vectors[pool]


def cluster_images(scorer: Familiarity, vectors: Tensor) -> list[int]:
    """Return a cluster index for each of `vectors`, by average linkage, numbered in order of first occurrence."""
    from sklearn.cluster import AgglomerativeClustering

    reference, clustered = scorer.bank[-REFERENCE_COUNT:].cpu(), vectors[:MAX_CLUSTERED_COUNT]
    if len(vectors) < 2 or len(reference) < 3:
        return list(range(len(vectors)))
    threshold = max(1 - CLUSTER_SIMILARITY * float((torch.pdist(reference).square() / 2).std()), MIN_CLUSTER_DISTANCE)
    clustering = AgglomerativeClustering(None, metric="precomputed", linkage="average", distance_threshold=threshold)
    clusters = clustering.fit_predict((1 - clustered @ clustered.T).clamp_min(0).numpy()).tolist()
    indices: dict[int, int] = {}
    return [indices.setdefault(key, len(indices)) for key in [*clusters, *range(len(clustered), len(vectors))]]


def limit_clusters(clusters: Sequence[int], is_duplicate: Sequence[bool], count: int) -> list[int]:
    """Return `count` indices into the ranked `clusters`. Duplicates and a large cluster's further images come last."""
    counts, keys = Counter[int](), []
    for index, (cluster, is_repeated) in enumerate(zip_longest(clusters, is_duplicate, fillvalue=False)):
        # Among the best images only, or ordinary ones would displace the rest of an unknown class.
        keys.append((is_repeated, index >= POOL_FACTOR * count, counts[cluster] // MAX_CLUSTER_QUERY_COUNT))
        counts[cluster] += not is_repeated
    return sorted(range(len(clusters)), key=keys.__getitem__)[:count]
