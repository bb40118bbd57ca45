"""What users of `cross_entropy` expect, checked against `cross_entropy` itself; and `PrototypeHead`."""

from functools import partial

import pytest
import scipy.linalg
import torch
from torch.nn import functional

import rckernels
from rckernels.head import LossWeights, definition

CROSS_ENTROPY_ONLY = LossWeights(0.0, 0.0, 0.0, 0.0, 1.0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def assert_close_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (actual, expected)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_soft", [False, True])
def test_row_terms_match_cross_entropy(batch, device, reduction, label_smoothing, is_weighted, is_soft):
    z, prototypes, radii, target = batch(30, 8, 5)
    if is_soft:
        target = torch.randn(30, 5, generator=torch.Generator().manual_seed(0)).to(z).softmax(1)
    weight = torch.tensor([0.01, 0.2, 0.0, 0.03, 0.05]).to(z) if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    actual = rckernels.prototype_loss(z, prototypes, radii, target, CROSS_ENTROPY_ONLY, class_weights=weight, **options)
    logits = -32 / 8 * (z[:, None] - prototypes).square().sum(2)
    assert_close_with_gradients(actual, functional.cross_entropy(logits, target, weight, **options), (z, prototypes))


def test_reductions_agree_with_batch_level_terms(batch):
    inputs = batch(30, 8, 5)
    weight, target = torch.arange(1.0, 6.0).to(inputs[0]), inputs[3]
    compute_loss = partial(rckernels.prototype_loss, *inputs, class_weights=weight)
    assert_close_with_gradients(compute_loss(reduction="none").sum(), compute_loss(reduction="sum"), inputs[:3])
    total_weight = weight[target[target >= 0]].sum()
    assert_close_with_gradients(compute_loss(reduction="none").sum() / total_weight, compute_loss(), inputs[:3])
    assert not compute_loss(reduction="none")[target < 0].any()


def test_one_hot_target_equals_labels(batch):
    *floats, target = batch(30, 8, 5)
    one_hot = (target[:, None] == torch.arange(5).to(target)).float()
    actual, expected = (rckernels.prototype_loss(*floats, each) for each in (one_hot, target))
    assert_close_with_gradients(actual, expected, floats)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.int64], ids=str)
def test_leading_dimensions_and_integer_dtypes(batch, dtype):
    z, prototypes, radii, target = batch(24, 8, 5)
    nested = z.view(2, 3, 4, 8), prototypes, radii, target.view(2, 3, 4).to(dtype)
    for op in (rckernels.prototype_loss, rckernels.information_loss, rckernels.soft_confusion):
        assert_close_with_gradients(op(*nested), op(z, prototypes, radii, target), z)
    assert torch.equal(rckernels.membership(*nested[:3]), rckernels.membership(z, prototypes, radii).view(2, 3, 4, 5))
    assert rckernels.squared_distance(*nested[:2]).shape == (2, 3, 4, 5)
    assert rckernels.prototype_loss(*nested, reduction="none").shape == (2, 3, 4)


def compute_all_ops(z, prototypes, radii, target):
    counts = rckernels.soft_confusion(z, prototypes, radii, target)
    pairs = rckernels.squared_distance(z, prototypes) * rckernels.membership(z, prototypes, radii)
    losses = (op(z, prototypes, radii, target) for op in (rckernels.prototype_loss, rckernels.information_loss))
    return (
        rckernels.nearest_prototype(z, prototypes)[0].sum()
        + pairs.mean()
        + rckernels.shannon_criterion(counts, True).sum()
        + sum(losses)
    )


def test_grad_and_vmap_match_a_loop(batch):
    z, prototypes, radii, target = batch(24, 8, 5)
    z, target = z.view(4, 6, 8), target.view(4, 6)
    transformed = torch.func.vmap(torch.func.grad(compute_all_ops, (1, 2)), (0, None, None, 0))
    actual = transformed(z, prototypes, radii, target)
    for index in range(4):
        value = compute_all_ops(z[index], prototypes, radii, target[index])
        torch.testing.assert_close(tuple(x[index] for x in actual), torch.autograd.grad(value, (prototypes, radii)))


def test_invalid_label_raises_under_vmap(make_batch):
    z, prototypes, radii, target = make_batch(24, 8, 5)
    target[20] = 5
    with pytest.raises(IndexError, match="label 5"):
        torch.func.vmap(rckernels.prototype_loss, (0, None, None, 0))(
            z.view(4, 6, 8), prototypes, radii, target.view(4, 6)
        )


def test_new_arguments_compile_to_one_graph(batch, device):
    def compute_losses(z, prototypes, radii, target):
        compute_loss = partial(rckernels.prototype_loss, z.view(2, -1, 8), prototypes, radii, target.view(2, -1).int())
        weight = torch.arange(1.0, 6.0, device=z.device)
        return compute_loss(class_weights=weight, reduction="sum") + compute_loss(reduction="none").sum()

    inputs = batch(24, 8, 5)
    compiled = torch.compile(compute_losses, fullgraph=True, backend="aot_eager")
    assert_close_with_gradients(compiled(*inputs), compute_losses(*inputs), inputs[:3])


@pytest.mark.parametrize("learning_rate", [3e-2, 1.0])
def test_head_trains_with_radii_in_range(device, learning_rate):
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(10, (128,), generator=generator).to(device)
    features = torch.randn(128, 64, generator=generator).to(device).requires_grad_()
    head = rckernels.PrototypeHead(64, 10).to(device)
    optimizer, has_left_range = torch.optim.Adam([features, *head.parameters()], learning_rate), False
    for _ in range(200):
        optimizer.zero_grad()
        loss = head.compute_loss(features, target, weights=LossWeights(information=0.0))
        loss.backward()
        optimizer.step()
        has_left_range |= bool((head.radii <= 0).any())
        assert loss.isfinite()
        assert ((head.get_radii() > 0) & (head.get_radii() <= 1)).all()
    assert has_left_range
    assert torch.equal(head(features).argmax(1), target)


def test_head_logits_are_those_of_its_loss(batch, device):
    features, *_, target = batch(30, 200, 5)
    head = rckernels.PrototypeHead(200, 5).to(features)
    expected = functional.cross_entropy(head(features), target)
    assert_close_with_gradients(head.compute_loss(features, target, weights=CROSS_ENTROPY_ONLY), expected, features)
    torch.testing.assert_close(
        head.compute_loss(features, target),
        definition.prototype_loss(features.sigmoid(), head.prototypes, head.radii, target, scale=50.0),
    )


def test_initial_prototypes_are_hadamard_rows():
    signs = (rckernels.PrototypeHead(16, 5).prototypes - 0.5).sign()
    assert signs.tolist() == scipy.linalg.hadamard(16)[:5].tolist()
