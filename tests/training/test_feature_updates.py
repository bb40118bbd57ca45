"""The mathematics of updates on fixed features, against refitting and brute force."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional

from rcmodel.model.ood_scoring import Familiarity
from rcmodel.training.feature_synthesis import reconstruct_directions
from rcmodel.training.frozen.class_addition import RIDGE, _fit_ridge
from rcmodel.training.query_selection import cluster_images, limit_clusters, rank_images


def create_scorer(seed):
    generator, scorer = torch.Generator().manual_seed(seed), Familiarity(64)
    features = 1 + torch.randn(200, 64, generator=generator)
    scorer.fit_reference_(features, torch.arange(200) % 2)
    return scorer, features, generator


@pytest.mark.parametrize("seed", range(3))
def test_closed_form_cross_validation_matches_refitting(seed):
    generator = torch.Generator().manual_seed(seed)
    features, targets = torch.randn(30, 12, generator=generator), torch.randn(30, 2, generator=generator)
    weights, groups = 0.5 + torch.rand(30, generator=generator), torch.randint(-4, 8, (20,), generator=generator)
    coefficients, held_out = _fit_ridge(features, targets, weights, groups)
    design, all_groups = functional.pad(features, (0, 1), value=1), torch.cat([groups, 100 + torch.arange(10)])

    def fit_oracle(rows):
        ridge = Ridge(RIDGE, fit_intercept=False).fit(
            design[rows].numpy(), targets[rows].numpy(), weights[rows].numpy()
        )
        return torch.from_numpy(ridge.coef_.T)

    torch.testing.assert_close(coefficients, fit_oracle(slice(None)), atol=1e-4, rtol=0)
    expected = torch.stack([design[row] @ fit_oracle(all_groups != all_groups[row]) for row in range(30)])
    torch.testing.assert_close(held_out, expected, atol=1e-3, rtol=0)


def test_bank_reconstructs_training_directions():
    scorer, features, _ = create_scorer(0)
    torch.testing.assert_close(reconstruct_directions(scorer), functional.normalize(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_similar_doubtful_images_rank_before_outliers_and_share_cluster(seed):
    scorer, ordinary, generator = create_scorer(seed)
    unknown = 1 + 2 * torch.randn(64, generator=generator) + torch.randn(10, 64, generator=generator)
    scores = torch.zeros(212, 2)
    scores[:10, 0], scores[10:15, 0] = -3, -4  # the unknown class, and isolated outliers that are less familiar still
    rows, vectors = rank_images(scorer, [*unknown, *ordinary, None, None], scores, 10)
    clusters = dict(zip(rows, cluster_images(scorer, vectors), strict=True))
    assert sorted(rows[:10]) == list(range(10))
    assert {row for row in rows if clusters[row] == 0} >= set(range(10))
    assert list(clusters.values()).count(0) <= 12 and clusters[210] != clusters[211]


def test_large_cluster_and_duplicates_yield_to_other_images():
    clusters, is_duplicate = [0] * 13 + [1, 1, 2], [False] * 14 + [True]
    assert limit_clusters(clusters, is_duplicate, 16) == [*range(10), 13, 15, 10, 11, 12, 14]
