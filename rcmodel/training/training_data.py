"""Opening and decoding the training and validation images, for either recipe."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.data import (
    DIRECTORY_HIERARCHY,
    Data,
    Hierarchy,
    HierarchyLike,
    ImageStore,
    PixelFormat,
    Samples,
    Size,
    fit_pixel_format,
    open_samples,
    read_image,
)
from rcmodel.data.duplicates import compute_thumbnails, group_thumbnails
from rcmodel.errors import InputError
from rcmodel.progress import log
from rcmodel.training.settings import TrainSettings

MAX_CLASS_COUNT = 50_000
SIZE_SAMPLE_COUNT = 64
MAX_OVERLAP_FRACTION = 0.1  # of the validation images that may also be training images


@dataclass(frozen=True)
class Source:
    """The data before decoding."""

    samples: Samples
    validation: Samples | None
    hierarchy: HierarchyLike
    pixel_format: PixelFormat
    sizes: list[Size]  # of a sample of the images

    def has_single_class(self) -> bool:
        """Return whether all labels are equal. A single-use iterable cannot be checked, and gives False."""
        pairs = self.samples.pairs
        if not isinstance(pairs, Sequence):
            return False
        first_label = pairs[0][1]  # a Dataset decodes an image for each label, and sorted data differ at the ends
        return all(pairs[index][1] == first_label for index in reversed(range(len(pairs))))


@dataclass(frozen=True)
class LabeledStore:
    store: ImageStore
    labels: Tensor
    groups: Tensor  # the index of each image's group of near-duplicates

    def get_names(self, indices: Tensor) -> list[str]:
        """Return each image's path, or else its index in the user's data."""
        store = self.store
        return [store.paths[index] or f"image {store.source_indices[index]}" for index in indices.tolist()]


@dataclass(frozen=True)
class TrainingData:
    training: LabeledStore
    validation: LabeledStore | None
    hierarchy: Hierarchy
    pixel_format: PixelFormat

    @property
    def unreadable(self) -> dict[str, str]:
        return self.training.store.unreadable | (self.validation.store.unreadable if self.validation else {})


def open_source(
    data: Data, hierarchy: HierarchyLike, settings: TrainSettings, validation: Data | None = None
) -> Source:
    is_nested = hierarchy == DIRECTORY_HIERARCHY
    samples = open_samples(data, is_nested, split="train")
    if isinstance(samples.pairs, list):  # an invalid hierarchy is then refused before any decoding
        names = _order_classes({label for _, label in samples.pairs}, samples.order)
        _create_hierarchy(names, hierarchy, quiet=True)
    pixel_format = fit_pixel_format(samples, settings.bands, settings.value_range)
    held_out = samples.validation if validation is None else open_samples(validation, is_nested, split="validation")
    return Source(samples, held_out, hierarchy, pixel_format, _read_sizes(samples, pixel_format))


def load_training_data(source: Source, size: Size) -> TrainingData:
    """Decode all images at `size`."""
    store = ImageStore(source.samples.pairs, size, source.samples.count, source.pixel_format)
    names = _order_classes(set(store.labels), source.samples.order)
    hierarchy = _create_hierarchy(names, source.hierarchy)
    class_indices = {name: index for index, name in enumerate(names)}
    labels, thumbnails = torch.tensor([class_indices[name] for name in store.labels]), compute_thumbnails(store)
    training = LabeledStore(store, labels, group_thumbnails(thumbnails, labels))
    if source.validation is None:
        return TrainingData(training, None, hierarchy, source.pixel_format)

    store = ImageStore(source.validation.pairs, size, source.validation.count, source.pixel_format)
    if not len(store):
        raise InputError("validation has no readable image")
    other_spellings = sorted(set(store.labels) - set(class_indices))
    class_indices |= zip(other_spellings, hierarchy.indices(other_spellings), strict=True)
    labels, validation_thumbnails = torch.tensor([class_indices[n] for n in store.labels]), compute_thumbnails(store)
    _check_overlap(thumbnails, validation_thumbnails)
    validation = LabeledStore(store, labels, group_thumbnails(validation_thumbnails, labels))
    return TrainingData(training, validation, hierarchy, source.pixel_format)


def _read_sizes(samples: Samples, pixel_format: PixelFormat) -> list[Size]:
    sizes, message = [], "data has no images to train on"
    for image in samples.select_images(SIZE_SAMPLE_COUNT):
        try:
            _, height, width = read_image(image, pixel_format=pixel_format).shape
            sizes.append((height, width))
        except InputError as error:
            message = f"cannot read {image}: {error}" if isinstance(image, str) else str(error)
    if not sizes:
        raise InputError(message)
    return sizes


def _order_classes(labels: Collection[str], preferred_order: Sequence[str]) -> list[str]:
    names = [name for name in dict.fromkeys(preferred_order) if name in labels]
    other_names = sorted(set(labels) - set(names))
    with suppress(ValueError):  # integer labels are sorted by value
        other_names = sorted(other_names, key=int)
    return names + other_names


def _create_hierarchy(names: list[str], hierarchy: HierarchyLike, quiet: bool = False) -> Hierarchy:
    if not 1 <= len(names) <= MAX_CLASS_COUNT:
        raise InputError(f"data must have from 1 to {MAX_CLASS_COUNT:,} classes, got {len(names):,}")
    return (
        Hierarchy.from_directories(names)
        if hierarchy == DIRECTORY_HIERARCHY
        else Hierarchy.from_classes(names, hierarchy, quiet)
    )


def _check_overlap(training_thumbnails: Tensor, validation_thumbnails: Tensor) -> None:
    training_keys = {hash(row.tobytes()) for row in training_thumbnails.numpy()}
    count = sum(hash(row.tobytes()) in training_keys for row in validation_thumbnails.numpy())
    message = f"{count:,} of the {len(validation_thumbnails):,} validation images are also training images"
    if count > MAX_OVERLAP_FRACTION * len(validation_thumbnails):
        raise InputError(f"{message}, so they would overstate the model's performance; remove them from one set")
    if count:
        log.warning("%s, which makes the figures slightly optimistic.", message)
