"""Conversion of any image to 8-bit RGB of one size."""

import os
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from rcmodel.data.decoding import MAX_BAND_COUNT, DecodedImage, decode_file, decode_pil_image
from rcmodel.data.decoding import SUFFIXES as SUFFIXES
from rcmodel.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike

DECODE_OVERSAMPLING = 4  # a large file is decoded at no less than this multiple of the requested size
MAX_CHANNEL_COUNT = 4  # without `bands`, a longer axis is a spatial one

Size = tuple[int, int]  # height, width
ImageLike = PathLike | bytes | Image.Image | np.ndarray | Tensor


class SensorImage(NamedTuple):
    values: Tensor  # [1, 1 or 3, H, W], as the source stores them
    alpha: Tensor | None  # [1, 1, H, W]
    is_file: bool  # decoded from a file, bytes or a PIL image


def read_image(image: ImageLike, size: Size | None = None, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT) -> Tensor:
    """Return uint8 [3, H, W] from a path, a file's bytes, a PIL image, an array or a tensor, resized to `size`."""
    values, alpha, is_file = read_sensor_image(image, size, pixel_format)
    pixels = pixel_format.convert_to_uint8(values, is_file)
    if alpha is not None:
        pixels = _composite_on_white(pixels, alpha)
    pixels = (pixels if size is None else resize(pixels, size))[0]
    return pixels if pixels.shape[0] == 3 else pixels.expand(3, -1, -1)


def read_sensor_image(image: ImageLike, size: Size | None, pixel_format: PixelFormat) -> SensorImage:
    """Return the selected bands of `image` with their original values. `size` permits a reduced resolution."""
    has_bands = pixel_format.bands is not None
    if isinstance(image, str | os.PathLike | bytes):
        decoded = decode_file(image, DECODE_OVERSAMPLING * max(size) if size else None, has_bands)
    elif isinstance(image, Image.Image):
        decoded = decode_pil_image(image.copy(), has_bands)
    elif isinstance(image, np.ndarray | Tensor) and image.ndim in (2, 3) and 0 not in image.shape:
        is_array = isinstance(image, np.ndarray)
        values = _convert_array(image.copy()) if isinstance(image, np.ndarray) else image.detach().cpu()
        values = values[None, None] if values.ndim == 2 else _move_channels_first(values[None], is_array, has_bands)
        return SensorImage(pixel_format.select_bands(values), None, is_file=False)
    else:
        actual = f"shape {tuple(image.shape)}" if hasattr(image, "shape") else type(image).__name__
        raise InputError(
            f"an image must be a path, a file's bytes, a PIL image, an [H, W, C] array or a [C, H, W] tensor, "
            f"got {actual}"
        )
    return _split_alpha(decoded, pixel_format)


def to_pixels(images: Tensor, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT) -> Tensor:
    """Return uint8 [B, 3, H, W] from a batch of any dtype that `pixel_format` reads, on the same device."""
    if images.ndim != 4:
        raise InputError(f"images must have shape [B, C, H, W], got {tuple(images.shape)}")
    images = pixel_format.select_bands(_move_channels_first(images, False, pixel_format.bands is not None))
    return pixel_format.convert_to_uint8(images).expand(-1, 3, -1, -1)


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize bilinearly, with antialiasing when downscaling."""
    if torch.compiler.is_exporting():  # the input size is symbolic
        return functional.interpolate(images, size, mode="bilinear", antialias=True)
    if images.shape[2:] == size:
        return images
    is_downscaling = images.shape[2] > size[0] or images.shape[3] > size[1]
    return functional.interpolate(images, size, mode="bilinear", antialias=is_downscaling)


def _convert_array(values: np.ndarray) -> Tensor:
    if values.dtype.kind not in "buif":
        raise InputError(f"an image must hold real numbers, got dtype {values.dtype}")
    # torch accepts neither big-endian, reversed nor read-only arrays.
    if not (values.dtype.isnative and values.flags.writeable and min(values.strides) >= 0):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values)


def _move_channels_first(images: Tensor, is_channels_last: bool, has_bands: bool) -> Tensor:
    """Return [B, C, H, W]. `is_channels_last` is the layout to assume unless the shape rules it out."""
    max_count = MAX_BAND_COUNT if has_bands else MAX_CHANNEL_COUNT
    first_length, last_length = images.shape[1], images.shape[3]
    if (first_length > max_count) != (last_length > max_count):
        is_channels_last = first_length > max_count
    return images.permute(0, 3, 1, 2) if is_channels_last else images


def _split_alpha(decoded: DecodedImage, pixel_format: PixelFormat) -> SensorImage:
    values, alpha = _convert_array(decoded.values[None]).permute(0, 3, 1, 2), None
    # Some cameras store a fourth band as alpha, so a selected channel is never opacity.
    if decoded.has_alpha and values.shape[1] not in (pixel_format.bands or ()):
        values, alpha = values[:, :-1], values[:, -1:]
    return SensorImage(pixel_format.select_bands(values, is_file=True), alpha, is_file=True)


def _composite_on_white(pixels: Tensor, alpha: Tensor) -> Tensor:
    opacity = alpha.float() / (1 if alpha.is_floating_point() else torch.iinfo(alpha.dtype).max)
    low, high = opacity.aminmax()
    if low == 1 or (low == high > 0 and alpha.dtype != torch.uint8):  # opaque, also in 12 of 16 bits
        return pixels
    return (255 - (255 - pixels) * opacity.clamp(0, 1)).round().byte()
