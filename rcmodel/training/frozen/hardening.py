"""Adversarial fine-tuning of the transformer before it is frozen, as in FARE (Schlarmann et al., 2024).

It learns to give an attacked image the tokens that the pretrained weights give the clean one. It sees no label, so
the cross-fitted figures of the head still hold for new images.
"""

import copy
import math
from itertools import count, islice

import torch
from torch import Tensor

from rcmodel.acceleration import choose_gradient_batch_size
from rcmodel.data import ImageStore, to_float
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.progress import progress
from rcmodel.training.layerwise_learning_rates import compute_layerwise_scales
from rcmodel.training.losses import Objective
from rcmodel.training.plan import choose_dtype
from rcmodel.training.settings import TrainSettings
from rcmodel.training.step import Adversary, Step, compute_one_cycle_scale
from rcmodel.training.wiener_filter import smooth_first_layer_

EPOCH_COUNTS = {"cpu": 4, "cuda": 20}
BATCH_SIZE, LEARNING_RATE = 8, 1e-4
REFERENCE_COUNT = 32  # images for the first layer's filter and for the tokens' variances
FILTER_NOISE = 3.0  # the noise that the first layer is made to ignore, in units of epsilon


class _TokenObjective(Objective):
    """The "labels" are the teacher's tokens. The distance has one term for each part that a descriptor reads."""

    model: PatchEncoder

    def __init__(self, encoder: PatchEncoder, reference: Tensor) -> None:
        super().__init__(encoder, None)
        self._scales = [(part.var(0, correction=0).mean((1, 2)) + 1e-6).rsqrt() for part in _split_parts(reference)]

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        differences = self._standardize(self.model.extract_tokens(images) - labels)
        return torch.stack([part.square().mean() for part in differences]).mean()

    def attack_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Move each image towards another of the batch. The distance itself has no gradient at the clean image."""
        parts, directions = (
            self._standardize(t) for t in (self.model.extract_tokens(images), labels.roll(1, 0) - labels)
        )
        return torch.stack([(part * direction).mean() for part, direction in zip(parts, directions, strict=True)]).sum()

    def _standardize(self, tokens: Tensor) -> list[Tensor]:
        return [part * scale[:, None, None] for part, scale in zip(_split_parts(tokens), self._scales, strict=True)]


def _split_parts(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the class tokens, the mean patches and the patches, each [B, blocks, count, D]."""
    return tokens[:, :, :1], tokens[:, :, 1:].mean(2, keepdim=True), tokens[:, :, 1:]


@torch.no_grad()
def harden_encoder_(encoder: PatchEncoder, store: ImageStore, settings: TrainSettings) -> None:
    """Train the backbone of `encoder` against attacks of radius `settings.adversarial`, and freeze it again."""
    assert settings.adversarial is not None
    device, generator = encoder.mean.device, torch.Generator().manual_seed(settings.seed)
    batch_size = min(settings.batch_size or choose_gradient_batch_size(*encoder.input_size, BATCH_SIZE), len(store))
    step_count = (settings.epochs or EPOCH_COUNTS.get(device.type, EPOCH_COUNTS["cpu"])) * (len(store) // batch_size)
    teacher = copy.deepcopy(encoder)
    images = to_float(store[torch.randperm(len(store), generator=generator)[:REFERENCE_COUNT]].to(device))
    objective = _TokenObjective(encoder, torch.cat([teacher.extract_tokens(part) for part in images.split(batch_size)]))
    smooth_first_layer_(encoder, images, FILTER_NOISE * settings.adversarial, generator)
    encoder.backbone.requires_grad_(True)
    learning_rate = settings.learning_rate or LEARNING_RATE * math.sqrt(batch_size / BATCH_SIZE)
    step = Step(objective, learning_rate, 0, choose_dtype(settings, device), False, compute_layerwise_scales(encoder))
    adversary = Adversary(settings.adversarial, settings.adversarial_steps)
    epochs = (torch.randperm(len(store), generator=generator).split(batch_size) for _ in count())
    batches = islice((rows for epoch in epochs for rows in epoch if len(rows) == batch_size), step_count)
    for index, rows in enumerate(progress("Hardening", batches, total=step_count, unit=" steps")):
        images = to_float(store[rows].to(device))
        step(images, teacher.extract_tokens(images), compute_one_cycle_scale(index, step_count), adversary, generator)
    encoder.backbone.requires_grad_(False)
