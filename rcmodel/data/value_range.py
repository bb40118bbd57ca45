"""Learning a `PixelFormat` from training images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional

from rcmodel.data.images import ImageLike, SensorImage, read_sensor_image
from rcmodel.data.pixel_format import UNIT_TOLERANCE, PixelFormat
from rcmodel.data.sources import Samples
from rcmodel.errors import InputError
from rcmodel.progress import log

PROBE_IMAGE_COUNT = 32  # if none of these needs a value range, no other image is read
MAX_IMAGE_COUNT = 2000
PROBE_SIZE = (8, 8)
BIT_DEPTHS = (8, 10, 12, 14, 16)
# Data that span less of their bit depth than this, as a thermal camera's do, get their own range.
MIN_USED_FRACTION = 0.2
# Isolated pixels, such as stuck ones, are ignored if they would widen the range by more than this factor.
MAX_OUTLIER_FACTOR = 3
MAX_OUTLIER_FRACTION = 0.001  # of an image's pixels; more are texture, as in a Bayer mosaic


class _Extremes(NamedTuple):
    low: float
    high: float
    robust_low: float  # the extremes without a few isolated pixels
    robust_high: float
    is_float: bool
    is_integral: bool
    is_file: bool


def fit_pixel_format(
    samples: Samples, bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
) -> PixelFormat:
    """Return the format of `samples`, with one value range for all images. It consumes no sample.

    `value_range` overrides the learned range. Raise InputError if no image has suitable `bands`.
    """
    pixel_format = PixelFormat(value_range, bands=bands)  # type: ignore[arg-type]
    extremes = list(_measure_images(samples.select_images(PROBE_IMAGE_COUNT), pixel_format))
    if pixel_format.value_range:
        if not extremes:
            raise InputError(f"value_range={value_range} applies only to images with more than 8 bits per sample")
        return replace(pixel_format, is_float=any(item.is_float for item in extremes))
    if all(map(_is_unit_float, extremes)) and not any(item.is_file for item in extremes):
        return pixel_format
    extremes += _measure_images(samples.select_images(MAX_IMAGE_COUNT), pixel_format)
    if any(not item.is_float for item in extremes):  # floats in [0, 1] are then read without the range
        extremes = [item for item in extremes if not _is_unit_float(item)]
    is_float = any(item.is_float for item in extremes)
    low, high = _combine_extremes(extremes)
    if low < -UNIT_TOLERANCE and any(item.is_float and not item.is_file for item in extremes):
        raise InputError(
            f"the images are floats from {low:.3g} to {high:.3g}, as after normalisation; remove the Normalize "
            "transform and pass uint8 or floats in [0, 1], or pass value_range=(low, high) if these are sensor values"
        )
    if all(map(_is_unit_float, extremes)) and (high - low >= MIN_USED_FRACTION or high == low):
        return pixel_format
    if low >= 0 and all(item.is_integral for item in extremes):
        limit = next((2**depth - 1 for depth in BIT_DEPTHS if high < 2**depth), high)
        if high - low >= MIN_USED_FRACTION * limit:
            low, high = 0, limit
    pixel_format = replace(pixel_format, value_range=(low, high if high > low else low + 1), is_float=is_float)
    log.info("Reading sample values from %g (black) to %g (white); --value-range overrides this.", low, high)
    return pixel_format


def _is_unit_float(extremes: _Extremes) -> bool:
    return extremes.is_float and extremes.low > -UNIT_TOLERANCE and extremes.high < 1 + UNIT_TOLERANCE


def _combine_extremes(extremes: list[_Extremes]) -> tuple[float, float]:
    low, high = min(item.low for item in extremes), max(item.high for item in extremes)
    robust_low, robust_high = min(item.robust_low for item in extremes), max(item.robust_high for item in extremes)
    has_outliers = 0 < MAX_OUTLIER_FACTOR * (robust_high - robust_low) < high - low
    return (robust_low, robust_high) if has_outliers else (low, high)


def _measure_images(images: Sequence[ImageLike], pixel_format: PixelFormat) -> Iterator[_Extremes]:
    """Yield the extremes of each readable image that has more than 8 bits. Raise InputError if none is readable."""
    errors = []
    for image in images:
        try:
            sensor_image = read_sensor_image(image, PROBE_SIZE, pixel_format)
        except InputError as error:
            errors.append(f"cannot read {image}: {error}" if isinstance(image, str) else str(error))
            continue
        if sensor_image.values.dtype not in (torch.uint8, torch.bool) and (extremes := _measure_image(sensor_image)):
            yield extremes
    if errors and len(errors) == len(images):
        raise InputError(errors[0])


def _measure_image(image: SensorImage) -> _Extremes | None:
    values = image.values if image.values.dtype == torch.float64 else image.values.float()
    is_finite = values.isfinite()
    if not is_finite.any():
        return None
    finite_values = values if is_finite.all() else values[is_finite]
    low, high = map(float, finite_values.aminmax())
    window = [min(2, side) for side in values.shape[2:]]
    block_low = functional.max_pool2d(values.where(is_finite, high), window).min()
    block_high = -functional.max_pool2d(-values.where(is_finite, low), window).min()
    outlier_count = values.shape[1] + int(MAX_OUTLIER_FRACTION * finite_values.numel())
    rank = min(outlier_count + 1, finite_values.numel())
    robust_low = min(block_low, finite_values.flatten().topk(rank, largest=False).values[-1])
    robust_high = max(block_high, finite_values.flatten().topk(rank).values[-1])
    is_float = image.values.is_floating_point()
    is_integral = not is_float or not finite_values.frac().any()
    return _Extremes(low, high, float(robust_low), float(robust_high), is_float, is_integral, image.is_file)
