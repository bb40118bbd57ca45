"""Samples from a PyTorch Dataset, a DataLoader or any iterable of (image, label)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from rcmodel.data.class_names import clean_name
from rcmodel.data.images import ImageLike
from rcmodel.errors import InputError

Sample = tuple[ImageLike, str]


class DatasetSamples(Sequence[Sample]):
    """A lazy view of a map-style dataset, with class names as labels."""

    def __init__(self, dataset: Any, classes: Sequence[str]) -> None:
        self._dataset, self._classes = dataset, classes

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        return convert_item(self._dataset[index], self._classes)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))  # not every dataset raises IndexError at its end


def get_dataset_classes(dataset: Any) -> list[str]:
    """Return the `classes` attribute of `dataset`, or of the dataset that a Subset or a DataLoader wraps."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return [clean_name(name) for name in getattr(dataset, "classes", ())]


def iterate_items(dataset: Any) -> Iterator[Any]:
    """Yield single items. A DataLoader is iterated, so that its sampler applies, and its batches are split."""
    is_batched = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    for item in dataset:
        if is_batched:
            yield from zip(*_unpack_item(item), strict=True)
        else:
            yield item


def iterate_images(dataset: Any) -> Iterator[Any]:
    """Yield the image or the batch of each item, ignoring any label."""
    is_iterable = isinstance(dataset, IterableDataset | DataLoader)
    for item in dataset if is_iterable else (dataset[index] for index in range(len(dataset))):
        yield (
            item.get("image", item)
            if isinstance(item, Mapping)
            else item[0]
            if isinstance(item, tuple | list)
            else item
        )


def convert_item(item: Any, classes: Sequence[str]) -> Sample:
    image, label = _unpack_item(item)
    label = label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label
    if not isinstance(label, str | int):
        raise InputError(f"a label must be a class name or an integer, got {label!r}")
    if not (classes and isinstance(label, int)):
        return image, clean_name(label)
    if not 0 <= label < len(classes):
        raise InputError(f"a label must index the dataset's {len(classes)} classes, got {label}")
    return image, classes[label]


def _unpack_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        return item["image"], item["label"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"each item of the data must be (image, label), got {type(item).__name__}")
    return item[0], item[1]
