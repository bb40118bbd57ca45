"""3 x 3 convolutions over small feature maps, as one matrix product.

On small images a ResNet's last layers have maps of 2 x 2 or 3 x 3 and many weights, where CPU convolutions are slow.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MAX_CELL_COUNT = 9  # of an output map
MAX_PATCH_COUNT = 256  # in a batch; below it, reordering the weights dominates the convolution's time
MIN_DENSE_BATCH_SIZE = 32  # from which gathering the weights into a dense matrix is faster


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """`torch.conv2d`, whose `geometry` is stride, padding, dilation and groups."""
    is_supported = geometry in (((1, 1), (1, 1), (1, 1), 1), ((2, 2), (1, 1), (1, 1), 1))
    if not (is_supported and x.is_cpu and x.ndim == 4 and x.numel() and weight.shape[2:] == (3, 3)):
        return torch.conv2d(x, weight, bias, *geometry)
    (batch, _, height, width), stride = x.shape, geometry[0][0]
    shape = batch, -(-height // stride), -(-width // stride)
    if shape[1] * shape[2] > max(MAX_CELL_COUNT, MAX_PATCH_COUNT // batch):
        return torch.conv2d(x, weight, bias, *geometry)
    if torch.is_autocast_enabled("cpu"):
        weight = weight.to(torch.get_autocast_dtype("cpu"))
    cells, taps = x.permute(0, 2, 3, 1).flatten(1, 2), weight.permute(0, 2, 3, 1).flatten(1, 2)
    if max(height, width) <= 2 and stride == 1 and batch >= MIN_DENSE_BATCH_SIZE:
        # Every output cell depends on every input cell, so a dense matrix skips the padding.
        dense = taps.index_select(1, torch.tensor(_compute_tap_indices(height, width))).view(
            len(weight) * height * width, -1
        )
        out = functional.linear(cells.flatten(1), dense).view(batch, -1, height, width)
        out = out.contiguous(memory_format=torch.channels_last)
        return out if bias is None else out + bias.to(out.dtype)[:, None, None]
    patches = functional.pad(cells, (0, 0, 0, 1)).index_select(
        1, torch.tensor(_compute_patch_indices(height, width, stride))
    )
    return functional.linear(patches.view(*shape, -1), taps.flatten(1), bias).permute(0, 3, 1, 2)


@cache
def _compute_tap_indices(height: int, width: int) -> list[int]:
    """Return the kernel tap for each pair of output cell and input cell."""
    cells = list(product(range(height), range(width)))
    return [3 * (row - y + 1) + column - x + 1 for y, x in cells for row, column in cells]


@cache
def _compute_patch_indices(height: int, width: int, stride: int) -> list[int]:
    """Return the input cell for each output cell and tap. The index `height * width` is the padding."""
    positions = product(range(0, height, stride), range(0, width, stride), (-1, 0, 1), (-1, 0, 1))
    cells = ((y + row_offset, x + column_offset) for y, x, row_offset, column_offset in positions)
    return [y * width + x if 0 <= y < height and 0 <= x < width else height * width for y, x in cells]


class SmallMapMode(TorchFunctionMode):
    """Routes the `nn.Conv2d` layers of any module through `conv2d`, without changing the module."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7:
            return conv2d(*args)
        return func(*args, **(kwargs or {}))
