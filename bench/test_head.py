"""The fused loss, forward and backward, on the CPU."""

from functools import partial

import pytest
import torch

from rckernels.head import definition, prototype_loss

# For each (B, N, K), the minimum ratio to each peer. A large shape need meet only one of its two.
SMALL, LARGE = {"eager": 10, "torch.compile": 2}, {"torch.compile": 2, "three matrix products": 0.8}
SHAPES = {
    (96, 128, 12): SMALL,
    (128, 64, 10): SMALL,
    (256, 64, 20): SMALL,
    (1024, 128, 100): LARGE,
    (4096, 256, 1000): LARGE,
}


def make_batch(rows, width, classes):
    """As in the middle of training: binary prototypes, and most rows inside their own container."""
    generator = torch.Generator().manual_seed(0)
    prototypes = torch.rand(classes, width, generator=generator).round()
    target = torch.randint(classes, (rows,), generator=generator)
    z = (2 * prototypes[target] - 1 + torch.randn(rows, width, generator=generator)).sigmoid()
    return z.requires_grad_(), prototypes.requires_grad_(), torch.full((classes,), 0.25, requires_grad=True), target


def step(loss, z, prototypes, radii, target):
    z.grad = prototypes.grad = radii.grad = None
    loss(z, prototypes, radii, target).backward()
    return z.grad, prototypes.grad, radii.grad


def products(z, prototypes):
    """Into outputs made beforehand, so that nothing but the products is timed."""
    pairs, of_z, of_prototypes = z @ prototypes.T, torch.empty_like(z), torch.empty_like(prototypes)

    def run():
        torch.mm(z, prototypes.T, out=pairs)
        torch.mm(pairs, prototypes, out=of_z)
        torch.mm(pairs.T, z, out=of_prototypes)

    return run


@pytest.mark.parametrize("implementation", ["ours", "eager", "torch.compile", "three matrix products"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prototype_loss(compare_timing, shape, implementation):
    inputs = make_batch(*shape)
    run = partial(
        compare_timing, f"fused loss {shape}, CPU", implementation, target=SHAPES[shape].get(implementation), warmup=3
    )
    if implementation == "three matrix products":
        run(products(inputs[0].detach(), inputs[1].detach()))
        return
    loss = prototype_loss if implementation == "ours" else definition.prototype_loss
    if implementation == "torch.compile":
        loss = torch.compile(loss, fullgraph=True, dynamic=False)
    actual = run(partial(step, loss, *inputs))
    for gradient, expected in zip(actual, step(definition.prototype_loss, *inputs), strict=True):
        assert (gradient - expected).norm() <= 1e-3 * expected.norm()
