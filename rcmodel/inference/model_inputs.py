"""Conversion of files, arrays and tensors to the uint8 pixels that a model reads."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rcmodel.data import DecodedBatch, Images, list_images, load_batches, resize, to_pixels
from rcmodel.errors import InputError
from rcmodel.model import Classifier


def convert_pixels(batch: Tensor, model: Classifier) -> Tensor:
    if not isinstance(batch, Tensor) or not len(batch):
        raise InputError("batch must be a tensor [B, C, H, W] with B >= 1; `predict` also accepts files and arrays")
    pixels, size = to_pixels(batch.detach(), model.pixel_format), model.encoder.config.source_size
    return pixels if pixels.shape[2:] == size else resize(pixels.cpu(), size)


def check_decoded(pixels: Tensor, model: Classifier) -> None:
    shape = [3, *model.encoder.config.source_size]
    if pixels.dtype != torch.uint8 or list(pixels.shape[1:]) != shape or not len(pixels):
        raise InputError(f"pixels must be uint8 images of shape {shape}, got {pixels.dtype} {list(pixels.shape)}")


def read_batches(images: Images | DecodedBatch, model: Classifier) -> Iterator[DecodedBatch]:
    if isinstance(images, DecodedBatch):  # `model.pixel_format` must not be applied twice
        check_decoded(images.pixels, model)
        yield images
    elif not (isinstance(images, Tensor) and images.ndim == 4):
        yield from load_batches(list_images(images), model.encoder.config.source_size, None, model.pixel_format)
    elif count := len(images):
        yield DecodedBatch(convert_pixels(images, model), [None] * count, [None] * count)


def read_all_images(images: Images | DecodedBatch, model: Classifier) -> DecodedBatch:
    """Return the batches of `read_batches` as one, on the CPU."""
    batches = list(read_batches(images, model))
    empty = torch.empty(0, 3, *model.encoder.config.source_size, dtype=torch.uint8)
    pixels = torch.cat([batch.pixels.cpu() for batch in batches] or [empty])
    return DecodedBatch(
        pixels, [path for b in batches for path in b.paths], [error for b in batches for error in b.errors]
    )
