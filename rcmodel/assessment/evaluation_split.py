"""The images of a stress test: the whole test set, and its split into images to adapt on and images to score on."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.assessment.sizes import Sizes
from rcmodel.data import (
    Hierarchy,
    ImageStore,
    LabeledImages,
    Replay,
    find_duplicate_groups,
    find_name,
    fold_name,
    sample_round_robin,
    split_held_out,
)
from rcmodel.data.class_names import format_name_list
from rcmodel.data.sources import Sample
from rcmodel.errors import InputError

MAX_SPLIT_BYTES = 2 << 30  # of the split's pixels, which stay on the device

StoreReader = Callable[[Sequence[Sample]], ImageStore]


@dataclass(frozen=True)
class EvaluationSet:
    """Every image that can be scored: it has a class of the model, and is not in the model's replay data.

    The order is random, so any prefix is a random sample. The pixels stay in `store`, on disk.
    """

    store: ImageStore
    indices: Tensor  # into `store`
    labels: Tensor
    groups: Tensor  # near-duplicates have the same id
    paths: list[str | None]
    digests: list[str]  # SHA-256 of the file, or of the pixels of an image in memory
    replay_image_count: int  # images left out because the model's replay data has them
    unused_image_count: int  # images beyond `Sizes.max_image_count`

    def __len__(self) -> int:
        return len(self.indices)

    def read_pixels(self, count: int) -> Tensor:
        return self.store[self.indices[:count]]

    def read_batches(self, count: int | None = None) -> Iterator[Tensor]:
        return self.store.batches(self.indices[:count])


@dataclass(frozen=True)
class EvaluationSplit:
    """Pixels are on the model's device and labels on the CPU. The labels index `hierarchy.classes`."""

    hierarchy: Hierarchy
    adapting: LabeledImages
    scoring: LabeledImages  # in round-robin order of class, so any prefix is balanced
    scoring_groups: Tensor  # near-duplicates have the same id
    unknown_classes: tuple[str, ...] = ()  # only the data has them, so they belong to no group of the hierarchy

    @property
    def available_class_mask(self) -> Tensor:
        """For each class, whether it has images both to adapt on and to score on."""
        counts = (part.labels.bincount(minlength=len(self.hierarchy.classes)) for part in (self.adapting, self.scoring))
        return torch.minimum(*counts) > 0


def load_images(
    samples: Sequence[Sample],
    known: Hierarchy,
    read_store: StoreReader,
    device: torch.device,
    sizes: Sizes,
    seed: int,
    replay: Replay | None = None,
) -> tuple[EvaluationSet, EvaluationSplit]:
    """Read a random sample of at most `sizes.max_image_count` images, and split it with near-duplicates on one side."""
    generator = torch.Generator().manual_seed(seed)
    hierarchy, class_indices = _extend_hierarchy([name for _, name in samples], known)
    order = torch.randperm(len(samples), generator=generator)[: sizes.max_image_count].tolist()
    selected = [samples[index] for index in order]
    store = read_store(selected)
    if not len(store):
        raise InputError("none of the images can be read")
    labels = torch.tensor([class_indices[name] for name in store.labels])
    groups = find_duplicate_groups(store, labels)

    pixel_digests = [hash_pixels(image) for batch in store.batches(torch.arange(len(store))) for image in batch]
    # The model adapts on its replay images, and was trained on most of them.
    replayed = (
        {hash_pixels(image) for part in (replay.memory, replay.diagnostic) for image in part[0]} if replay else ()
    )
    is_unseen = torch.tensor([digest not in replayed for digest in pixel_digests])
    indices = (is_unseen & (labels < len(known.classes))).nonzero()[:, 0]
    evaluation_set = EvaluationSet(
        store,
        indices,
        labels[indices],
        groups[indices],
        paths=[store.paths[index] for index in indices.tolist()],
        digests=[
            hash_file(path) if (path := store.paths[index]) else pixel_digests[index] for index in indices.tolist()
        ],
        replay_image_count=int((~is_unseen).sum()),
        unused_image_count=len(samples) - len(selected),
    )

    adapting, scoring = _split_indices(store, labels, is_unseen, sizes, generator)
    if len(labels[scoring][labels[scoring] < len(known.classes)].unique()) < 2:
        raise InputError(
            "too few images are left to score on; give at least 4 images each of two of the model's classes, "
            "and images that it was not trained on"
        )
    parts = [LabeledImages(store[part].to(device), labels[part]) for part in (adapting, scoring)]
    unknown_classes = tuple(hierarchy.classes[len(known.classes) :])
    return evaluation_set, EvaluationSplit(hierarchy, parts[0], parts[1], groups[scoring], unknown_classes)


def hash_pixels(image: Tensor) -> str:
    return hashlib.sha256(image.cpu().numpy().tobytes()).hexdigest()


def hash_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _split_indices(
    store: ImageStore, labels: Tensor, is_unseen: Tensor, sizes: Sizes, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the indices to adapt on and to score on. Scoring takes its share first, up to half of the images."""
    max_count = max(8, MAX_SPLIT_BYTES // (3 * store.size[0] * store.size[1]))
    # The reliability study scores each image once, so it may need more images than a scenario.
    scoring_count = min(max(sizes.scoring, 2 * sizes.attacked * sizes.intervals), max_count // 2)
    adapting, scoring = split_held_out(store, labels, min(0.5, scoring_count / len(store)), generator)
    scoring = scoring[is_unseen[scoring]]
    adapting_count = min(sizes.adapting, max_count - scoring_count)
    return (
        adapting[sample_round_robin(labels[adapting], adapting_count, generator)],
        scoring[sample_round_robin(labels[scoring], scoring_count, generator)] if len(scoring) else scoring,
    )


def _extend_hierarchy(names: list[str], known: Hierarchy) -> tuple[Hierarchy, dict[str, int]]:
    """Return `known` followed by the classes that only the data has, and the class index of each name."""
    matches = {name: find_name(name, known.classes) for name in sorted(set(names))}
    if all(index is None for index in matches.values()):
        raise InputError(
            f"the data has the classes {format_name_list(matches)}, and the model {format_name_list(known.classes)}; "
            "give images of the model's classes, under the same names"
        )
    unknown = {fold_name(name): name for name, index in matches.items() if index is None}.values()
    hierarchy = Hierarchy((*known.branches, *((name,) for name in unknown)))
    return hierarchy, dict(zip(matches, hierarchy.indices(list(matches)), strict=True))
