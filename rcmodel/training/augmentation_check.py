"""Whether an augmentation preserves the class, tested on held-out folds before training.

A ridge classifier is fitted to unaugmented images. If it classifies augmented copies of held-out images worse than
the images themselves, the classes depend on what the augmentation changes. Its features are random convolutions:
a pretrained backbone has learned to ignore flips and colour changes, and would hide the dependence.
"""

import math
from collections.abc import Callable

import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from rcmodel.data import resize, sample_round_robin, to_float
from rcmodel.training.augment import Augmentation
from rcmodel.training.folds import NO_FOLD, assign_folds
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import LabeledStore

COLOUR_CHANGE = 0.2  # the largest relative change of brightness, contrast and saturation in training
IMAGES_PER_CLASS, MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 30, 600, 3000
MAX_SIDE, FILTER_COUNT, FILTER_SIZE, GRID_SIDE = 48, 48, 5, 3
FOLD_COUNT = 3
RIDGE = 0.1  # relative to the kernel's mean diagonal
SIGNIFICANCE = 0.01
# The tolerated fall in a class's recall. Any colour change is a distribution shift, and costs a little.
TOLERANCES = {"flips": 0.0, "colour": 0.1}


def choose_augmentations(data: LabeledStore, settings: TrainSettings) -> dict[str, bool]:
    """Return `settings.flips` and `settings.colour` by name, with None replaced by whether the test finds no harm."""
    store, labels, groups = data.store, data.labels, data.groups
    requested = {"flips": settings.flips, "colour": settings.colour}
    chosen = {name: bool(value) for name, value in requested.items()}
    class_count = int(labels.max()) + 1
    if class_count == 1 or None not in requested.values():
        return chosen
    generator = torch.Generator().manual_seed(settings.seed)
    sample_count = min(max(MIN_IMAGE_COUNT, IMAGES_PER_CLASS * class_count), MAX_IMAGE_COUNT)
    indices = sample_round_robin(labels, sample_count, generator).sort().values
    labels = labels[indices].unique(return_inverse=True)[1]
    folds = assign_folds(labels, groups[indices], torch.arange(len(indices)), FOLD_COUNT)
    size = min(store.size[0], MAX_SIDE), min(store.size[1], MAX_SIDE)
    images = torch.cat([resize(to_float(batch), size) for batch in store.batches(indices)])
    filters = torch.randn(FILTER_COUNT, 3, FILTER_SIZE, FILTER_SIZE, generator=generator)
    features = _extract_features(images, filters)
    classify = _fit_folds(features, labels, folds)
    is_scored = folds != NO_FOLD
    is_correct = (classify(features) == labels)[is_scored]
    # A classifier at chance level can show neither harm nor its absence.
    chance = 1 / len(labels.unique())
    is_informative = special.bdtrc(int(is_correct.sum()) - 1, len(is_correct), chance) < SIGNIFICANCE

    transforms = {
        "flips": lambda: images.flip(3),
        "colour": lambda: Augmentation(flips=False, shift=0, colour=COLOUR_CHANGE)(images, generator),
    }
    for name in (name for name, value in requested.items() if value is None):
        stays_correct = (classify(_extract_features(transforms[name](), filters)) == labels)[is_scored]
        losses = is_correct.float() - stays_correct.float()
        chosen[name] = bool(is_informative) and not _shows_harm(losses, labels[is_scored], TOLERANCES[name])
    return chosen


def _extract_features(images: Tensor, filters: Tensor) -> Tensor:
    responses = (functional.conv2d(chunk - 0.5, filters, padding="same").relu() for chunk in images.split(128))
    return torch.cat([functional.adaptive_avg_pool2d(response, GRID_SIDE).flatten(1) for response in responses])


def _fit_folds(features: Tensor, labels: Tensor, folds: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that classifies row `i` of its input with a ridge classifier fitted without fold `folds[i]`."""
    mean, scale = features.mean(0), features.std(0, correction=0) + 1e-6
    standardized = (features - mean) / scale
    targets = functional.one_hot(labels).float()
    targets = targets / targets.sum(0) - 1 / len(labels)
    weights = {}
    for fold in folds[folds != NO_FOLD].unique().tolist():
        training = standardized[folds != fold]
        kernel = training @ training.T
        kernel.diagonal().add_(RIDGE * features.shape[1])
        weights[fold] = training.T @ torch.linalg.solve(kernel, targets[folds != fold])

    def classify(queries: Tensor) -> Tensor:
        predicted = torch.full_like(labels, -1)
        for fold, fold_weights in weights.items():
            predicted[folds == fold] = ((queries[folds == fold] - mean) / scale @ fold_weights).argmax(1)
        return predicted

    return classify


def _shows_harm(losses: Tensor, labels: Tensor, tolerance: float) -> bool:
    """Return whether the mean of `losses`, each -1, 0 or 1, exceeds `tolerance` overall or in any class."""
    subsets = [losses, *(losses[labels == label] for label in labels.unique())]
    critical_value = -special.ndtri(SIGNIFICANCE / len(subsets))
    # McNemar's statistic: the variance of the sum is the number of discordant pairs.
    return any(
        float(subset.sum()) - tolerance * len(subset) > critical_value * math.sqrt(subset.abs().sum())
        for subset in subsets
    )
