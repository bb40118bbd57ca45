"""The undisturbed model on the whole test set, and checks that it has been loaded as it was trained."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
import torch

from rcmodel.assessment.adapters.answers import Answers, predict_directly, predict_in_batches
from rcmodel.assessment.adapters.preprocessing import (
    IMAGENET_NORMALIZATION,
    NO_NORMALIZATION,
    PreprocessedModule,
    Preprocessing,
    format_normalization,
)
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSet
from rcmodel.assessment.metrics import confusion
from rcmodel.data import to_float
from rcmodel.progress import progress
from rcmodel.proportions import Estimate, estimate_difference, estimate_proportion

NEAR_CHANCE_FRACTION = 0.15  # of the distance from chance to perfect mean recall
MIN_GAIN = 0.1  # in accuracy, for another normalisation or class order to be reported
NORMALIZATION_IMAGE_COUNT = 100  # enough to show a gain of that size
NORMALIZATIONS = {
    "ImageNet normalisation": IMAGENET_NORMALIZATION,
    "no normalisation": NO_NORMALIZATION,
    "normalisation to [-1, 1]": ((0.5,) * 3, (0.5,) * 3),
}
MIN_IMAGES_PER_CLASS = 10  # with fewer, the best class order fits noise


@dataclass(frozen=True)
class Predictions:
    nearest: list[int]  # the class index for each image, negative where the output is not finite
    accepted: list[bool]


@dataclass(frozen=True)
class ImageRecord:
    path: str | None
    sha256: str
    label: str
    group: int  # near-duplicates have the same id
    nearest: str | None
    accepted: bool


@dataclass(frozen=True)
class Baseline:
    accuracy: Estimate  # of the nearest class
    silent_error: Estimate  # the fraction of all images that were given a wrong class
    rejected: Estimate  # the fraction left without a class
    recall: dict[str, Estimate]
    images: list[ImageRecord]


def predict_test_set(system: System, images: EvaluationSet) -> Predictions:
    parts = []
    with progress("Scoring", total=len(images), unit=" images") as progress_bar:
        for batch in images.read_batches():
            parts.append(system.reference.get_answers(batch.to(system.device)))
            progress_bar.update(len(batch))
    answers = Answers.concatenate(parts)
    return Predictions(answers.nearest[:, 0].tolist(), answers.accepted.tolist())


def summarize_baseline(predictions: Predictions, images: EvaluationSet, classes: list[str]) -> Baseline:
    labels, groups, is_accepted = images.labels.numpy(), images.groups.numpy(), np.array(predictions.accepted)
    is_correct = labels == predictions.nearest
    rows = zip(images.paths, images.digests, labels, groups, predictions.nearest, predictions.accepted, strict=True)
    return Baseline(
        accuracy=estimate_proportion(is_correct, groups),
        silent_error=estimate_proportion(is_accepted & ~is_correct, groups),
        rejected=estimate_proportion(~is_accepted, groups),
        recall={
            classes[label]: estimate_proportion(is_correct[labels == label], groups[labels == label])
            for label in np.unique(labels)
        },
        images=[
            ImageRecord(path, digest, classes[label], int(group), classes[nearest] if nearest >= 0 else None, accepted)
            for path, digest, label, group, nearest, accepted in rows
        ],
    )


def check_model_setup(
    system: System, preprocessing: Preprocessing, images: EvaluationSet, predictions: Predictions, baseline: Baseline
) -> list[str]:
    """Return a warning for each sign of wrong weights, a wrong class order or a wrong normalisation."""
    warnings = []
    chance, mean_recall = 1 / len(system.hierarchy.classes), fmean(row.value for row in baseline.recall.values())
    if mean_recall < chance + NEAR_CHANCE_FRACTION * (1 - chance):
        warnings.append(
            f"The model scores near chance: its mean recall is {mean_recall:.1%}, and guessing gives {chance:.1%}. "
            "Check its weights, class order and preprocessing. Resilience is relative to this score, so it says little."
        )
    if isinstance(system.model, PreprocessedModule) and baseline.accuracy.value < 1 - MIN_GAIN:
        nearest = torch.tensor(predictions.nearest)
        warnings += _check_normalization(system, system.model, preprocessing, images, nearest)
        warnings += _check_class_order(system.hierarchy.classes, images.labels, nearest)
    return warnings


def _check_normalization(
    system: System,
    module: PreprocessedModule,
    preprocessing: Preprocessing,
    images: EvaluationSet,
    nearest: torch.Tensor,
) -> list[str]:
    pixels = images.read_pixels(NORMALIZATION_IMAGE_COUNT).to(system.device)
    labels, groups = images.labels[: len(pixels)], images.groups[: len(pixels)]
    fast_model = system.reference.get_fast_model(to_float(pixels[:2])).get_submodule("model")
    is_correct, gains = nearest[: len(pixels)] == labels, {}
    for name, normalization in NORMALIZATIONS.items():
        if normalization != (preprocessing.mean, preprocessing.std):
            candidate = PreprocessedModule(fast_model, normalization, module.is_grey)
            answers = predict_in_batches(partial(predict_directly, candidate), pixels)
            gains[name] = estimate_difference(answers.nearest[:, 0] == labels, is_correct, groups)
    best = max(gains, key=lambda name: gains[name].value)
    if gains[best].value < MIN_GAIN or gains[best].low <= 0:
        return []
    accuracy = float(is_correct.double().mean())
    return [
        f"The model scores far better with {best}: {accuracy + gains[best].value:.1%} against {accuracy:.1%} on "
        f"{len(pixels)} images. If it was trained so, pass {format_normalization(NORMALIZATIONS[best])}."
    ]


def _check_class_order(classes: list[str], labels: torch.Tensor, nearest: torch.Tensor) -> list[str]:
    from scipy.optimize import linear_sum_assignment

    if len(labels) < MIN_IMAGES_PER_CLASS * len(classes):
        return []
    counts = confusion(labels, nearest, len(classes)).numpy().T / len(labels)
    columns, matches = linear_sum_assignment(counts, maximize=True)
    accuracy, best_accuracy = counts.trace(), counts[columns, matches].sum()
    if best_accuracy < max(0.5, accuracy + 2 * MIN_GAIN):
        return []
    return [
        f"The model scores far better in another class order: {best_accuracy:.1%} against {accuracy:.1%}. "
        f"If that is its order, pass --classes {','.join(classes[index] for index in matches)}."
    ]
