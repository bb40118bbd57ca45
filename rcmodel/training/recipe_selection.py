"""The choice between the frozen recipe and fine-tuning, and of the backbone for it."""

import math
import statistics
from typing import NamedTuple

from torch import nn

from rcmodel.acceleration import choose_device
from rcmodel.data import Size
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.model import DEFAULT_BACKBONE, Backbone, open_backbone
from rcmodel.model.patch_encoder import PHOTOGRAPH_BACKBONE, choose_blocks
from rcmodel.progress import log
from rcmodel.training.frozen.resolution import choose_frozen_sizes
from rcmodel.training.job import open_sized_backbone
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import Source

MIN_PHOTOGRAPH_SIDE = 100  # smaller images are thumbnails, on which fine-tuning is more accurate
PHOTOGRAPH_PATCH_SIZE = 14


class Recipe(NamedTuple):
    backbone: Backbone
    frozen_sizes: tuple[Size, Size] | None  # the source size and the input size, or None for fine-tuning


def choose_recipe(
    source: Source,
    backbone: str | nn.Module | None,
    pretrained: bool,
    weights: PathLike | None,
    settings: TrainSettings,
) -> Recipe:
    if settings.recipe == "frozen":
        if settings.preset == "paper":
            raise InputError("recipe='frozen' cannot be combined with preset='paper', which fine-tunes")
        return _open_frozen(
            source, PHOTOGRAPH_BACKBONE if backbone is None else backbone, pretrained, weights, settings
        )
    side = math.sqrt(statistics.median(height * width for height, width in source.sizes))
    if settings.recipe == "auto" and (side >= MIN_PHOTOGRAPH_SIDE or source.has_single_class()):
        options = {
            "--backbone": backbone not in (None, PHOTOGRAPH_BACKBONE),
            "--no-pretrained": not pretrained and weights is None,
            "--epochs": settings.epochs,
            "--batch-size": settings.batch_size,
            "--learning-rate": settings.learning_rate,
            "--adversarial": settings.adversarial,
            "--preset": settings.preset != "default",
        }
        given = [name for name, value in options.items() if value]
        if not given:
            try:
                return _open_frozen(source, PHOTOGRAPH_BACKBONE, pretrained, weights, settings)
            except InputError:
                if weights is None or backbone is not None:
                    raise
                given = ["--weights"]  # they may be those of the fine-tuning backbone
        log.warning(
            "%s selects fine-tuning. Without it, photographs get a frozen backbone, which trains faster and is "
            "usually more accurate.",
            " or ".join(given),
        )
    return Recipe(
        open_sized_backbone(DEFAULT_BACKBONE if backbone is None else backbone, pretrained, weights, settings), None
    )


def _open_frozen(
    source: Source, backbone: str | nn.Module, pretrained: bool, weights: PathLike | None, settings: TrainSettings
) -> Recipe:
    patch_size, device = PHOTOGRAPH_PATCH_SIZE, choose_device(settings.device)
    if backbone != PHOTOGRAPH_BACKBONE:
        architecture = open_backbone(backbone, pretrained=False)
        if not isinstance(backbone, str) or not choose_blocks(architecture.module):
            raise InputError(
                f"recipe='frozen' needs the name of a vision transformer of timm, got backbone={architecture.name}"
            )
        patch_size = architecture.patch_size
    source_size, input_size = choose_frozen_sizes(source.sizes, source.samples.count, patch_size, device, settings)
    return Recipe(open_backbone(backbone, pretrained, weights, input_size), (source_size, input_size))
