"""Outputs of the undisturbed weights, computed once per image and shared among trials."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rcmodel.assessment.evaluation_split import hash_pixels
from rcmodel.faults import named_tensors

MAX_CACHE_BYTES = 256 << 20

Compute = Callable[[Tensor], Tensor]  # from a batch of images, to one row per image


class OutputCache:
    """The outputs that `reference`, which must never change, gives for each image, keyed by its SHA-256."""

    def __init__(self, reference: nn.Module) -> None:
        self._weights = named_tensors(reference)
        self._rows: dict[str, Tensor] = {}

    def is_valid_for(self, module: nn.Module) -> bool:
        """Compare every tensor of `module` with the reference, so that no fault or update can go unnoticed."""
        weights = named_tensors(module)
        return weights.keys() == self._weights.keys() and all(map(_are_equal, weights.values(), self._weights.values()))

    def get_outputs(self, images: Tensor, compute: Compute) -> Tensor:
        """Return `compute(images)`, and call `compute` only on the images that are not cached."""
        keys = [hash_pixels(image) for image in images.cpu()]
        computed = {}
        if missing := {key: index for index, key in enumerate(keys) if key not in self._rows}:
            computed = dict(zip(missing, compute(images[list(missing.values())]), strict=True))
        outputs = torch.stack([computed[key] if key in computed else self._rows[key] for key in keys])
        if len(self._rows) * outputs[0].nbytes < MAX_CACHE_BYTES:
            self._rows |= computed
        return outputs

    def attach_to(self, module: nn.Module) -> None:
        """Make this instance of `module` read the cache whenever its weights equal the reference."""
        forward = module.forward

        def forward_with_cache(images: Tensor) -> Tensor:
            is_cacheable = len(images) and not torch.is_grad_enabled() and self.is_valid_for(module)
            return self.get_outputs(images, forward) if is_cacheable else forward(images)

        module.forward = forward_with_cache


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
