"""The training step on the fused head: its CUDA graph, and the global settings that it must leave alone."""

import copy

import pytest
import torch
from torch import nn

from rcmodel.training.augment import Augmentation
from rcmodel.training.loop import BatchTrainer
from rcmodel.training.losses import SoftmaxObjective
from rcmodel.training.step import Step


def train_batches(model, use_graph):
    step = Step(SoftmaxObjective(model), 1e-2, dtype=torch.float32)
    trainer, generator = BatchTrainer(step, Augmentation(colour=0.2), use_graph), torch.Generator().manual_seed(0)
    losses = []
    for index in range(10):
        pixels = torch.randint(256, (8, 3, 16, 16), generator=generator, dtype=torch.uint8)
        labels = torch.randint(4, (8,), generator=generator)
        losses.append(trainer(pixels, labels, 1 / (1 + index), generator, graph_key=index // 5).item())
    return trainer, losses


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None], ids=["captured", "synchronizing"])
def test_graph_gives_the_eager_updates(momentum):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=momentum), nn.Flatten(), nn.Linear(768, 4)).cuda()
    reference = copy.deepcopy(model)
    trainer, losses = train_batches(model, True)
    assert trainer.graph.is_captured == (momentum is not None)
    assert losses == pytest.approx(train_batches(reference, False)[1], rel=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_training_keeps_the_callers_float32_precision(python):
    script = """
import torch, rcmodel
torch.backends.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
seen = set()
torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
rcmodel.train((torch.rand(40, 3, 8, 8), ["a", "b"] * 20), backbone="tiny", epochs=1)
print(*seen, torch.backends.cudnn.deterministic)
"""
    assert python("-c", script).split() == ["ieee", "False"]
