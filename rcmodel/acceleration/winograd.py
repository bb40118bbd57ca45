"""Winograd's F(3 x 3, 3 x 3) convolution on the CPU: 25 multiplications for a tile of 3 x 3 outputs, instead of 81.

For an input tile d of 5 x 5 and a kernel g, the output tile is A ((G g Gᵀ) * (B d Bᵀ)) Aᵀ. The sum over the input
channels is then 25 matrix products. In float32 its relative error is about 1e-6.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numba import njit, uint64
from torch import Tensor, nn

from rcmodel.acceleration.folding import CastingConv2d

OUTPUT_SIDE, INPUT_SIDE = 3, 5  # of a tile
# The transforms run on one thread, and their cost relative to the products falls with the channel count.
MIN_CHANNELS_PER_THREAD = 32
MIN_TILE_COUNT = 24  # in a batch; below it, reading weights that are 25/9 as large costs more than the products save
CHUNK_TILE_COUNT = 256  # transformed at once, which keeps them in the cache


def _evaluate_monomials(count: int) -> np.ndarray:
    """Return [5, count]: the powers of the Toom-Cook interpolation points, of which the last is infinity."""
    return np.vstack([np.vander([0, 1, -1, 0.5], count, increasing=True), np.eye(count)[-1]])


KERNEL_TRANSFORM = _evaluate_monomials(3)  # G
INPUT_TRANSFORM = np.linalg.inv(_evaluate_monomials(INPUT_SIDE)).T.astype(np.float32, order="C")  # B
OUTPUT_TRANSFORM = _evaluate_monomials(OUTPUT_SIDE).T.astype(np.float32, order="C")  # A


class WinogradConv2d(CastingConv2d):
    """Ignores later changes to `weight` when it takes the fast path, so it is for a module that never changes."""

    transformed_weight: Tensor  # [25, input channels, output channels]

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.requires_grad or input.dtype != torch.float32:
            return super().forward(input)
        image_count, channel_count, height, width = input.shape
        tile_count = -(-height // OUTPUT_SIDE) * -(-width // OUTPUT_SIDE)
        if image_count * tile_count < MIN_TILE_COUNT or channel_count != self.in_channels:
            return super().forward(input)
        images = input.permute(0, 2, 3, 1).contiguous()
        output = images.new_empty(image_count, height, width, self.out_channels)
        bias = output.new_zeros(self.out_channels) if self.bias is None else self.bias
        chunk_size = -(-CHUNK_TILE_COUNT // tile_count)
        for chunk, output_chunk in zip(images.split(chunk_size), output.split(chunk_size), strict=True):
            tiles = images.new_empty(INPUT_SIDE**2, len(chunk) * tile_count, channel_count)
            _transform_inputs(chunk.numpy().ravel(), *chunk.shape, tiles.numpy().ravel())
            products = torch.bmm(tiles, self.transformed_weight).numpy().ravel()
            _transform_outputs(products, bias.numpy(), *output_chunk.shape, output_chunk.numpy().ravel())
        return output.permute(0, 3, 1, 2)


def enable_winograd_(fast_copy: nn.Module) -> None:
    """Convert the layers of a `create_fast_copy` that gain from it. Their weights must not change afterwards."""
    transform = torch.from_numpy(np.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM)).float()
    for layer in fast_copy.modules():
        if (
            type(layer) is CastingConv2d
            and (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
            and (layer.kernel_size, layer.groups) == ((3, 3), 1)
            and layer.stride == layer.padding == layer.dilation == (1, 1)
            and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS_PER_THREAD * max(2, torch.get_num_threads())
        ):
            taps = layer.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
            layer.__class__ = WinogradConv2d
            layer.transformed_weight = torch.tensordot(transform, taps, 1)


def _compile_kernel(function: Any) -> Any:
    kernel = njit(function, nogil=True, fastmath={"contract"})
    with suppress(RuntimeError):  # no directory is writable, so every process compiles it
        kernel.enable_caching()
    return kernel


# The arrays below are flat and channels-last. Unsigned indices need no wraparound check, so the loops vectorise.


@njit(inline="always")
def _multiply_rows(
    matrix: Any, source: Any, start: int, stride: int, target: Any, target_start: int, target_stride: int, length: int
) -> None:
    """Write `matrix` times 5 strided rows of `source`, of `length` values each, to strided rows of `target`."""
    for row in range(len(matrix)):
        target_offset = uint64(target_start + row * target_stride)
        for index in range(uint64(length)):
            total = np.float32(0)
            for column in range(INPUT_SIDE):
                total += matrix[row, column] * source[uint64(start + column * stride) + index]
            target[target_offset + index] = total


@njit(inline="always")
def _compute_offsets(
    line: int, column: int, first_tile: int, line_size: int, plane_size: int, channels: int
) -> tuple[int, int]:
    """Return where one line of a tile starts in the line buffer, and in the [25, tiles, channels] array."""
    left = line * line_size + column * OUTPUT_SIDE * channels
    return left, line * INPUT_SIDE * plane_size + (first_tile + column) * channels


@_compile_kernel
def _transform_inputs(images: Any, image_count: int, height: int, width: int, channels: int, tiles: Any) -> None:
    """From [image_count, height, width, channels] to [25, tiles, channels]."""
    row_count, column_count = -(-height // OUTPUT_SIDE), -(-width // OUTPUT_SIDE)
    line_size, plane_size = (OUTPUT_SIDE * column_count + 2) * channels, len(tiles) // INPUT_SIDE**2
    padded = np.zeros((OUTPUT_SIDE * row_count + 2) * line_size, np.float32)
    lines = np.empty(INPUT_SIDE * line_size, np.float32)
    for image in range(image_count):
        for y in range(height):
            source, target = uint64((image * height + y) * width * channels), uint64((y + 1) * line_size + channels)
            for index in range(uint64(width * channels)):
                padded[target + index] = images[source + index]
        for row in range(row_count):
            top = row * OUTPUT_SIDE * line_size
            _multiply_rows(INPUT_TRANSFORM, padded, top, line_size, lines, 0, line_size, line_size)
            first_tile = (image * row_count + row) * column_count
            for line in range(INPUT_SIDE):
                for column in range(column_count):
                    left, tile = _compute_offsets(line, column, first_tile, line_size, plane_size, channels)
                    _multiply_rows(INPUT_TRANSFORM, lines, left, channels, tiles, tile, plane_size, channels)


@_compile_kernel
def _transform_outputs(
    tiles: Any, bias: Any, image_count: int, height: int, width: int, channels: int, images: Any
) -> None:
    """From [25, tiles, channels] to [image_count, height, width, channels]."""
    row_count, column_count = -(-height // OUTPUT_SIDE), -(-width // OUTPUT_SIDE)
    line_size, plane_size = OUTPUT_SIDE * column_count * channels, len(tiles) // INPUT_SIDE**2
    lines, outputs = np.empty(INPUT_SIDE * line_size, np.float32), np.empty(OUTPUT_SIDE * line_size, np.float32)
    for image in range(image_count):
        for row in range(row_count):
            first_tile = (image * row_count + row) * column_count
            for line in range(INPUT_SIDE):
                for column in range(column_count):
                    left, tile = _compute_offsets(line, column, first_tile, line_size, plane_size, channels)
                    _multiply_rows(OUTPUT_TRANSFORM, tiles, tile, plane_size, lines, left, channels, channels)
            _multiply_rows(OUTPUT_TRANSFORM, lines, 0, line_size, outputs, 0, line_size, line_size)
            for y in range(min(OUTPUT_SIDE, height - row * OUTPUT_SIDE)):
                for x in range(width):
                    source = uint64(y * line_size + x * channels)
                    target = uint64(((image * height + row * OUTPUT_SIDE + y) * width + x) * channels)
                    for index in range(uint64(channels)):
                        images[target + index] = outputs[source + index] + bias[index]
