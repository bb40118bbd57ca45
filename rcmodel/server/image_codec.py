"""Conversion between uploads, the model's pixels, stored images and the JPEG files that the page shows."""

import io
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rcmodel.data import PixelFormat, Size, read_image, resize
from rcmodel.errors import InputError
from rcmodel.inference.heatmaps import draw_overlay, find_peak
from rcmodel.model import Classifier

MAX_STORED_FILE_BYTES = 1 << 20  # a larger file is stored as the model's pixels, unless those are larger still


class StoredImage(NamedTuple):
    encoding: Literal["file", "npy"]  # the uploaded file, or the model's pixels as uint8 [3, H, W]
    content: bytes


@dataclass(frozen=True)
class ImageCodec:
    """Reads images exactly as `rcmodel predict` does. No update changes a model's input size or pixel format."""

    size: Size
    pixel_format: PixelFormat

    @classmethod
    def from_model(cls, model: Classifier) -> "ImageCodec":
        return cls(model.encoder.config.source_size, model.pixel_format)

    def decode_upload(self, upload: bytes | Tensor) -> tuple[Tensor, StoredImage]:
        """Return the model's pixels for a file's bytes or a tensor [C, H, W], and the form in which to store them."""
        if isinstance(upload, bytes) and not upload:
            raise InputError("the file is empty")
        pixels = read_image(upload, self.size, self.pixel_format)
        if isinstance(upload, bytes) and len(upload) <= max(MAX_STORED_FILE_BYTES, pixels.numel()):
            return pixels, StoredImage("file", upload)
        np.save(buffer := io.BytesIO(), pixels.numpy())
        return pixels, StoredImage("npy", buffer.getvalue())

    def load_pixels(self, image: StoredImage, is_resized: bool = True) -> Tensor:
        if image.encoding == "npy":
            return torch.from_numpy(np.load(io.BytesIO(image.content)))
        return read_image(image.content, self.size if is_resized else None, self.pixel_format)


def stack_images(images: list[Tensor]) -> Tensor:
    """Return [B, 3, H, W] in the channels-last layout, in which CPU convolutions are fastest."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def render_jpeg(pixels: Tensor, max_side: int, evidence: Tensor | None = None) -> bytes:
    """Encode uint8 `pixels` [3, H, W], reduced to `max_side`, with the heat map `evidence` [h, w] over them."""
    scale = min(1, max_side / max(pixels.shape[1:]))
    size = max(1, round(scale * pixels.shape[1])), max(1, round(scale * pixels.shape[2]))
    pixels = resize(pixels[None], size)[0]
    if evidence is None:
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    else:
        evidence = evidence.detach().float().cpu().nan_to_num(0, 0, 0)
        image = draw_overlay(pixels, evidence, find_peak(evidence, *size))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()
