"""Objectives: modules that turn a batch and its labels into the loss that the training step descends."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rckernels.head import IGNORE_INDEX, LossWeights
from rcmodel.model import Classifier, Head


@dataclass(frozen=True)
class LossSettings:
    weights: LossWeights = field(default_factory=LossWeights)
    straight_through: bool = True
    label_smoothing: float = 0.0
    group_weight: float = 0.1  # of each level of groups, against 1 for the classes
    warm_up: float = 0.0  # the fraction of training without eq 6, and eq 21, which alone would close the radii


# The paper's eq 31. From a random head it collapses unless eq 20 comes first, and unless the levels have weights, which
# the paper leaves open: that term is about K times as large for two groups as for K classes.
PAPER_LOSS = LossSettings(
    LossWeights(1.0, 1.0, 0.001, 0.001, 0.0), straight_through=False, group_weight=0.02, warm_up=0.25
)


def compute_labeled_loss(head: Head, z: Tensor, labels: Tensor, settings: LossSettings, group: Any = None) -> Tensor:
    """Eq 31, as a weighted mean over the levels. Rows labeled `IGNORE_INDEX` add nothing."""
    total, weights = z.new_zeros(()), 0.0
    for index, level in enumerate(head):
        if index and len(level.radii) == 1:
            continue
        target = torch.where(labels < 0, labels, level.ancestors[labels.clamp_min(0)]) if index else labels
        loss = level.compute_loss(
            z,
            target,
            weights=settings.weights,
            label_smoothing=settings.label_smoothing,
            straight_through=settings.straight_through,
            group=group,
        )
        weight = settings.group_weight if index else 1.0
        total, weights = total + weight * loss, weights + weight
    return total / weights


class Objective(nn.Module):
    """`forward(images, labels)` gives the loss of `model`, whose `head` learns faster than the rest."""

    def __init__(self, model: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        self.head_parameters = set() if head is None else set(head.parameters())

    def attack_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss that an adversary maximises."""
        return functional.cross_entropy(self.model(images).float(), labels, ignore_index=IGNORE_INDEX, reduction="sum")

    def advance(self, fraction: float) -> None:
        """Set the completed `fraction` of a first training."""

    def get_phase(self) -> Hashable:
        """Return a value that changes whenever `advance` changes the loss."""
        return None

    def constrain_(self) -> None:
        """Bring parameters back within their bounds after an update."""


class PrototypeObjective(Objective):
    """`group` is the process group over which the counts of eq 12-15 are added."""

    model: Classifier

    def __init__(self, model: Classifier, settings: LossSettings, group: Any = None) -> None:
        super().__init__(model, model.head)
        self.settings = self._full = settings
        self.group = group

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        z = self.model.head(self.model.encoder(images))
        return compute_labeled_loss(self.model.head, z, labels, self.settings, self.group)

    def advance(self, fraction: float) -> None:
        early = replace(self._full, weights=self._full.weights._replace(information=0.0, separation=0.0))
        self.settings = early if fraction < self._full.warm_up else self._full

    def get_phase(self) -> Hashable:
        return self.settings

    def constrain_(self) -> None:
        self.model.head.clamp_radii_()


class SoftmaxObjective(Objective):
    """Plain cross-entropy, for any module that gives logits."""

    def __init__(self, model: nn.Module, head: nn.Module | None = None, label_smoothing: float = 0.0) -> None:
        super().__init__(model, head)
        self.label_smoothing = label_smoothing

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.model(images).float()
        return functional.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, label_smoothing=self.label_smoothing)
