"""Two real processes. Run as a script, this file is one of them."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import rckernels
from rckernels.head import LossWeights, definition
from rckernels.head.backend import LossOptions, Processes

WEIGHTS = LossWeights(0.9, 1.3, 2.0, 0.2, 0.7)


def test_shards_add_up_to_the_joined_batch(batch, device):
    """Two equal shards, of which the hook makes the second."""
    from rckernels.head.dispatch import get_compiled_backend

    z, prototypes, radii, target = inputs = batch(70, 9, 4)
    options, processes = LossOptions(*WEIGHTS, 32.0, 0.0, -100, False), Processes(lambda totals: totals.mul_(2), 2)
    with torch.no_grad():
        value, flat, _ = get_compiled_backend(z).loss(
            (*inputs, None), options, True, processes, torch.float64, None, flat=True
        )
    expected = definition.prototype_loss(z.repeat(2, 1), prototypes, radii, target.repeat(2), WEIGHTS)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(flat, torch.cat([x.flatten() for x in torch.autograd.grad(expected, inputs[:3])]))


def test_distributed_training_follows_the_joined_batch(python, tmp_path, pytestconfig):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(pytestconfig.rootpath)}
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: python(__file__, rank, tmp_path / "store", env=env, timeout=300), range(2))
        assert [output.split()[-1] for output in outputs] == ["agreed", "agreed"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Linear(5, 8)
        self.prototypes = torch.nn.Parameter(torch.rand(3, 8))
        self.radii = torch.nn.Parameter(torch.full((3,), 0.2))

    def forward(self, x, target, loss, **options):
        return loss(self.features(x).sigmoid(), self.prototypes, self.radii, target, straight_through=True, **options)


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model, x, target = Model(), torch.randn(90, 5), torch.randint(3, (90,))
    target[::7] = -100
    parameters, shared = list(model.parameters()), torch.nn.parallel.DistributedDataParallel(model)
    compiled = torch.compile(rckernels.prototype_loss, fullgraph=True, backend="aot_eager")

    def shard(cut):
        return [part.tensor_split([cut])[rank] for part in (x, target)]

    for loss, oracle, options, cuts in [
        (rckernels.information_loss, definition.information_loss, {}, (45, 0)),
        (rckernels.prototype_loss, definition.prototype_loss, {"weights": WEIGHTS}, (45, 70, 1, 0, 90)),
        (compiled, definition.prototype_loss, {"weights": WEIGHTS}, (70, 0)),
    ]:
        expected = model(x, target, oracle, **options)
        gradients = torch.autograd.grad(expected, parameters)
        for cut in cuts:
            model.zero_grad()
            actual = shared(*shard(cut), loss, group=dist.group.WORLD, **options)
            actual.backward()
            torch.testing.assert_close([actual, *(p.grad for p in parameters)], [expected, *gradients])

    def curvature(loss):
        slopes = torch.autograd.grad(loss, parameters, create_graph=True)
        return torch.autograd.grad(sum(slope.sum() for slope in slopes), model.prototypes)[0]

    actual = curvature(model(*shard(70), rckernels.prototype_loss, group=dist.group.WORLD))
    dist.all_reduce(actual)
    torch.testing.assert_close(actual / 2, curvature(model(x, target, definition.prototype_loss)))
    dist.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
