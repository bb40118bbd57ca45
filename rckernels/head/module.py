"""The head as a module that owns its prototypes and radii."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rckernels.head import definition, ops

MIN_RADIUS = 1e-4


class PrototypeHead(nn.Module):
    """A replacement for a final `nn.Linear` and `cross_entropy`.

    It takes unbounded features `[..., feature_count]` and applies a sigmoid to them, unless `sigmoid` is false because
    they are in [0, 1] already. `scale` multiplies the logits, and by default grows with `feature_count`.
    """

    def __init__(self, feature_count: int, class_count: int, scale: float | None = None, sigmoid: bool = True) -> None:
        super().__init__()
        if feature_count < 1 or class_count < 1:
            raise ValueError(f"feature_count and class_count must be >= 1, got {feature_count} and {class_count}")
        self.scale = choose_logit_scale(feature_count) if scale is None else scale
        self.sigmoid = sigmoid
        self.prototypes = nn.Parameter(create_hadamard_codes(class_count, feature_count))
        self.radii = nn.Parameter(torch.full((class_count,), compute_plotkin_radius(class_count)))

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits `[..., class_count]`."""
        return -self.scale * self.compute_distances(features)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return the squared distances over `feature_count`, which are comparable with `get_radii()`."""
        implementation = definition if torch.compiler.is_exporting() else ops
        return implementation.squared_distance(self._activate(features), self.prototypes) / self.prototypes.shape[1]

    def compute_loss(self, features: Tensor, target: Tensor, **options: Any) -> Tensor:
        """Return `prototype_loss`, which takes the `options`."""
        options = {"scale": self.scale, **options}
        return ops.prototype_loss(self._activate(features), self.prototypes, self.get_radii(), target, **options)

    def get_radii(self) -> Tensor:
        """Return `radii` reflected into (0, 1]. Unlike a clamp, that leaves a gradient after an update overshoots."""
        magnitude = self.radii.abs()
        return magnitude.minimum(2 - magnitude).clamp_min(MIN_RADIUS)

    def extra_repr(self) -> str:
        class_count, feature_count = self.prototypes.shape
        return f"feature_count={feature_count}, class_count={class_count}, scale={self.scale}, sigmoid={self.sigmoid}"

    def _activate(self, features: Tensor) -> Tensor:
        return features.sigmoid() if self.sigmoid else features


def create_hadamard_codes(count: int, width: int) -> Tensor:
    """Return `count` distinct prototypes: smoothed Hadamard rows as in the paper, their complements, then random ones.

    `scipy.linalg.hadamard` has the same rows, but this package needs only torch and numpy.
    """
    signs = torch.ones(1, 1)
    for _ in range(math.ceil(math.log2(width))):
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)[:count].contiguous()
    # More than half of each row survives truncation to `width`, which keeps the rows distinct.
    signs = torch.cat([signs, -signs])[:count, :width]
    draws = torch.rand(count - len(signs), width, 2, generator=torch.Generator().manual_seed(0), device="cpu")
    # Their magnitudes vary, so that they differ even when there are more classes than sign patterns.
    extra = torch.where(draws[..., 0] < 0.5, -1, 1) * (1 - 0.1 * draws[..., 1])
    return 0.5 + 0.35 * torch.cat([signs, extra.to(signs.device)])


def compute_plotkin_radius(class_count: int) -> float:
    """Eq 30. A single class has no bound, and gets the largest radius that several can have."""
    return class_count / (4 * (class_count - 1)) if class_count > 1 else 0.5


def choose_logit_scale(width: int) -> float:
    """Logits are -scale * distance / N. More features serve more classes, which need a wider range."""
    return max(32.0, width / 4)
