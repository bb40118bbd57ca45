"""Random changes that keep an image's class, for a whole batch on its own device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Augmentation:
    flips: bool = True  # left to right
    shift: float = 1 / 16  # the largest, as a fraction of a side
    colour: float = 0.0  # the largest relative change of brightness, contrast and saturation

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Augment float images in [0, 1]. `generator` is on the CPU, so that every device draws the same."""
        parameters = self.draw_parameters(images.shape, generator)
        return self.apply(images, *(tensor.to(images.device) for tensor in parameters))

    def draw_parameters(self, shape: torch.Size, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the source rows, source columns and colour factors for a batch of `shape`."""
        count, _, height, width = shape
        rows, columns = (self._draw_shifted_indices(count, side, generator) for side in (height, width))
        if self.flips:
            columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
        draws = torch.rand(3, count if self.colour else 0, 1, 1, 1, generator=generator)
        return (torch.arange(count)[:, None] * height + rows) * width, columns, 1 + self.colour * (2 * draws - 1)

    def apply(self, images: Tensor, row_starts: Tensor, columns: Tensor, factors: Tensor) -> Tensor:
        """Apply the result of `draw_parameters`. This runs on the device alone, so a CUDA graph can capture it."""
        count, _, height, width = images.shape
        indices = row_starts[:, :, None] + columns[:, None, :]
        pixels = images.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, indices.flatten())
        images = pixels.view(count, height, width, -1).permute(0, 3, 1, 2)
        if not self.colour:
            return images
        brightness, contrast, saturation = factors
        images = images.mean(1, keepdim=True).lerp(images, saturation)
        return (images.mean((1, 2, 3), keepdim=True).lerp(images, contrast) * brightness).clamp(0, 1)

    def _draw_shifted_indices(self, count: int, side: int, generator: torch.Generator) -> Tensor:
        """Return each image's source indices along one axis, mirrored at the edges."""
        max_shift = int(self.shift * side)
        indices = torch.arange(side) + torch.randint(-max_shift, max_shift + 1, (count, 1), generator=generator)
        return side - 1 - (side - 1 - indices.abs()).abs()
