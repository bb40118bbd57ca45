"""The feasible set of an attack."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rcmodel.errors import InputError

MAX_PIXEL_VALUE = 255


@dataclass(frozen=True)
class EpsilonBall:
    """The ε-ball around each image, intersected with [0, 1]. Its tensors have at least the precision of float32."""

    center: Tensor
    epsilon: Tensor
    lower: Tensor
    upper: Tensor
    dtype: torch.dtype
    quantize: bool

    @classmethod
    def from_images(cls, images: Tensor, epsilon: Tensor, quantize: bool) -> "EpsilonBall":
        """Round the bounds inwards to representable values, so that rounding never leaves the ball."""
        epsilon = epsilon.view(-1, 1, 1, 1)
        low, high = (images.double() - epsilon).clamp(0, 1), (images.double() + epsilon).clamp(0, 1)
        if quantize:
            tolerance = MAX_PIXEL_VALUE * torch.finfo(torch.float32).eps  # n/255 is not exact in floating point
            low, high = (low * MAX_PIXEL_VALUE - tolerance).ceil().abs(), (high * MAX_PIXEL_VALUE + tolerance).floor()
            if (low > high).any():
                raise InputError(
                    "no 8-bit image lies within epsilon of these images; round them to 8 bits first, "
                    "pass an epsilon of at least 0.5/255, or pass quantize=False"
                )
            lower, upper = (low / MAX_PIXEL_VALUE).to(images.dtype), (high / MAX_PIXEL_VALUE).to(images.dtype)
        else:
            lower, upper = low.to(images.dtype), high.to(images.dtype)
            lower = lower.where(lower >= low, lower.nextafter(images))
            upper = upper.where(upper <= high, upper.nextafter(images))
        compute_dtype = torch.promote_types(images.dtype, torch.float32)
        return cls(
            images.to(compute_dtype),
            epsilon.to(compute_dtype),
            lower.to(compute_dtype),
            upper.to(compute_dtype),
            images.dtype,
            quantize,
        )

    def __getitem__(self, rows: Tensor) -> "EpsilonBall":
        return EpsilonBall(
            self.center[rows], self.epsilon[rows], self.lower[rows], self.upper[rows], self.dtype, self.quantize
        )

    @cached_property
    def clean(self) -> Tensor:
        """The representable images nearest to `center`."""
        rounded = self.round_points(self.center.clamp(self.lower, self.upper))
        # n / 255 and n * (1 / 255) differ in their last bit, which must not count as a changed pixel.
        return rounded.where((rounded - self.center).abs() > 1e-6, self.center.to(self.dtype))

    def round_points(self, points: Tensor) -> Tensor:
        """Return the representable images nearest to `points`, which lie inside the ball."""
        if self.quantize:
            # CUDA divides by a Python scalar inexactly, by multiplying with its reciprocal.
            points = (points * MAX_PIXEL_VALUE).round_().div_(points.new_full((), MAX_PIXEL_VALUE))
        return points.to(self.dtype)
