"""Decoding of a black-box search's low-dimensional parameters to images.

Each value is set to a bound of the ε-ball, because the loss of a nearly linear model is maximal at a vertex.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.attacks.epsilon_ball import EpsilonBall


@dataclass(frozen=True)
class TileEncoding:
    """L-infinity: one parameter per channel and grid tile, whose sign selects the upper or lower bound."""

    channels: int
    rows: int
    columns: int

    @property
    def dimension(self) -> int:
        return self.channels * self.rows * self.columns

    def decode(self, parameters: Tensor, ball: EpsilonBall) -> Tensor:
        """Map `[B, P, dimension]` to `[B, P, C, H, W]`."""
        signs = parameters.sign().to(ball.lower.dtype).view(-1, self.channels, self.rows, self.columns)
        directions = torch.nn.functional.interpolate(signs, size=ball.lower.shape[2:]).unflatten(
            0, parameters.shape[:2]
        )
        # Clamping the signs selects the bounds, and unlike `where` it is vectorised.
        return directions.clamp_(ball.lower[:, None], ball.upper[:, None]).to(ball.dtype)


@dataclass(frozen=True)
class PixelEncoding:
    """L0: for each pixel a row and a column, which wrap around, and a sign for each channel."""

    channels: int
    count: int

    @property
    def dimension(self) -> int:
        return self.count * (2 + self.channels)

    def decode(self, parameters: Tensor, ball: EpsilonBall) -> Tensor:
        height, width = ball.lower.shape[2:]
        parameters = parameters.unflatten(2, (-1, self.count))
        positions = 0.5 + parameters[:, :, :2] / 5  # the initial deviation is a fifth of the image, around its centre
        row, column = ((positions[:, :, i] * side).floor().long() % side for i, side in enumerate((height, width)))
        signs = parameters[:, :, 2:]
        pixel_indices = (row * width + column)[:, :, None].expand_as(signs)
        lower, upper, clean = (
            image.flatten(2)[:, None].expand(-1, parameters.shape[1], -1, -1)
            for image in (ball.lower, ball.upper, ball.clean)
        )
        values = torch.where(signs > 0, upper.gather(3, pixel_indices), lower.gather(3, pixel_indices)).to(ball.dtype)
        # Two pixels may have the same index, for which a plain scatter is nondeterministic.
        return clean.scatter_reduce(3, pixel_indices, values, "amax", include_self=False).unflatten(3, (height, width))
