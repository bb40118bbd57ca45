"""Learning rates by depth. Early layers have few weights, suit any class, and matter most under attack."""

import math

from torch import Tensor, nn

LAST_LAYER_SCALE, MAX_SCALE = 0.35, 4.0


def compute_layerwise_scales(model: nn.Module) -> dict[Tensor, float]:
    """Return a learning-rate scale for each parameter, inversely proportional to the root of the weights up to it.

    The last layers have enough weights to overfit a few thousand images, which costs clean accuracy. Scales are
    `LAST_LAYER_SCALE` times a power of two, so that the optimiser needs few parameter groups.
    """
    total_count, cumulative_count = sum(parameter.numel() for parameter in model.parameters()), 0
    scales: dict[Tensor, float] = {}
    for parameter in model.parameters():
        cumulative_count += parameter.numel()
        exponent = round(math.log2(total_count / cumulative_count) / 2)
        scales[parameter] = min(MAX_SCALE, LAST_LAYER_SCALE * 2.0**exponent)
    return scales


def freeze_early_layers_(backbone: nn.Module, fraction: float) -> list[nn.Module]:
    """Freeze and return the first layers with weights, which together hold at most `fraction` of the weights."""
    remaining_count = fraction * sum(parameter.numel() for parameter in backbone.parameters())
    frozen_layers = []
    for layer in backbone.modules():
        parameters = list(layer.parameters(recurse=False))
        remaining_count -= sum(parameter.numel() for parameter in parameters)
        if remaining_count < 0:
            break
        for parameter in parameters:
            parameter.requires_grad_(False)
        if parameters:
            frozen_layers.append(layer)
    return frozen_layers
