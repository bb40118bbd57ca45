"""The entry points for images and labeled images: directories, tables, tensors and datasets."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rcmodel.data.class_names import check_class_names, format_name_list
from rcmodel.data.datasets import DatasetSamples, convert_item, get_dataset_classes, iterate_images, iterate_items
from rcmodel.data.datasets import Sample as Sample
from rcmodel.data.directories import FileTree, find_image_files, find_splits, label_files
from rcmodel.data.hierarchy import Hierarchy
from rcmodel.data.images import ImageLike
from rcmodel.data.label_tables import read_label_table
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.progress import log

# A directory of classes or of splits, a table of path and label, a pair (images, labels), or (image, label) items.
Data = PathLike | tuple[Any, Any] | Dataset[Any] | Iterable[tuple[ImageLike, Any]]
# Files and directories, a batch, or an iterable of any of those.
Images = ImageLike | Iterable[ImageLike]
Split = Literal["train", "validation", "test"]

PREVIEW_COUNT = 32
# The splits of an export that serve each request, in order of preference. Training images are never scored.
SPLIT_PREFERENCES = {"train": ["train"], "validation": ["validation"], "test": ["test", "validation"]}


@dataclass(frozen=True)
class Samples:
    """Images with their class names. If `count` is None, `pairs` can be iterated only once."""

    pairs: Iterable[Sample]
    count: int | None
    order: Sequence[str] = ()  # the source's own class order
    groups: Mapping[str, str] = field(default_factory=dict)  # the group that a table gives each label
    validation: "Samples | None" = None  # an export's validation split, if `pairs` is its training split
    preview: Sequence[Sample] = ()  # the first items of a single-use `pairs`

    def select_images(self, max_count: int) -> list[ImageLike]:
        """Return at most `max_count` evenly spaced images without consuming `pairs`."""
        pairs = self.pairs if isinstance(self.pairs, Sequence) else self.preview
        indices = np.linspace(0, len(pairs) - 1, min(max_count, len(pairs))).round().astype(int)
        return [pairs[index][0] for index in indices.tolist()]


def open_samples(
    data: Data,
    nested: bool = False,
    known: Hierarchy | None = None,
    partly_filled: bool = False,
    split: Split | None = None,
) -> Samples:
    """Open labeled images. In a directory, an image's class is its top subdirectory.

    With `nested`, the class is the subdirectory's path, such as 'animal/cat'. Subdirectories named after groups of the
    `known` hierarchy are searched for its classes. A table that is `partly_filled` may have rows without a label.
    `split` selects from a directory of splits, which is refused if it is None, and has no effect on other data.
    """
    if isinstance(data, str | os.PathLike):
        if not (path := Path(data)).exists():
            raise InputError(f"{path} does not exist; pass a directory with one subdirectory per class, or a table")
        if path.is_dir():
            return _open_directory(path, nested, known, split)
        pairs, groups = read_label_table(path, partly_filled)
        return Samples(pairs, len(pairs), groups=groups)
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], tuple):
        if len(data[0]) != len(data[1]):
            raise InputError(f"there are {len(data[0])} images but {len(data[1])} labels")
        data = list(zip(*data, strict=True))
    return _open_dataset(data)


def list_images(images: Images) -> Iterator[ImageLike]:
    """Yield single images: directories are searched recursively, and batches are split."""
    if isinstance(images, str | os.PathLike):
        yield from find_image_files(images) if os.path.isdir(images) else [os.fspath(images)]
    elif isinstance(images, Tensor | np.ndarray):
        yield from images if images.ndim == 4 else [images]
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif hasattr(images, "read"):
        yield images.read()
    elif isinstance(images, Dataset | DataLoader):
        for image in iterate_images(images):
            yield from list_images(image)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        for item in images:
            yield from list_images(item)
    else:
        raise InputError(
            "images must be paths, bytes, PIL images, arrays, tensors, a Dataset or a DataLoader, "
            f"got {type(images).__name__}"
        )


def _open_directory(root: Path, nested: bool, known: Hierarchy | None, split: Split | None) -> Samples:
    def open_tree(directory: Path, files: FileTree) -> Samples:
        pairs = label_files(directory, files, nested, known)
        if known is None:  # otherwise the model's classes define the spelling
            check_class_names((label for _, label in pairs), directory)
        return Samples(pairs, len(pairs))

    files = find_image_files(root)
    if not (splits := find_splits(root, files)):
        return open_tree(root, files)
    directories = [directory for directory, _ in splits.values()]
    if split is None:
        raise InputError(f"{root} holds splits, not classes; pass one of {format_name_list(directories)}")
    selected = next((name for name in SPLIT_PREFERENCES[split] if name in splits), None)
    if selected is None:
        raise InputError(
            f"{root} has no {split} split, only {format_name_list(directories)}; pass a directory of classes"
        )
    samples = open_tree(*splits[selected])
    log.info("Using the split %s.", splits[selected][0])
    if selected == "train" and "validation" in splits:
        return replace(samples, validation=open_tree(*splits["validation"]))
    return samples


def _open_dataset(dataset: Any) -> Samples:
    classes = get_dataset_classes(dataset)
    is_indexable = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if isinstance(dataset, bytes | Tensor | np.ndarray) or not (is_indexable or isinstance(dataset, Iterable)):
        raise InputError(
            "data must be a directory, a table, a pair (images, labels), or a Dataset or DataLoader of "
            f"(image, label), got {type(dataset).__name__}"
        )
    if is_indexable:
        return Samples(DatasetSamples(dataset, classes), len(dataset), classes)
    pairs = (convert_item(item, classes) for item in iterate_items(dataset))
    preview = list(islice(pairs, PREVIEW_COUNT))
    return Samples(chain(preview, pairs), None, classes, preview=preview)
