import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from rcmodel.faults import BitFlips, ChosenBits, WorstBits, inject


@pytest.mark.parametrize("bits", ["sign", "mantissa"])
def test_search_matches_exhaustive_search(bits):
    torch.manual_seed(0)
    model, points = nn.Linear(4, 3), torch.randn(32, 4)
    labels = model(points).argmax(1)

    def measure_damage(fault):
        with inject(model, fault, bits=bits):
            return (model(points).argmax(1) != labels).sum().item(), cross_entropy(model(points), labels).item()

    positions = [31] if bits == "sign" else range(23)
    all_bits = [(name, 32 * i + b) for name, p in model.named_parameters() for i in range(p.numel()) for b in positions]
    assert measure_damage(WorstBits(points, labels)) == max(
        measure_damage(ChosenBits({name: bit})) for name, bit in all_bits
    )


def test_three_worst_bits_reduce_accuracy_unlike_random_bits(device):
    torch.manual_seed(0)
    labels = torch.arange(400) % 8
    points = torch.randn(8, 16)[labels] + 0.3 * torch.randn(400, 16)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(40):
        optimiser.zero_grad()
        cross_entropy(model(points), labels).backward()
        optimiser.step()
    model.to(device)

    def measure_accuracy(fault, seed=0):
        with inject(model, fault, seed):
            scores = model(points[200:].to(device)).cpu()
        return (scores.argmax(1) == labels[200:]).float().mean()

    assert torch.stack([measure_accuracy(BitFlips(3), seed) for seed in range(9)]).median() > 0.95
    assert measure_accuracy(WorstBits(points[:64], labels[:64], count=3)) < 0.2


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_modes_gradients_and_statistics_are_unchanged(model, images, context, unpack_bits, find_changed_bits):
    model.train()[3].eval().requires_grad_(False)
    model[5].weight.grad = torch.ones_like(model[5].weight)
    before = unpack_bits(model)
    with context():
        record = inject(model, WorstBits(images.clone(), count=2))
    assert len(find_changed_bits(before, model)) == len(record) == 2
    assert [layer.training for layer in model] == [True, True, True, False, True, True] and model.training
    assert [p.requires_grad for p in model.parameters()] == [True] * 4 + [False] * 2 + [True] * 2
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["5.weight"]
    assert (model[5].weight.grad == 1).all()
    assert model.eval()(images).isfinite().all()
