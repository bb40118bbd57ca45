"""Fine-tuning defaults for the data and the machine. None depends on a timing, so a seed reproduces a run."""

import math
import statistics
from dataclasses import dataclass

import torch

from rcmodel.acceleration import choose_fast_dtype, choose_gradient_batch_size
from rcmodel.data import Size
from rcmodel.model import Backbone
from rcmodel.model.backbones import CUSTOM
from rcmodel.training.augment import Augmentation
from rcmodel.training.augmentation_check import COLOUR_CHANGE
from rcmodel.training.settings import TrainSettings
from rcmodel.training.step import Adversary

# Ranges of the side of the backbone's input. A pretrained backbone's features need thumbnails to be enlarged.
PRETRAINED_SIDES, ADVERSARIAL_SIDES, SCRATCH_SIDES = (96, 224), (64, 224), (16, 64)
MAX_ASPECT_RATIO = 4.0
BACKBONE_STRIDE = 32  # convolutional backbones halve the resolution five times
PIXEL_BUDGET = {"cpu": 1.8e9, "cuda": 6e9}  # through the backbone in one run
MIN_EPOCHS, MAX_EPOCHS = 3, 30
PAPER_BATCH_SIZE = 128  # eq 31 as printed collapses on much smaller batches
SMALL_DATASET_SIZE = 5000
SMALL_STEP_FRACTION, SMALL_SCALE = 0.6, 2 / 3  # this fraction of the steps sees enlarged thumbnails at this scale


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch_size: int
    steps_per_epoch: int
    learning_rate: float
    augmentation: Augmentation
    small_size: Size | None  # the backbone's input size in the early steps
    adversary: Adversary | None
    dtype: torch.dtype
    seed: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


def choose_sizes(sizes: list[Size], backbone: Backbone, settings: TrainSettings) -> tuple[Size, Size]:
    """Return the size at which images are stored and the backbone's input size, from a sample of image `sizes`."""
    height, width = (statistics.median_low(side) for side in zip(*sizes, strict=True))
    min_side, max_side = SCRATCH_SIDES
    if backbone.pretrained:
        min_side, max_side = ADVERSARIAL_SIDES if settings.adversarial else PRETRAINED_SIDES
        max_side = max(max_side, *backbone.pretraining_size or (0,))
    side = settings.size or min(max(math.sqrt(height * width), min_side), max_side)
    stretch = math.sqrt(min(max(width / height, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))
    unit = backbone.patch_size
    if backbone.pretrained and not settings.size:
        unit = unit if BACKBONE_STRIDE % unit else BACKBONE_STRIDE
    size = backbone.fixed_size or (round_to_multiple(side / stretch, unit), round_to_multiple(side * stretch, unit))
    return (min(height, size[0]), min(width, size[1])), size


def make_plan(
    image_count: int, source_size: Size, size: Size, backbone: Backbone, device: torch.device, settings: TrainSettings
) -> Plan:
    is_small_dataset = image_count < SMALL_DATASET_SIZE
    small_height, small_width = (round_to_multiple(side * SMALL_SCALE, BACKBONE_STRIDE) for side in size)
    # Only if the backbone is known to accept any size, and the smaller input still holds every source pixel.
    starts_small = (
        backbone.name != CUSTOM
        and not backbone.fixed_size
        and not is_small_dataset
        and (small_height, small_width) < size
        and small_height >= max(64, source_size[0])
        and small_width >= max(64, source_size[1])
    )
    pixel_count = size[0] * size[1] * (1 - SMALL_STEP_FRACTION * (1 - SMALL_SCALE**2) if starts_small else 1)
    budget = PIXEL_BUDGET.get(device.type, PIXEL_BUDGET["cpu"])
    epochs = settings.epochs or min(max(round(budget / (image_count * pixel_count)), MIN_EPOCHS), MAX_EPOCHS)
    # Small data sets need more steps per epoch, and large images must fit in memory.
    default_batch_size = choose_gradient_batch_size(
        *size, 128 if not is_small_dataset else 32 if image_count >= 1000 else 16
    )
    if settings.preset == "paper":
        default_batch_size = PAPER_BATCH_SIZE
    batch_size = max(2, min(settings.batch_size or default_batch_size, image_count))
    rate = 3e-3 if not backbone.pretrained else 1e-4 if backbone.fixed_size else 4e-4 * math.sqrt(batch_size / 128)
    if backbone.pretrained and settings.adversarial:  # robust features are far from the pretrained ones
        rate *= 2
    colour = COLOUR_CHANGE if is_small_dataset and settings.colour else 0.0
    return Plan(
        epochs=epochs,
        batch_size=batch_size,
        steps_per_epoch=max(1, image_count // batch_size),
        learning_rate=settings.learning_rate or rate,
        augmentation=Augmentation(bool(settings.flips), colour=colour),
        small_size=(small_height, small_width) if starts_small else None,
        adversary=Adversary(settings.adversarial, settings.adversarial_steps) if settings.adversarial else None,
        dtype=choose_dtype(settings, device),
        seed=settings.seed,
    )


def choose_dtype(settings: TrainSettings, device: torch.device) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp32": torch.float32, None: choose_fast_dtype(device)}[settings.precision]


def choose_feature_count(class_count: int) -> int:
    """Return N: the paper's 128, or about two per class, which trains better with many classes."""
    return min(max(128, 2 << (class_count - 1).bit_length()), 512)


def round_to_multiple(side: float, unit: int) -> int:
    return max(1, round(side / unit)) * unit
