import cma
import numpy as np
import pytest
import torch

from rcmodel.attacks import cma_es, pgd
from rcmodel.attacks.full_cma import FullCMA
from rcmodel.attacks.separable_cma import SeparableCMA


@pytest.mark.parametrize("score", [lambda x: x.sum(-1), lambda x: -((x - 1) * torch.arange(1, 7)).square().sum(-1)])
def test_separable_update_matches_diagonal_of_cma_package(score):
    optimizer = SeparableCMA(3, 6, 12, torch.Generator().manual_seed(0))
    options = {"popsize": 12, "CMA_active": False, "CMA_mirrors": 0, "verbose": -9, "seed": np.nan}
    options["randn"] = lambda *shape: np.zeros(shape)
    oracles = [cma.CMAEvolutionStrategy(np.zeros(6), 1, options) for _ in range(3)]
    for oracle in oracles:
        # The learning rates differ between versions of cma, but the update rule does not.
        oracle.sm.parameters = lambda **_: {"c1": optimizer.rates.c_1, "cmu": optimizer.rates.c_mu}
        oracle.sp.cc = optimizer.rates.c_c
        oracle.adapt_sigma.initialize(oracle)
        oracle.adapt_sigma.cs, oracle.adapt_sigma.damps = optimizer.rates.c_sigma, optimizer.rates.d_sigma
    for _ in range(12):
        points = optimizer.ask()
        scores = score(points)
        optimizer.tell(scores)
        for row, oracle in enumerate(oracles):
            oracle.ask()
            oracle.tell(list(points[row].double().numpy()), (-scores[row]).tolist(), check_points=False)
            oracle.sm.C = np.diag(np.diag(oracle.sm.C))
            oracle.sm.update_now(-1)
            np.testing.assert_allclose(optimizer.mean[row], oracle.mean, rtol=1e-4, atol=1e-5)
            np.testing.assert_allclose(optimizer.sigma[row], oracle.sigma, rtol=1e-4)
            np.testing.assert_allclose(optimizer.variance[row], np.diag(oracle.sm.C), rtol=1e-4)


@pytest.mark.parametrize("optimizer_class", [SeparableCMA, FullCMA])
def test_each_search_converges_to_its_maximum(optimizer_class, device):
    maxima = torch.tensor([[2.0], [-1.0], [0.5]], device=device)
    search = optimizer_class(3, 5, 12, torch.Generator(device).manual_seed(0))
    for generation in range(80):
        if generation == 10:
            indices = torch.tensor([0, 2], device=device)
            search.retain_searches(indices)
            maxima = maxima[indices]
        errors = search.ask() - maxima[:, None]
        search.tell(-(errors * torch.logspace(0, 1, 5, device=device)).square().sum(2))
    assert errors.abs().max() < 0.01


def test_success_is_near_exact_optimum_and_subset_of_pgd(create_problem, compute_min_margin, device):
    model, images, labels = create_problem(64, class_count=2, shape=(3, 4, 4), linear=True, device=device)
    result = cma_es(model, images, labels, 0.03, seed=0)
    is_attackable = compute_min_margin(model, images, labels, 0.9 * 0.03) < 0
    assert is_attackable.sum() > 10 and result.success[is_attackable].all()
    assert not (result.success & ~pgd(model, images, labels, 0.03, seed=0).success).any()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("queries", [3, 13, 14, 15, 26, 100])
def test_query_count_reaches_but_never_exceeds_limit(create_problem, is_large, queries):
    result = cma_es(*create_problem(32, is_large=is_large), 0.01, queries=queries, seed=0)
    assert queries - 1 <= result.queries.max() <= queries


def test_search_stops_per_image_at_first_success(create_problem):
    result = cma_es(*create_problem(32), 0.02, queries=200, seed=0)
    assert (result.queries[~result.success] == 200).all() and result.queries[result.success].min() == 13


@pytest.mark.parametrize("pixels", [1, 3, 1000])
@pytest.mark.parametrize("quantize", [False, True])
def test_changed_pixel_count_is_within_limit(create_problem, device, pixels, quantize):
    model, images, labels = create_problem(shape=(3, 6, 9), device=device)
    images = (images * 255).round() * (1 / 255)  # as torchvision scales them
    result = cma_es(model, images, labels, pixels=pixels, queries=150, quantize=quantize, seed=0)
    changed = (result.images != images).any(1).sum((1, 2))
    assert result.success.any() and 1 <= changed.min() <= changed.max() <= pixels
    assert (result.images - images).abs().max() > 0.5


@pytest.mark.parametrize("full_covariance", [False, True])
def test_pixel_attack_finds_the_only_sensitive_pixel(full_covariance):
    class SinglePixelModel(torch.nn.Module):
        def forward(self, images):
            rows, columns = torch.meshgrid(torch.arange(24), torch.arange(40), indexing="ij")
            weight = (-((rows - 5) ** 2 + (columns - 31) ** 2) / 100).exp()
            logit = ((images[:, 0] - images[:, 1]) * weight).sum((1, 2))
            return torch.stack([torch.full_like(logit, 0.995), logit], 1)

    images = torch.full((4, 2, 24, 40), 0.5)
    result = cma_es(
        SinglePixelModel(), images, [0] * 4, pixels=1, queries=1000, full_covariance=full_covariance, seed=0
    )
    assert result.success.all() and result.images[:, :, 5, 31].tolist() == [[1, 0]] * 4
