"""The input size of the frozen transformer."""

import math
import statistics

import numpy as np
import torch

from rcmodel.data import Size
from rcmodel.training.plan import round_to_multiple
from rcmodel.training.settings import TrainSettings

MIN_PATCH_COUNT, MAX_PATCH_COUNT = 256, 1024  # of one image; attention's cost grows with the square
PATCH_BUDGET = {"cpu": 720_000, "cuda": 20_000_000}  # through the backbone in one run
AREA_PERCENTILE = 75  # this percentage of the images loses no pixels, as far as the limits allow
MAX_ASPECT_RATIO = 16.0


def choose_frozen_sizes(
    sizes: list[Size], image_count: int | None, patch_size: int, device: torch.device, settings: TrainSettings
) -> tuple[Size, Size]:
    """Return the size at which images are stored and the backbone's input size, from a sample of image `sizes`."""
    patch_count = np.percentile([height * width for height, width in sizes], AREA_PERCENTILE) / patch_size**2
    affordable_count = PATCH_BUDGET.get(device.type, PATCH_BUDGET["cpu"]) / (image_count or 1)
    patch_count = max(MIN_PATCH_COUNT, min(patch_count, affordable_count, MAX_PATCH_COUNT))
    side = settings.size or patch_size * math.sqrt(patch_count)
    aspect_ratio = statistics.geometric_mean(width / height for height, width in sizes)
    stretch = math.sqrt(min(max(aspect_ratio, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))
    height, width = round_to_multiple(side / stretch, patch_size), round_to_multiple(side * stretch, patch_size)
    max_height, max_width = map(max, zip(*sizes, strict=True))
    return (min(max_height, height), min(max_width, width)), (height, width)
