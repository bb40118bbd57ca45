"""The diagnostic loss: cross-entropy on fixed validation images, compared with its value on undamaged weights."""

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.faults.range_restriction import WeightRanges
from rcmodel.model import Classifier
from rcmodel.runtime.samples import Samples, select_balanced, stack_labels, stack_pixels
from rcmodel.runtime.versions import FeatureExtractor

SAMPLE_COUNT, RESAMPLE_COUNT = 128, 16
ACCURACY_TOLERANCE = 0.03  # the loss of accuracy up to which a level is trusted


class DiagnosticLoss:
    """An excess loss above `alpha`, the loss's bootstrap deviation, is a fault. Within `beta` it counts as repaired."""

    @torch.no_grad()
    def __init__(self, model: Classifier, extractor: FeatureExtractor, validation: Samples) -> None:
        self.samples = select_balanced(validation, SAMPLE_COUNT)
        self._labels = stack_labels(self.samples, model)
        self._ancestors = torch.stack([level.ancestors[self._labels] for level in model.head], 1)
        features = extractor(self.samples)
        losses = functional.cross_entropy(model.head.classify(features), self._labels, reduction="none").cpu()
        draws = torch.randint(len(losses), (RESAMPLE_COUNT, len(losses)), generator=torch.Generator().manual_seed(0))
        self._loss, self._accuracies = float(losses.mean()), self._compute_accuracies(model, features)
        self.alpha = max(float(losses[draws].mean(1).std()), 0.02 * self._loss)
        self.beta = self.alpha / 2
        self._ranges = WeightRanges(model)

    @torch.no_grad()
    def compute_excess(self, model: Classifier, extractor: FeatureExtractor) -> float:
        """Return the increase of the loss in an uncached forward pass, or inf if the loss is NaN."""
        logits = model.head.classify(extractor.encode(stack_pixels(self.samples)))
        return float(functional.cross_entropy(logits, self._labels).nan_to_num(torch.inf, torch.inf)) - self._loss

    def check_levels(self, model: Classifier, extractor: FeatureExtractor) -> list[bool]:
        """Return for each level of the hierarchy whether it has kept its accuracy."""
        accuracies = self._compute_accuracies(model, extractor.encode(stack_pixels(self.samples)))
        return (accuracies >= self._accuracies - ACCURACY_TOLERANCE).tolist()

    def find_lowest_trusted_level(self, model: Classifier, extractor: FeatureExtractor) -> int | None:
        """Return the lowest level with several groups from which every level has kept its accuracy."""
        passed = self.check_levels(model, extractor)
        return next((i for i in range(1, len(passed)) if len(model.head[i].radii) > 1 and all(passed[i:])), None)

    @torch.no_grad()
    def remove_outliers_(self, model: Classifier) -> None:
        """Replace the weights that are out of range, and restore the hierarchy's index tensors."""
        self._ranges.remove_outliers_(model)
        for level, nodes, ancestors in zip(model.head, model.hierarchy.nodes, model.hierarchy.ancestors, strict=True):
            level.ancestors.copy_(torch.tensor(ancestors))
            level.is_group.copy_(torch.tensor([node not in model.hierarchy.branches for node in nodes]))

    @torch.no_grad()
    def _compute_accuracies(self, model: Classifier, features: Tensor) -> Tensor:
        judgement = model.judge(features)
        return ((judgement.nearest == self._ancestors) & judgement.membership.isfinite()).float().mean(0)
