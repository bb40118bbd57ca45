"""Distillation, and the smoothing of the first layer."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from torch import nn
from torch.nn import functional

from rcmodel.model import Encoder, EncoderConfig
from rcmodel.training import Step
from rcmodel.training.distillation import (
    FEATURE_WEIGHT,
    TEMPERATURE,
    WEIGHT,
    DistillationTargets,
    compute_distillation_loss,
)
from rcmodel.training.layerwise_learning_rates import compute_layerwise_scales
from rcmodel.training.losses import SoftmaxObjective
from rcmodel.training.wiener_filter import smooth_first_layer_


def test_distillation_covers_only_masked_rows_and_columns():
    student, teacher = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    rows, columns = torch.arange(6) % 3 > 0, torch.tensor([True, False, True, True])
    p, q = (softmax(x[rows][:, columns].numpy() / TEMPERATURE, 1) for x in (teacher, student))
    loss = compute_distillation_loss(
        student.requires_grad_(), torch.empty(6, 0), DistillationTargets(teacher, rows, columns)
    )
    assert loss.item() == pytest.approx(WEIGHT * TEMPERATURE**2 * rel_entr(p, q).sum() / 6, rel=1e-4)
    loss.backward()
    assert torch.equal(student.grad != 0, rows[:, None] & columns)


@pytest.mark.parametrize("scale", [1e-3, 1, 50])
def test_feature_distillation_is_scale_invariant(scale):
    student, teacher = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    logits, rows, columns = torch.zeros(6, 2), torch.arange(6) % 3 > 0, torch.ones(2, dtype=bool)
    loss = compute_distillation_loss(
        logits, scale * student, DistillationTargets(logits, rows, columns, scale * teacher)
    )
    errors = ((student - teacher)[rows].numpy() ** 2).sum() / 6
    assert loss.item() == pytest.approx(FEATURE_WEIGHT * errors / teacher.numpy().var(0, ddof=1).sum(), rel=1e-4)
    assert compute_distillation_loss(logits, student, DistillationTargets(logits, rows, columns, torch.ones(6, 5))) == 0


def test_layerwise_scales_change_step_size_but_not_optimizer_state_order():
    def run_one_step(front_loaded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 3))
        before = copy.deepcopy(model)
        learning_rate_scales = compute_layerwise_scales(model) if front_loaded else None
        step = Step(
            SoftmaxObjective(model, model[-1]), 1e-3, 0, torch.float32, learning_rate_scales=learning_rate_scales
        )
        step(torch.randn(8, 4), torch.arange(8) % 3)
        moved = [(new.weight - old.weight).abs().max().item() for new, old in zip(model, before, strict=True)]
        return moved, step.get_moments()

    (even, default_moments), (loaded, moments) = run_one_step(False), run_one_step(True)
    assert even == pytest.approx([1e-3, 1e-3, 1e-3, 4e-3], rel=1e-3)  # Adam's first step is its rate
    assert loaded == pytest.approx([4e-3, 1.4e-3, 0.35e-3, 1.4e-3], rel=1e-3)
    torch.testing.assert_close(moments, default_moments)


def test_wiener_filter_matches_least_squares():
    torch.manual_seed(0)
    encoder = Encoder(EncoderConfig("custom", (16, 16), (16, 16), (0.0,) * 3, (1.0,) * 3), nn.Conv2d(3, 4, 3))
    before, grey = copy.deepcopy(encoder.backbone), torch.rand(200, 1, 16, 16).expand(-1, 3, -1, -1)
    smooth_first_layer_(encoder, grey, 0.1, torch.Generator().manual_seed(0))

    def patches(images):
        return functional.unfold(images, 3).transpose(1, 2).flatten(0, 1).numpy()

    targets = patches(grey) @ before.weight.detach().flatten(1).numpy().T
    expected = np.linalg.lstsq(patches(grey + 0.1 * torch.randn(grey.shape)), targets, rcond=None)[0].T
    weight = encoder.backbone.weight.detach()
    np.testing.assert_allclose(weight.flatten(1), expected, atol=0.01)
    assert weight.std(1).max() < 0.01 < before.weight.std(1).mean()  # colour no longer moves it
