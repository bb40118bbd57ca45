"""Evidence maps drawn over their images."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from rcmodel.data import ImageLike, Images, PixelFormat, read_image, resize
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike, atomic_path, check_writable

SUFFIX = ".heatmap.jpg"
MIN_SIDE, MAX_SIDE = 224, 2048  # the range of an overlay's longer side
MAX_OPACITY = 0.6
PEAK_GRID_FACTOR = 8  # the peak is located on a grid this much finer than the map
MARKER_RADIUS = 0.04  # as a fraction of the longer side
MIN_MARKED_EVIDENCE = 0.3  # a weaker peak, as on a good part, is not circled
MAX_STEM_BYTES = 200  # file systems limit a name to 255 bytes


class HeatmapWriter:
    """Writes one overlay for each image into `directory`, under a name that is unique within this job."""

    def __init__(self, directory: PathLike, inputs: Images, pixel_format: PixelFormat) -> None:
        self._pixel_format = pixel_format
        self._directory = Path(directory)
        self._name_counts = Counter[str]()
        for source in inputs if isinstance(inputs, list | tuple) else [inputs]:
            if isinstance(source, str | os.PathLike) and self._directory.resolve().is_relative_to(
                Path(source).resolve()
            ):
                raise InputError(
                    f"heatmaps={directory} is inside the input {source}, where the overlays would later be read as "
                    "images; choose a directory outside it"
                )
        check_writable(self._directory / SUFFIX)

    def write_overlay(self, image: ImageLike, evidence: Tensor) -> tuple[Path, tuple[int, int]]:
        """Return the overlay's path, and the (x, y) of the largest `evidence` in the upright `image`'s pixels."""
        pixels = read_image(image, pixel_format=self._pixel_format)
        evidence = evidence.detach().float().cpu().nan_to_num(0, 0, 0)
        peak = find_peak(evidence, *pixels.shape[1:])
        path = self._choose_path(image)
        with atomic_path(path) as partial_path:
            draw_overlay(pixels, evidence, peak).save(partial_path, quality=90)
        return path, peak

    def _choose_path(self, image: ImageLike) -> Path:
        stem = "image"
        if isinstance(image, str | os.PathLike):
            source = Path(image).absolute()
            stem = os.fsencode(f"{source.parent.name}-{source.stem}")[-MAX_STEM_BYTES:].decode(errors="ignore")
        stem = stem.lstrip(".-")
        self._name_counts[stem.casefold()] += 1
        count = self._name_counts[stem.casefold()]
        # The count follows the word "heatmap", so that no other stem can produce the same name.
        return self._directory / (stem + (SUFFIX if count == 1 else SUFFIX.replace(".jpg", f"-{count}.jpg")))


def find_peak(evidence: Tensor, height: int, width: int) -> tuple[int, int]:
    """Return the (x, y) of the maximum of `evidence` [h, w], stretched over an image of `height` x `width`."""
    fine = functional.interpolate(evidence[None, None], scale_factor=PEAK_GRID_FACTOR, mode="bicubic")[0, 0]
    row, column = divmod(int(fine.argmax()), fine.shape[1])
    return int((column + 0.5) * width / fine.shape[1]), int((row + 0.5) * height / fine.shape[0])


def draw_overlay(pixels: Tensor, evidence: Tensor, peak: tuple[int, int]) -> Image.Image:
    """Blend `evidence` over uint8 `pixels` [3, H, W], and circle `peak`. Evidence below 0 is transparent."""
    from matplotlib import colormaps

    longer_side = max(pixels.shape[1:])
    scale = min(max(longer_side, MIN_SIDE), MAX_SIDE) / longer_side
    size = max(1, round(scale * pixels.shape[1])), max(1, round(scale * pixels.shape[2]))
    intensity = evidence / evidence.max().clamp_min(1)
    intensity = functional.interpolate(intensity[None, None], size, mode="bicubic")[0, 0].clamp(0, 1)
    colours = torch.from_numpy(colormaps["autumn"](intensity.numpy(), bytes=True)[..., :3]).float()
    background = resize(pixels[None], size)[0].permute(1, 2, 0).float()
    overlay = Image.fromarray(background.lerp(colours, MAX_OPACITY * intensity[..., None]).numpy().astype(np.uint8))
    if evidence.max() < MIN_MARKED_EVIDENCE:
        return overlay
    center = scale * (peak[0] + 0.5), scale * (peak[1] + 0.5)
    ImageDraw.Draw(overlay).circle(center, MARKER_RADIUS * max(size), outline="cyan", width=max(1, max(size) // 300))
    return overlay
