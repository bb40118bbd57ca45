"""The steps from an image file to a module's logits. Disturbances act between resizing and normalisation."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from rcmodel.acceleration import SmallMapMode
from rcmodel.data import ImageStore, PixelFormat, Size
from rcmodel.data.sources import Sample
from rcmodel.errors import InputError
from rcmodel.logits import extract_logits

Channels = tuple[float, ...]  # one value, or one per channel
Normalization = tuple[Channels, Channels]  # mean and standard deviation
NO_NORMALIZATION: Normalization = (0.0,), (1.0,)
IMAGENET_NORMALIZATION: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LAYOUT_TOLERANCE = 1e-4  # relative; another order of summation gives about 1e-6


@dataclass(frozen=True)
class Preprocessing:
    size: Size | None = None  # None until it is read from the first image
    mean: Channels = NO_NORMALIZATION[0]
    std: Channels = NO_NORMALIZATION[1]
    crop_fraction: float | None = None  # of the shorter side that the centre crop keeps; None stretches the image
    interpolation: str = "bilinear"
    pixel_format: PixelFormat = PixelFormat()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise InputError(f"size must be a positive (height, width), got {self.size}")
        if {len(self.mean), len(self.std)} - {1, 3} or not min(self.std) > 0 or not max(map(abs, self.mean)) <= 1:
            raise InputError(
                "mean and std must have 1 or 3 values on the scale of images in [0, 1], with std > 0, "
                f"got mean={self.mean} and std={self.std}"
            )
        if self.crop_fraction is not None and not 0.25 <= self.crop_fraction <= 1:
            raise InputError(f"crop must be from 0.25 to 1, or 'none', got {self.crop_fraction}")

    def __str__(self) -> str:
        size = "{} x {}".format(*self.size) if self.size else "the size of the first image"
        steps = [f"resize to {size}"]
        if self.crop_fraction:
            steps = [
                f"{self.interpolation} resize and centre crop to {size}, keeping {self.crop_fraction:.1%} of a side"
            ]
        if self.pixel_format.value_range:
            steps.insert(0, "sensor range {:g} to {:g}".format(*self.pixel_format.value_range))
        if self.pixel_format.bands:
            steps.insert(0, f"bands {','.join(map(str, self.pixel_format.bands))}")
        steps.append("RGB in [0, 1]")
        if (self.mean, self.std) != NO_NORMALIZATION:
            steps.append(format_normalization((self.mean, self.std)).replace("--", ""))
        return "; ".join(steps)

    def read_store(self, samples: Sequence[Sample]) -> ImageStore:
        assert self.size is not None
        transform = self._crop_pixels if self.crop_fraction else None
        return ImageStore(samples, self.size, len(samples), self.pixel_format, transform)

    def _crop_pixels(self, pixels: Tensor) -> Tensor:
        assert self.size is not None and self.crop_fraction is not None
        size = self.size
        resized_size = [int(side / self.crop_fraction + 1e-6) for side in size]
        if size[0] == size[1]:
            resized_size = resized_size[:1]  # the shorter side, at the image's aspect ratio
        pixels = functional.resize(pixels, resized_size, InterpolationMode(self.interpolation), antialias=True)
        return functional.center_crop(pixels, list(size))


class PreprocessedModule(nn.Module):
    """Maps float RGB images in [0, 1] to float32 logits [B, K] through any `model`."""

    mean: Tensor
    std: Tensor

    is_channels_last = False

    def __init__(self, model: nn.Module, normalization: Normalization, is_grey: bool) -> None:
        super().__init__()
        self.model, self.is_grey = model, is_grey
        self.augmentation = getattr(model, "augmentation", {})
        tensors = [*model.parameters(), *model.buffers()]
        self.input_dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
        self.is_normalized = normalization != NO_NORMALIZATION
        if self.is_normalized:
            for name, values in zip(("mean", "std"), normalization, strict=True):
                self.register_buffer(name, torch.tensor(values, device=tensors[0].device).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return extract_logits(self.compute_output(images), len(images)).float()

    def compute_output(self, images: Tensor) -> object:
        if self.is_normalized:
            images = (images - self.mean) / self.std
        if self.is_grey:
            images = images.mean(1, keepdim=True)
        # A model may call `view` on its input, which channels-last memory would break.
        with SmallMapMode() if self.is_channels_last else nullcontext():
            return self.model(images.to(self.input_dtype).contiguous())

    @torch.no_grad()
    def select_layout_(self, example: Tensor) -> None:
        """Run CPU convolutions in channels-last memory, if the logits for `example` stay the same.

        Unlike a fast copy, this keeps the value of every weight, so a bit flip has the same meaning.
        """
        layers = [layer for layer in self.model.modules() if type(layer) is nn.Conv2d]
        if not (layers and example.is_cpu and self.input_dtype == torch.float32):
            return
        expected, weights = self(example), [layer.weight.data for layer in layers]
        for layer in layers:
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.is_channels_last = True
        with suppress(RuntimeError):  # it calls `view` on a convolution's output
            if (self(example) - expected).norm() <= LAYOUT_TOLERANCE * expected.norm():
                return
        self.is_channels_last = False
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.data = weight


def format_normalization(normalization: Normalization) -> str:
    """Return the command-line options that select `normalization`."""
    return "--mean {} --std {}".format(*(",".join(f"{value:.4g}" for value in values) for values in normalization))
