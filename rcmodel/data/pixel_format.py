"""The mapping from a sensor's bands and values to 8-bit pixels, which a model stores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rcmodel.errors import InputError

FULL_16_BIT_RANGE = (0.0, 65535.0)
UNIT_TOLERANCE = 1e-3  # rounding error that floats in [0, 1] may have
MAX_DARK_VALUE = 4095  # as full-range 16-bit data, values up to this use at most 16 of 256 levels


@dataclass(frozen=True)
class PixelFormat:
    """How to read images. The default reads uint8, full-range 16-bit integers and floats in [0, 1].

    uint8 values are never rescaled, and neither are floats in [0, 1] unless `is_float` is true.
    """

    value_range: tuple[float, float] | None = None  # the sample values that map to black and to white
    is_float: bool = False  # whether `value_range` describes floating-point samples
    bands: tuple[int, ...] | None = None  # one or three band numbers, counted from 1

    def __post_init__(self) -> None:
        if (limits := self.value_range) is not None:
            if len(limits) != 2 or not -math.inf < limits[0] < limits[1] < math.inf:
                raise InputError(f"value_range must be two finite numbers with low < high, got {limits}")
            object.__setattr__(self, "value_range", (float(limits[0]), float(limits[1])))
        if (bands := self.bands) is not None:
            is_valid = isinstance(bands, Sequence) and all(isinstance(band, Integral) and band >= 1 for band in bands)
            if not is_valid or len(bands) not in (1, 3):
                raise InputError(f"bands must be a list of one or three band numbers counted from 1, got {bands}")
            object.__setattr__(self, "bands", tuple(map(int, bands)))

    def to_json(self) -> dict[str, Any]:
        return {"value_range": self.value_range, "is_float": self.is_float, "bands": self.bands}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "PixelFormat":
        """Invert `to_json`. None, as in a file of format version 1, gives the default."""
        return cls() if stored is None else cls(stored["value_range"], stored["is_float"], stored["bands"])

    def normalize(self, images: Tensor) -> Tensor:
        """Map an exported graph's float input [B, C, H, W] to [0, 1], with no data-dependent branch.

        The input holds sample values as the files store them, or values in [0, 1] if the format has no `value_range`
        or the full 16-bit one.
        """
        if self.bands:
            images = images.index_select(1, torch.tensor(self.bands, device=images.device) - 1)
        return images if self.value_range in (None, FULL_16_BIT_RANGE) else self._quantize(images) / 255

    def select_bands(self, images: Tensor, is_file: bool = False) -> Tensor:
        """Return the 1 or 3 channels of `images` [B, C, H, W] that the model uses."""
        band_count = images.shape[1]
        if self.bands is None:
            if band_count not in (1, 3):
                raise InputError(
                    f"the image has {band_count} bands (channels), numbered 1 to {band_count}, and a model reads 1 or "
                    f"3; choose them when training, as in --bands 1,2,3 or --bands {band_count} (bands=[{band_count}])"
                )
            return images
        if band_count >= max(self.bands):
            return torch.stack([images[:, band - 1] for band in self.bands], 1)
        # A grey file, or the output of `read_image`, has had its bands selected already.
        if band_count == len(self.bands) == 1 or (band_count == 3 and not is_file):
            return images
        band_list = ",".join(map(str, self.bands))
        raise InputError(f"the model reads bands {band_list}, but the image has only {band_count}")

    def convert_to_uint8(self, images: Tensor, is_file: bool = False) -> Tensor:
        """Map sample values to 0..255, or raise InputError if they are evidently on another scale."""
        if images.dtype == torch.uint8:
            return images
        if not images.numel():
            return images.byte()
        if images.dtype == torch.bool:
            return images.byte() * 255
        is_float, dtype_name = images.is_floating_point(), str(images.dtype).removeprefix("torch.")
        values = images if images.dtype == torch.float64 else images.float()
        has_sensor_range = self.value_range is not None and (self.is_float or not is_float)
        if has_sensor_range and (is_file or not is_float or self._overlaps_unit_range() or not is_unit_range(values)):
            self._check_range(values, dtype_name)
            return self._quantize(values).byte()
        if is_float and is_unit_range(values):
            return (values.float() * 255).round().byte()
        low, high = map(float, values.aminmax())
        is_16_bit = images.dtype == torch.uint16 or (is_file and not is_float and 0 <= low <= high <= 65535)
        if is_16_bit and not 0 < high <= MAX_DARK_VALUE:
            return (values / 256).byte()
        raise InputError(f"the image is {dtype_name} from {low:.6g} to {high:.6g}, {self._explain(low, is_float)}")

    def _quantize(self, values: Tensor) -> Tensor:
        low, high = self.value_range or FULL_16_BIT_RANGE
        if self.is_float:
            levels = ((values - low) * (255 / (high - low))).round()
        else:  # equal-width bins, which for a range of whole bits is a right shift
            levels = ((values - low) * (256 / (high - low + 1))).floor()
        return levels.nan_to_num(0).clamp(0, 255)  # NaN marks missing data

    def _overlaps_unit_range(self) -> bool:
        return self.value_range is not None and self.value_range[0] <= 1 and self.value_range[1] >= 0

    def _check_range(self, values: Tensor, dtype_name: str) -> None:
        """Refuse `values` if most lie outside `value_range` by more than its width, as they do in another unit."""
        low, high = self.value_range or FULL_16_BIT_RANGE
        outliers = values[(values < 2 * low - high) | (values > 2 * high - low)]
        if 2 * len(outliers) > values.numel():
            raise InputError(
                f"the image is {dtype_name} with most values around {float(outliers.median()):.6g}, but the model was "
                f"trained on values from {low:.6g} to {high:.6g}; convert it to the unit of the training images"
            )

    def _explain(self, low: float, is_float: bool) -> str:
        if math.isnan(low):
            return "so it has NaN values; replace them"
        if is_float and low < 0:
            return (
                "as after normalisation; remove the Normalize transform and pass uint8 or floats in [0, 1], or train "
                "with value_range=(low, high) if these are sensor values"
            )
        if self.value_range:
            return f"but the model reads integers from {self.value_range[0]:g} to {self.value_range[1]:g}"
        return (
            "but the model reads uint8, full-range 16-bit integers or floats in [0, 1]; convert the image, or train "
            "on such images so that the model learns their value range"
        )


DEFAULT_PIXEL_FORMAT = PixelFormat()


def is_unit_range(values: Tensor) -> bool:
    low, high = values.aminmax()
    return bool(low > -UNIT_TOLERANCE and high < 1 + UNIT_TOLERANCE)
