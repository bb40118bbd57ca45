"""Paired comparison of two models on the same samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcmodel.acceleration import fast_math
from rcmodel.attacks.gradient import perturb
from rcmodel.data import to_float
from rcmodel.model import Classifier
from rcmodel.runtime.samples import LabeledSample, Samples, count_labels, stack_labels, stack_pixels
from rcmodel.runtime.versions import FeatureExtractor

Z_THRESHOLD = 2.0
CLASS_WEIGHT_PRIOR_COUNT = 20  # a class with this many samples has half the weight of a very large one
ATTACK_STEP_COUNT, ATTACK_BATCH_SIZE = 4, 64

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Comparison:
    """Whether each sample is classified correctly by the old and the new model. Classes weigh about equally."""

    samples: Samples
    was_correct: Mask
    is_correct: Mask

    def select(self, predicate: Callable[[LabeledSample], bool]) -> "Comparison":
        return self._select_rows([row for row, sample in enumerate(self.samples) if predicate(sample)])

    def split_by_class(self) -> dict[str, "Comparison"]:
        rows = defaultdict(list)
        for row, sample in enumerate(self.samples):
            rows[sample.label].append(row)
        return {label: self._select_rows(indices) for label, indices in rows.items()}

    @property
    def before(self) -> float:
        return float(compute_class_weights(self.samples) @ self.was_correct)

    @property
    def after(self) -> float:
        return float(compute_class_weights(self.samples) @ self.is_correct)

    @property
    def gain(self) -> float:
        return self.after - self.before

    def is_worse(self, tolerance: float = 0.0, new_classes: Collection[str] = ()) -> bool:
        """Test whether the loss exceeds `tolerance`, as in McNemar's test. A new class adds one discordant pair."""
        weights, counts = compute_class_weights(self.samples), count_labels(self.samples)
        total = sum(count / (count + CLASS_WEIGHT_PRIOR_COUNT) for count in counts.values()) or 1
        variance = (weights[self.was_correct != self.is_correct] ** 2).sum()
        variance += sum((total * (counts[name] + CLASS_WEIGHT_PRIOR_COUNT)) ** -2 for name in new_classes)
        return self.gain < -tolerance - Z_THRESHOLD * math.sqrt(variance)

    def is_better(self) -> bool:
        """Test whether the gain is significant."""
        return Comparison(self.samples, self.is_correct, self.was_correct).is_worse()

    def __str__(self) -> str:
        return f"{self.before:.1%} to {self.after:.1%} on {len(self.samples):,} validation images"

    def _select_rows(self, rows: list[int]) -> "Comparison":
        return Comparison([self.samples[row] for row in rows], self.was_correct[rows], self.is_correct[rows])


def compute_class_weights(samples: Samples) -> NDArray[np.float64]:
    counts = count_labels(samples)
    weights = np.array([1 / (counts[sample.label] + CLASS_WEIGHT_PRIOR_COUNT) for sample in samples])
    return weights / weights.sum()


def compute_margins(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's logit for its entry of `classes`, minus its largest other logit."""
    return logits.gather(1, classes[:, None])[:, 0] - logits.scatter(1, classes[:, None], -torch.inf).amax(1)


@torch.no_grad()
def predict_classes(model: Classifier, extractor: FeatureExtractor, samples: Samples) -> list[str | None]:
    """Return the nearest class of each sample, or None if its logits are not finite."""
    classes, (logits, indices) = model.classes, model.head.classify(extractor(samples)).max(1)
    return [classes[i] if finite else None for i, finite in zip(indices.tolist(), logits.isfinite(), strict=True)]


def compute_correct_mask(model: Classifier, extractor: FeatureExtractor, samples: Samples) -> Mask:
    names = predict_classes(model, extractor, samples)
    return np.array([name == sample.label for name, sample in zip(names, samples, strict=True)], bool)


def compute_adversarial_features(model: Classifier, samples: Samples, epsilon: float) -> Tensor:
    """Return the features of `samples` after a short PGD attack on `model`."""
    generator, features = torch.Generator().manual_seed(0), []
    for start in range(0, len(samples), ATTACK_BATCH_SIZE):
        chunk = samples[start : start + ATTACK_BATCH_SIZE]
        images, labels = to_float(stack_pixels(chunk).to(model.device)), stack_labels(chunk, model)

        def compute_loss(points: Tensor, labels: Tensor = labels) -> Tensor:
            return torch.nn.functional.cross_entropy(model(points), labels, reduction="sum")

        with fast_math(model.device):
            images = perturb(compute_loss, images, epsilon, ATTACK_STEP_COUNT, generator)
            with torch.no_grad():
                features.append(model.encoder(images))
    return torch.cat(features)


@torch.no_grad()
def compute_robust_mask(model: Classifier, samples: Samples, epsilon: float) -> Mask:
    if not samples:
        return np.zeros(0, bool)
    with torch.enable_grad():
        features = compute_adversarial_features(model, samples, epsilon)
    return (model.head.classify(features).argmax(1) == stack_labels(samples, model)).cpu().numpy()
