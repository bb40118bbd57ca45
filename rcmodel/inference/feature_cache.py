"""A cache of encoder features, so that an image passes through the backbone once."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Protocol

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_fast_dtype, create_fast_copy
from rcmodel.inference.predictor import Predictor
from rcmodel.model import Classifier, Encoder
from rcmodel.model.int8_encoder import create_int8_encoder, uses_int8

BATCHES_PER_CALL = 4  # of `encode`, which may verify the weights in each call


class KeyedImage(Protocol):
    digest: str
    pixels: Tensor  # uint8 [3, H, W]


class FeatureCache:
    """`encode` maps uint8 images to the pooled features of `model`'s encoder."""

    def __init__(self, model: Classifier, encode: Callable[[Tensor], Tensor]) -> None:
        self.cache: dict[str, Tensor] = {}  # by digest, on the CPU
        self._encode_missing, self._chunk_size = encode, BATCHES_PER_CALL * Predictor(model).batch_size
        self._empty = torch.zeros(0, model.head.projection.in_features, device=model.device)

    def __call__(self, images: Sequence[KeyedImage]) -> Tensor:
        """Return the features of `images`, on the model's device."""
        if not images:
            return self._empty
        for chunk in batched([image for image in images if image.digest not in self.cache], self._chunk_size):
            features = self._encode_missing(torch.stack([image.pixels for image in chunk])).cpu()
            self.cache |= {image.digest: row.clone() for image, row in zip(chunk, features, strict=True)}
        return torch.stack([self.cache[image.digest] for image in images]).to(self._empty.device)

    def prune_cache(self, images: Iterable[KeyedImage]) -> None:
        """Remove the features of all but `images`."""
        self.cache = {image.digest: self.cache[image.digest] for image in images if image.digest in self.cache}


def create_fast_encoder(encoder: Encoder) -> nn.Module:
    """Return a copy in the default precision, which shares no tensor with `encoder`."""
    if uses_int8(encoder):
        return create_int8_encoder(encoder)
    example = torch.rand(2, 3, *encoder.config.source_size, generator=torch.Generator().manual_seed(0))
    return create_fast_copy(encoder, example.to(encoder.mean.device), choose_fast_dtype(encoder.mean.device))
