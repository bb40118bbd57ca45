"""Changing the classes of a plain module through its last linear layer."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rcmodel.errors import InputError


def find_last_layer(module: nn.Module, class_count: int) -> nn.Linear | None:
    """Return the last linear layer of `module`, if it has `class_count` outputs."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return layers[-1] if layers and layers[-1].out_features == class_count else None


@torch.no_grad()
def select_outputs_(module: nn.Module, class_count: int, kept_indices: Iterable[int], added_count: int = 0) -> None:
    """Keep the outputs `kept_indices`, and append `added_count` outputs that are initialised to their mean."""
    layer = find_last_layer(module, class_count)
    if layer is None:
        raise InputError(f"the module must end in a linear layer with {class_count} outputs for its classes to change")
    indices = list(kept_indices)

    def select_rows(old: Tensor) -> nn.Parameter:
        return nn.Parameter(torch.cat([old[indices], *[old[indices].mean(0, keepdim=True)] * added_count]))

    layer.weight, layer.out_features = select_rows(layer.weight), len(indices) + added_count
    if layer.bias is not None:
        layer.bias = select_rows(layer.bias)
