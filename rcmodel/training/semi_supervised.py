"""Learning from unlabeled images: eq 24-28, and eq 32 as an objective for the training step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rckernels.head import membership, squared_distance
from rcmodel.errors import InputError
from rcmodel.model import Classifier, Prototypes
from rcmodel.training.distillation import DistillationTargets, compute_distillation_loss
from rcmodel.training.losses import LossSettings, PrototypeObjective, compute_labeled_loss

# Sentinel labels. The n-th WEAK row and the n-th STRONG row are views of one image that lies in a container.
WEAK, STRONG, OUTSIDE = -2, -3, -4


@dataclass(frozen=True)
class UnlabeledWeights:
    """The coefficients of eq 32, which default to the paper's."""

    outside: float = 0.1  # eq 27
    inside: float = 0.1  # eq 24
    features: float = 0.01  # eq 28
    pseudo: float = 0.09  # γ: this fraction of the images inside a container, the most confident, gets pseudo-labels

    def __post_init__(self) -> None:
        if not (all(0 <= weight < math.inf for weight in vars(self).values()) and self.pseudo <= 1):
            raise InputError(f"each weight must be finite and >= 0, and pseudo must be <= 1, got {self}")


def compute_log_probabilities(z: Tensor, level: Prototypes) -> Tensor:
    """The logarithm of eq 25."""
    return membership(z, level.prototypes, level.radii).log_softmax(1)


def compute_soft_labels(z: Tensor, level: Prototypes) -> Tensor:
    """Eq 26."""
    return (-squared_distance(z, level.prototypes)).softmax(1)


def compute_output_consistency(weak: Tensor, strong: Tensor, level: Prototypes) -> Tensor:
    """Eq 24. The weaker view is the target, and gets no gradient."""
    target = compute_log_probabilities(weak, level).exp().detach()
    return -(target * compute_log_probabilities(strong, level)).sum(1).mean()


def compute_soft_label_loss(z: Tensor, level: Prototypes) -> Tensor:
    """Eq 27. The soft labels are the target, and get no gradient."""
    return -(compute_soft_labels(z, level).detach() * compute_log_probabilities(z, level)).sum(1).mean()


def compute_feature_consistency(weak: Tensor, strong: Tensor) -> Tensor:
    """Eq 28."""
    return (weak - strong).square().sum(1).mean()


@torch.no_grad()
def choose_pseudo_labels(z: Tensor, level: Prototypes, fraction: float) -> tuple[Tensor, Tensor]:
    """Return the `fraction` of the rows with the highest maximum of eq 25, and the class of each."""
    confidence, classes = compute_log_probabilities(z, level).max(1)
    rows = confidence.topk(math.ceil(fraction * len(z))).indices
    return rows, classes[rows]


class AdaptationObjective(PrototypeObjective):
    """Eq 32, on a batch in which `WEAK`, `STRONG` or `OUTSIDE` stands for the label of each unlabeled row."""

    def __init__(self, model: Classifier, settings: LossSettings, weights: UnlabeledWeights) -> None:
        super().__init__(model, settings)
        self.weights = weights

    def forward(self, images: Tensor, labels: Tensor, teacher_targets: DistillationTargets | None = None) -> Tensor:
        """`teacher_targets` holds the distillation targets of the labeled rows."""
        head, weights = self.model.head, self.weights
        z = head(pooled := self.model.encoder(images))
        is_labeled, weak, strong, outside = labels >= 0, *(z[labels == kind] for kind in (WEAK, STRONG, OUTSIDE))
        rows, pseudo_classes = (
            choose_pseudo_labels(weak, head[0], weights.pseudo) if len(weak) else (labels[:0], labels[:0])
        )
        loss = compute_labeled_loss(
            head,
            torch.cat([z[is_labeled], strong[rows]]),
            torch.cat([labels[is_labeled], pseudo_classes]),
            self.settings,
        )
        if teacher_targets is not None:
            loss = loss + compute_distillation_loss(head.logits(z[is_labeled]), pooled[is_labeled], teacher_targets)
        levels = [level for level in head if len(level.radii) > 1]
        if len(weak):
            loss = loss + weights.features * compute_feature_consistency(weak, strong)
        for level in levels:
            if len(weak):
                loss = loss + weights.inside / len(levels) * compute_output_consistency(weak, strong, level)
            if len(outside):
                loss = loss + weights.outside / len(levels) * compute_soft_label_loss(outside, level)
        return loss
