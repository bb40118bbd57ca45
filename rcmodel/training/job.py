"""The state of a fine-tuning run before its first step: the images, their split, the encoder and the plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_device
from rcmodel.data import Data, Hierarchy, HierarchyLike, ImageStore, split_held_out
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.model import Backbone, Encoder, EncoderConfig, open_backbone
from rcmodel.progress import log
from rcmodel.training.augmentation_check import choose_augmentations
from rcmodel.training.plan import Plan, choose_sizes, make_plan
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import Source, TrainingData, load_training_data, open_source

HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.15, 2000


@dataclass(frozen=True)
class Job:
    data: TrainingData
    training: Tensor  # indices into `store`
    held_out: Tensor  # empty if `data` has validation images
    encoder: Encoder
    plan: Plan
    augmentation: dict[str, bool]
    device: torch.device

    @property
    def store(self) -> ImageStore:
        return self.data.training.store

    @property
    def labels(self) -> Tensor:
        return self.data.training.labels

    @property
    def hierarchy(self) -> Hierarchy:
        return self.data.hierarchy


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the initial weights of new layers, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def prepare(
    data: Data,
    hierarchy: HierarchyLike,
    backbone: str | nn.Module,
    pretrained: bool,
    weights: PathLike | None,
    settings: TrainSettings,
) -> Job:
    """Return the job that `train` would run with `recipe="fine-tune"`."""
    source = open_source(data, hierarchy, settings)
    return create_job(source, open_sized_backbone(backbone, pretrained, weights, settings), settings)


def open_sized_backbone(
    backbone: str | nn.Module, pretrained: bool, weights: PathLike | None, settings: TrainSettings
) -> Backbone:
    return open_backbone(backbone, pretrained, weights, (settings.size, settings.size) if settings.size else None)


def create_job(source: Source, backbone: Backbone, settings: TrainSettings) -> Job:
    device = choose_device(settings.device)
    source_size, input_size = choose_sizes(source.sizes, backbone, settings)
    config = EncoderConfig(backbone.name, source_size, input_size, backbone.mean, backbone.std)
    encoder = Encoder(config, backbone.module)
    encoder.count_features()  # refuses an unsuitable backbone before the images are decoded

    data = load_training_data(source, source_size)
    if len(data.hierarchy.classes) == 1:
        raise InputError(
            f"fine-tuning needs at least 2 classes, but the data has only '{data.hierarchy.classes[0]}'; to learn "
            "from good parts alone, use --recipe frozen with the default backbone"
        )
    store, labels = data.training.store, data.training.labels
    training, held_out = torch.arange(len(store)), torch.arange(0)
    if data.validation is None:
        fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / len(store))
        training, held_out = split_held_out(store, labels, fraction, torch.Generator().manual_seed(settings.seed))
    augmentation = choose_augmentations(data.training, settings)
    for name, is_used in augmentation.items():
        if not is_used and getattr(settings, name) is None:
            log.info("Held-out folds do not show that --%s keeps the class, so it is off.", name)
    settings = replace(settings, flips=augmentation["flips"], colour=augmentation["colour"])
    plan = make_plan(len(training), source_size, input_size, backbone, device, settings)
    return Job(data, training, held_out, encoder, plan, augmentation, device)
