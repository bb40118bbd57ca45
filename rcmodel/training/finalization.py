"""The last stage of either recipe: thresholds, the error bound, the expected figures and the replay images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.data import LabeledImages, Replay, sample_round_robin
from rcmodel.errors import InputError
from rcmodel.model import Classifier
from rcmodel.model.rejection import DEFAULT_REJECTION
from rcmodel.progress import log
from rcmodel.training.calibration import ImageScores, bound_error_, fit_scores_, set_thresholds_
from rcmodel.training.error_bound import check_image_count
from rcmodel.training.performance_estimation import estimate_performance
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import LabeledStore, TrainingData

MAX_DEFAULT_REJECTION = 0.1
REPLAY_PER_CLASS = 100
DIAGNOSTIC_IMAGE_COUNTS = {"default": 1000, "paper": 128}
REPLAY_BYTES = 128 << 20  # for the training images, and as much again for the diagnostic images


@dataclass(frozen=True)
class Subset:
    data: LabeledStore
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> Tensor:
        return self.data.labels[self.indices]

    def sample(self, max_count: int, generator: torch.Generator) -> "Subset":
        """Return at most `max_count` of the images, with the classes as equally represented as possible."""
        return Subset(self.data, self.indices[sample_round_robin(self.labels, max_count, generator)])

    def load_images(self) -> LabeledImages:
        return LabeledImages(self.data.store[self.indices].contiguous(), self.labels)


@dataclass(frozen=True)
class ScoredSubset:
    """Scores of `images` from a model that was not trained on them, unless `method` is None."""

    images: Subset
    scores: ImageScores
    method: str | None


def get_validation_subset(data: TrainingData) -> Subset | None:
    return None if data.validation is None else Subset(data.validation, torch.arange(len(data.validation.labels)))


def check_max_error(settings: TrainSettings, data: TrainingData, image_count: int, kind: str) -> None:
    """Refuse a `max_error` that the validation images, or else `image_count` images of `kind`, cannot show."""
    if settings.max_error is None:
        return
    if len(data.hierarchy.classes) == 1:
        raise InputError(
            "max_error needs at least 2 classes: good parts alone cannot show how many defects would be accepted"
        )
    if data.validation is not None:
        image_count, kind = len(data.validation.labels), "validation"
    check_image_count(settings.max_error, image_count, kind)


def finalize_(model: Classifier, fitting: ScoredSubset, testing: ScoredSubset, settings: TrainSettings) -> None:
    """Fit the familiarity scale and the probability on `fitting`; set thresholds and estimate figures on `testing`."""
    if not all(part.scores.logits.isfinite().all() for part in (fitting, testing)):
        raise InputError("training diverged: the logits are not finite; try a lower --learning-rate")
    if testing.method is None:
        log.warning(
            "No class has enough images to hold some out, so the thresholds are fitted to training images and will "
            "reject too much."
        )
    fit_scores_(model, fitting.scores, fitting.images.labels if fitting.method else None)
    set_thresholds_(model, testing.scores, _choose_rejection_rate(model, fitting, settings))
    images = testing.images
    groups = images.data.groups[images.indices]
    if settings.max_error is not None:
        bound_error_(model, testing.scores, images.labels, groups, settings.max_error)
    if testing.method is not None:
        names = images.data.get_names(images.indices)
        model.expected = estimate_performance(model, testing.scores, images.labels, groups, names, testing.method)


def choose_replay(
    model: Classifier, training: Subset, held_out: Subset, generator: torch.Generator
) -> tuple[Subset, Subset]:
    """Set `model.replay`, and return the subsets that its two parts hold."""
    class_count, (height, width) = len(model.classes), training.data.store.size
    max_count = max(class_count, REPLAY_BYTES // (3 * height * width))
    memory = training.sample(min(REPLAY_PER_CLASS * class_count, max_count), generator)
    diagnostic = held_out.sample(min(max(DIAGNOSTIC_IMAGE_COUNTS[model.preset], class_count), max_count), generator)
    model.replay = Replay(memory.load_images(), diagnostic.load_images())
    return memory, diagnostic


def _choose_rejection_rate(model: Classifier, scored: ScoredSubset, settings: TrainSettings) -> float | None:
    if settings.preset == "paper":  # it keeps the learned radii
        return None
    if settings.rejection is not None:
        return settings.rejection
    if not model.encoder.config.frozen or settings.max_error is not None:
        return DEFAULT_REJECTION
    # Rejecting fewer images than are misclassified would certainly leave errors silent.
    error_rate = float((scored.scores.nearest[:, 0] != scored.images.labels).double().mean())
    return round(min(max(error_rate, DEFAULT_REJECTION), MAX_DEFAULT_REJECTION), 2)
