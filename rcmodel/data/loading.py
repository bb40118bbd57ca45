"""Batched decoding on background threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rcmodel.acceleration import choose_inference_batch_size
from rcmodel.data.images import ImageLike, Size, read_image
from rcmodel.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from rcmodel.errors import InputError
from rcmodel.progress import log

MAX_WORKER_COUNT = 8

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class DecodedBatch:
    """A decoded batch. An unreadable file has a message in `errors` and no row in `pixels`."""

    pixels: Tensor
    paths: list[str | None]
    errors: list[str | None]

    def report_errors(self) -> dict[str, str]:
        """Log each unreadable file, and return the error messages by path."""
        errors = {str(path): error for path, error in zip(self.paths, self.errors, strict=True) if error is not None}
        for path, error in errors.items():
            log.warning("Cannot read %s: %s", path, error)
        return errors


def load_batches(
    images: Iterable[ImageLike],
    size: Size,
    batch_size: int | None = None,
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
    transform: Transform | None = None,
) -> Iterator[DecodedBatch]:
    """Decode `images` in order, with one pending batch per worker thread.

    `transform` maps each image's full-resolution uint8 [3, H, W] pixels to new ones, before resizing.
    """
    remaining = iter(images)
    worker_count = min(MAX_WORKER_COUNT, torch.get_num_threads())
    pending: deque[Future[DecodedBatch]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        while chunk := list(islice(remaining, batch_size or choose_inference_batch_size(*size))):
            pending.append(pool.submit(_load_batch, chunk, size, pixel_format, transform))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _load_batch(
    images: list[ImageLike], size: Size, pixel_format: PixelFormat, transform: Transform | None
) -> DecodedBatch:
    paths = [os.fspath(image) if isinstance(image, str | os.PathLike) else None for image in images]
    errors: list[str | None] = [None] * len(images)
    pixels = np.empty((len(images), *size, 3), np.uint8)
    row_count = 0
    for index, image in enumerate(images):
        try:
            image_pixels = read_image(image, None if transform else size, pixel_format)
            if transform:
                image_pixels = read_image(transform(image_pixels), size)
            pixels[row_count] = image_pixels.numpy().transpose(1, 2, 0)
            row_count += 1
        except InputError as error:
            if paths[index] is None:  # an invalid in-memory image is a programming error, so it is not skipped
                raise
            errors[index] = str(error)
    return DecodedBatch(torch.from_numpy(pixels[:row_count]).permute(0, 3, 1, 2), paths, errors)
