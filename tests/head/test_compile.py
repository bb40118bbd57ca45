import pytest
import torch

import rckernels
from rckernels.head import LossWeights, custom_ops

WEIGHTS = LossWeights(0.9, 1.3, 2.0, 0.2, 0.7)


def with_ops(z, prototypes, radii, target):
    counts = rckernels.soft_confusion(z, prototypes, radii, target)
    return (
        rckernels.squared_distance(z, prototypes).sin().sum()
        + rckernels.nearest_prototype(z, prototypes)[0].sum()
        + rckernels.membership(z, prototypes, radii, relu=True).sum()
        + rckernels.shannon_criterion(counts, straight_through=True).sum()
        + rckernels.information_loss(z, prototypes, radii, target)
        + 2 * rckernels.prototype_loss(z, prototypes, radii, target, WEIGHTS, label_smoothing=0.1)
    )


def with_functions(z, prototypes, radii, target):
    return (
        rckernels.SquaredDistance.apply(z, prototypes).sin().sum()
        + rckernels.Membership.apply(z, prototypes, radii).sum()
        + rckernels.ShannonCriterion.apply(rckernels.SoftConfusion.apply(z, prototypes, radii, target)).sum()
        + rckernels.InformationLoss.apply(z, prototypes, radii, target)
        + 2 * rckernels.PrototypeLoss.apply(z, prototypes, radii, target)
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return torch.device(request.param)


def assert_same(compiled, function, inputs):
    actual, expected = compiled(*inputs), function(*inputs)
    torch.testing.assert_close(actual, expected)
    if expected.requires_grad:
        torch.testing.assert_close(torch.autograd.grad(actual, inputs[:3]), torch.autograd.grad(expected, inputs[:3]))


@pytest.mark.parametrize("function", [with_ops, with_functions])
def test_one_graph_for_any_shape(batch, function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, function, batch(20, 8, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, function, batch(33, 9, 6))


def test_inductor_under_autocast(batch, device):
    z, *rest = batch(20, 8, 5, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        compiled = torch.compile(rckernels.prototype_loss, fullgraph=True)
        assert_same(compiled, rckernels.prototype_loss, (z.detach().bfloat16().requires_grad_(), *rest))


def test_without_autograd(batch):
    with torch.no_grad():
        assert_same(torch.compile(with_ops, fullgraph=True, backend="aot_eager"), with_ops, batch(20, 8, 5))


def test_definition_compiles_where_it_serves(batch):
    compiled = torch.compile(rckernels.prototype_loss, fullgraph=True, backend="aot_eager")
    assert_same(compiled, rckernels.prototype_loss, batch(0, 8, 5))


class Head(torch.nn.Module):
    def forward(self, z, prototypes, radii):
        return rckernels.membership(z, prototypes, radii)


def test_exported_program_holds_only_standard_ops(batch):
    program = torch.export.export(Head(), batch(20, 8, 5)[:3])
    assert "rckernels" not in str(program.graph)
    inputs = batch(20, 8, 5, seed=1)[:3]
    torch.testing.assert_close(program.module()(*inputs), Head()(*inputs))


def test_opcheck(batch, device):
    z, prototypes, radii, target = (x.detach() for x in batch(9, 4, 3, torch.float32))
    z, wide = z.half().T.contiguous().T, torch.float32
    pairs, counts = torch.rand(9, 3, device=device), torch.rand(4, 3, device=device)
    for op, arguments in [
        (custom_ops.squared_distance, (z, prototypes, wide)),
        (custom_ops.squared_distance_backward, (pairs, z, prototypes)),
        (custom_ops.nearest_prototype, (z, prototypes, wide)),
        (custom_ops.membership, (z, prototypes, radii, True, wide)),
        (custom_ops.membership_backward, (pairs, z, prototypes, radii, True)),
        (custom_ops.soft_confusion, (z, prototypes, radii, target, -100, wide)),
        (custom_ops.soft_confusion_backward, (counts, z, prototypes, radii, target, -100)),
        (custom_ops.shannon_criterion, (counts, wide)),
        (custom_ops.shannon_criterion_backward, (radii, counts, True)),
        *(
            (
                torch.ops.rckernels.loss,
                (z, prototypes, radii, target, -100, None, [*WEIGHTS, 9, 0.1], True, None, learn, wide, None),
            )
            for learn in (False, True)
        ),
    ]:
        torch.library.opcheck(op, arguments)
