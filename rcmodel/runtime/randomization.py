"""Randomized inference, which hides from a query attack whether its last change helped (Qin et al., 2021).

Training has made the model invariant to translations and flips on average, but not for each image. On CIFAR-10 they
vary the logit margin six times as much as the Gaussian noise does, at no higher cost in accuracy.
"""

import torch
from torch import Tensor, nn

from rcmodel.model import Classifier
from rcmodel.training import Augmentation

MAX_TRANSLATION, NOISE_DEVIATION = 1 / 32, 0.01  # of a side; of the pixel range


def randomize_images(images: Tensor, model: Classifier) -> Tensor:
    """Transform float `images` differentiably. It draws from torch's global generator, whose seed is not stored."""
    images = Augmentation(model.augmentation["flips"], MAX_TRANSLATION)(images, torch.default_generator)
    return (images + NOISE_DEVIATION * torch.randn_like(images)).clamp(0, 1)


class RandomizedClassifier(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, images: Tensor) -> Tensor:
        return self.model(randomize_images(images, self.model))

    def forward_with_acceptance(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.forward_with_acceptance(randomize_images(images, self.model))
