"""The guard works where the weights are, whatever torch's default device is."""

import torch

from rckernels.bits import flip_bits_
from rcmodel.faults.guard import WeightGuard


def test_repair_ignores_the_default_device():
    module = torch.nn.Linear(100, 100).eval()
    expected = module.weight.detach().clone()
    with torch.device("meta"):
        guard = WeightGuard(module)
        flip_bits_(module.weight, [5])
        assert guard.repair().repaired == {"weight": 1}
    assert torch.equal(module.weight, expected)
