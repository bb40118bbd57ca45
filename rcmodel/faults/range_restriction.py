"""Range restriction: replacing the weights that a fault has moved far outside their tensor's range."""

import torch
from torch import nn

from rcmodel.faults.tensors import named_tensors

RANGE_FACTOR = 1.5  # on the largest recorded magnitude


class WeightRanges:
    """The minimum and the maximum of each floating-point tensor of an undamaged `module`."""

    @torch.no_grad()
    def __init__(self, module: nn.Module) -> None:
        floats = {name: t for name, t in named_tensors(module).items() if t.is_floating_point() and t.numel()}
        bounds = torch.stack([torch.stack(tensor.float().aminmax()) for tensor in floats.values()])
        self._ranges = dict(zip(floats, bounds.tolist(), strict=True))

    @torch.no_grad()
    def remove_outliers_(self, module: nn.Module) -> None:
        """Replace the values that training cannot recover from: non-finite, or far outside the recorded range."""
        for name, tensor in named_tensors(module).items():
            if name in self._ranges:
                low, high = self._ranges[name]
                is_valid = tensor.abs() <= RANGE_FACTOR * max(-low, high)
                if low > 0:  # a positive tensor, such as a variance or a radius, may be a divisor
                    is_valid &= tensor > 0
                tensor[~is_valid] = tensor[is_valid].median().nan_to_num(1) if low > 0 else 0
