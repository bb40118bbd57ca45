import pytest
import torch
from torch.nn.functional import cross_entropy

from rcmodel.attacks import fgsm, perturb, pgd


def test_fgsm_matches_sign_of_cross_entropy_gradient(create_problem):
    model, images, labels = create_problem()
    (gradient,) = torch.autograd.grad(cross_entropy(model(images.requires_grad_()), labels), images)
    expected = (images + 0.02 * gradient.sign()).clamp(0, 1)
    torch.testing.assert_close(fgsm(model, images, labels, 0.02).images, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("class_count", "restarts"), [(2, 1), (5, 5)])
def test_pgd_success_matches_exact_margin_of_linear_model(
    create_problem, compute_min_margin, device, class_count, restarts
):
    model, images, labels = create_problem(200, class_count, linear=True, device=device)
    is_attackable = compute_min_margin(model, images, labels, 0.012) < 0
    assert 0.2 < is_attackable.float().mean() < 0.8
    assert torch.equal(pgd(model, images, labels, 0.012, restarts=restarts, seed=0).success, is_attackable)


def test_targeted_restart_finds_class_that_untargeted_run_misses():
    # Class 1 is close but never exceeds class 0. Class 2 does, but only for a large change of the first pixel.
    class LocalMaximumModel(torch.nn.Module):
        def forward(self, images):
            first_pixel, second_pixel = images[:, 0, 0].T
            return torch.stack(
                [0 * first_pixel, -1 - (second_pixel - 0.5).abs() - first_pixel, 1000 * (first_pixel - 0.599)], 1
            )

    arguments = LocalMaximumModel(), torch.full((8, 1, 1, 2), 0.5), [0] * 8, 0.1
    assert not pgd(*arguments, seed=0).success.all()
    assert pgd(*arguments, restarts=2, seed=0).success.all()


def test_gradient_does_not_vanish_on_confident_model(create_problem, compute_min_margin, wrap_model):
    model, images, labels = create_problem(64, class_count=2, linear=True)
    confident = wrap_model(model, lambda inner, x: 1e4 * inner(x))
    assert torch.equal(
        fgsm(confident, images, labels, 0.012).success, compute_min_margin(model, images, labels, 0.012) < 0
    )


def test_pgd_stops_at_success_and_starts_at_random(create_problem):
    model, images, labels = create_problem(32)
    result = pgd(model, images, labels, 0.01, steps=20, seed=0)
    assert (result.queries[~result.success] == 22).all() and result.queries[result.success].median() <= 4
    assert not torch.equal(pgd(model, images, labels, 0.01).images, pgd(model, images, labels, 0.01).images)


def test_nan_gradient_leaves_images_finite(create_problem, wrap_model):
    model, images, labels = create_problem()
    result = pgd(wrap_model(model, lambda inner, x: inner(x + (0 * x).sqrt())), images, labels, seed=0)
    assert result.images.isfinite().all()


@pytest.mark.parametrize("is_large", [False, True])
def test_pgd_robust_accuracy_is_at_most_that_of_torchattacks(create_problem, is_large):
    torchattacks = pytest.importorskip("torchattacks")
    model, images, labels = create_problem(200, is_large=is_large)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        peer_images = torchattacks.PGD(model, 2 / 255, 0.5 / 255, steps=10)(images, labels)
    assert (
        0 < pgd(model, images, labels, 2 / 255, seed=0).accuracy <= (model(peer_images).argmax(1) == labels).sum() / 200
    )


def test_single_step_perturb_is_noise_plus_unprojected_step(device):
    images = torch.full((2, 3, 64, 64), 0.5, device=device)
    epsilon = torch.tensor([0.01, 0.04])
    change = (perturb(torch.sum, images, epsilon, 1, torch.Generator().manual_seed(0)) - images).cpu()
    quantiles = (change.flatten(1) / epsilon[:, None]).quantile(torch.linspace(0, 1, 5), dim=1)
    torch.testing.assert_close(quantiles.T, torch.linspace(-1, 3, 5).expand(2, 5), rtol=0, atol=0.06)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_perturb_preserves_batch_size_and_parameter_gradients(create_problem, steps):
    model, images, labels = create_problem()
    sizes = []

    def loss(batch):
        sizes.append(len(batch))
        return cross_entropy(model(batch), labels)

    with torch.no_grad():
        attacked = perturb(loss, images, 0.05, steps, torch.Generator().manual_seed(0))
    assert sizes == [16] * steps and all(weight.grad is None for weight in model.parameters())
    assert not attacked.requires_grad and 0 <= attacked.min() <= attacked.max() <= 1
    assert (attacked - images).abs().max() <= (0.15 if steps == 1 else 0.05) + 1e-6
    assert loss(attacked) > 0.9 * loss(fgsm(model, images, labels, 0.05).images) > loss(images)


def test_multi_step_perturb_finds_interior_maximum():
    images = torch.full((1, 1, 8, 8), 0.5)
    attacked = perturb(lambda x: -(x - 0.53).square().sum(), images, 0.1, 10, torch.Generator().manual_seed(0))
    assert (attacked - 0.53).abs().max() < 0.015
