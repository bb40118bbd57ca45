"""The result of an attack."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Outcome(IntEnum):
    """The model's response to an image. `REJECTED` occurs only for a `CanReject` model."""

    RIGHT = 0
    REJECTED = 1
    SILENTLY_WRONG = 2


@dataclass(frozen=True)
class AttackResult:
    """One row per image, on the input's device. Every field is measured on the caller's own model."""

    images: Tensor
    """The image with the most severe outcome, with the shape and dtype of the input."""
    outcomes: Tensor
    """The `Outcome` of each image, as int64."""
    predictions: Tensor
    """The class with the top logit, accepted or not; -1 where the logits are not finite."""
    queries: Tensor
    """The number of model queries per image, including the clean image and every verification."""

    @property
    def success(self) -> Tensor:
        """The mask of silently wrong answers, including images that were misclassified before the attack."""
        return self.outcomes == Outcome.SILENTLY_WRONG

    @property
    def accuracy(self) -> float:
        """The fraction of images that the model classifies correctly and accepts."""
        return self.shares["right"]

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of images that are `right`, `rejected` and `silently_wrong`."""
        return {outcome.name.lower(): (self.outcomes == outcome).double().mean().item() for outcome in Outcome}
