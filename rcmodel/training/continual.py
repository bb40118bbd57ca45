"""Further training of a trained model, one batch at a time: with a teacher, unlabeled images or an adversary."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from rckernels.head.module import compute_plotkin_radius
from rcmodel.acceleration import choose_gradient_batch_size
from rcmodel.data import to_float
from rcmodel.inference.feature_cache import create_fast_encoder
from rcmodel.io.state_file import State
from rcmodel.model import Classifier
from rcmodel.model.description import pack_model
from rcmodel.training.augment import Augmentation
from rcmodel.training.distillation import DistillationTargets
from rcmodel.training.layerwise_learning_rates import compute_layerwise_scales, freeze_early_layers_
from rcmodel.training.losses import LossSettings
from rcmodel.training.semi_supervised import OUTSIDE, STRONG, WEAK, AdaptationObjective, UnlabeledWeights
from rcmodel.training.step import Adversary, Step

WARM_UP_STEP_COUNT, AVERAGED_STEP_COUNT = 4, 16
TEACHER_SPEEDUP = 3.0  # the factor on the learning rate and on the averaging length that distillation permits

UnlabeledSampler = Callable[[], list[list[Tensor]]]  # returns accepted and rejected uint8 images for one step


@dataclass(frozen=True)
class Recipe:
    has_teacher: bool = False  # distill the initial model
    hardens: bool = False  # attack half of each batch, train the first layers fastest, and distill features too
    frozen_fraction: float = 0.0  # of the backbone's weights, unless it trains on adversarial examples
    averages_weights: bool = True  # a running average converges without a learning rate schedule
    loss: LossSettings = field(default_factory=LossSettings)
    unlabeled: UnlabeledWeights = field(default_factory=UnlabeledWeights)
    epsilon: float | None = None  # of the adversarial examples to train on
    new_classes: Collection[str] = ()  # which the teacher does not know
    max_batch_size: int = 128
    learning_rate: float | None = None  # None selects it by backbone


class ContinualTrainer:
    """Trains `student` in place. Its result is `average`."""

    def __init__(self, student: Classifier, recipe: Recipe, generator: torch.Generator) -> None:
        self.student, self.recipe, self._generator = student, recipe, generator
        (student.head if student.encoder.config.frozen else student).requires_grad_()
        self.initial = copy.deepcopy(student)
        reset_radii_(student)
        self.average = copy.deepcopy(student) if recipe.averages_weights else student
        self.batch_size = choose_gradient_batch_size(*student.encoder.input_size, recipe.max_batch_size)
        self._speedup = TEACHER_SPEEDUP if recipe.has_teacher else 1.0
        objective = AdaptationObjective(student, recipe.loss, recipe.unlabeled)
        scales = compute_layerwise_scales(student) if recipe.hardens else None
        self.step = Step(objective, recipe.learning_rate or self._choose_learning_rate(), learning_rate_scales=scales)
        # Frozen after the optimizer is built, so that its stored state lists every parameter.
        self._frozen = freeze_early_layers_(student.encoder.backbone, 0 if recipe.epsilon else recipe.frozen_fraction)
        flips, color = student.augmentation["flips"], student.augmentation["colour"]
        self._weak, self._strong = Augmentation(flips), Augmentation(flips, 1 / 8, 0.3 if color else 0.0)
        self._labeled = Augmentation(flips, 1 / 8) if recipe.has_teacher else self._weak

    def run_step(
        self, number: int, pixels: Tensor, labels: Tensor, sample_unlabeled: UnlabeledSampler, is_few_shot: bool = False
    ) -> None:
        """Run the step `number`, counted from 1.

        If `is_few_shot`, the batches are nearly all replay, which a high learning rate would overfit.
        """
        recipe = self.recipe
        for layer in self.student.eval().modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.train(not is_few_shot and layer not in self._frozen)
        images = self._augment(self._labeled, pixels)
        targets, parts = self._compute_targets(images, labels), [(images, labels)]
        accepted, rejected = sample_unlabeled()
        views = (accepted, self._weak, WEAK), (accepted, self._strong, STRONG), (rejected, self._weak, OUTSIDE)
        for rows, augmentation, code in views:
            if rows:
                parts.append((self._augment(augmentation, torch.stack(rows)), labels.new_full((len(rows),), code)))
        adversary = Adversary(recipe.epsilon, rows=len(labels) // (1 + recipe.hardens)) if recipe.epsilon else None
        scale = min(1, number / WARM_UP_STEP_COUNT) / (self._speedup if is_few_shot else 1)
        images, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        self.step(images, labels, scale, adversary, self._generator, teacher_targets=targets)
        if recipe.averages_weights:
            weight = max(3 / (number + 2), 1 / AVERAGED_STEP_COUNT / self._speedup)
            _interpolate_weights_(self.average, self.student, weight)

    def create_model(self, fraction: float) -> Classifier:
        """Return the weights at `fraction` of the way from the initial ones to the running average."""
        model = copy.deepcopy(self.average).eval()
        if fraction < 1:
            _interpolate_weights_(model, self.initial, 1 - fraction)
        return model

    def state_dict(self) -> State:
        models = {"student": pack_model(self.student), "teacher": pack_model(self.initial)}
        return models | {"average": dict(self.average.state_dict()), "optimizer": self.step.get_moments()}

    def load_state_dict(self, state: State) -> None:
        student, teacher = state["student"], state["teacher"] or state["student"]
        pairs = (self.student, student["tensors"]), (self.average, state["average"]), (self.initial, teacher["tensors"])
        for model, tensors in pairs:
            # The other tensors are recomputed by calibration.
            model.load_state_dict({k: t for k, t in tensors.items() if k.startswith(("encoder.", "head."))}, False)
            model.adversarial = student["config"]["adversarial"]
        self.step.load_moments(state["optimizer"])

    @cached_property
    def _teacher_encoder(self) -> nn.Module:
        return create_fast_encoder(self.initial.encoder)

    def _augment(self, augmentation: Augmentation, pixels: Tensor) -> Tensor:
        return augmentation(to_float(pixels.to(self.student.device)), self._generator)

    def _choose_learning_rate(self) -> float:
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.student.modules())
        default = 1e-3 if self.student.encoder.config.backbone == "tiny" else 1e-4 if has_batch_norm else 3e-5
        return default * (self._speedup * math.sqrt(self.batch_size / 128) if self.recipe.has_teacher else 1)

    @torch.no_grad()
    def _compute_targets(self, images: Tensor, labels: Tensor) -> DistillationTargets | None:
        if not self.recipe.has_teacher:
            return None
        logits = self.initial.head.classify(features := self._teacher_encoder(images))
        is_known = labels.new_tensor([name not in self.recipe.new_classes for name in self.student.classes]).bool()
        if self.recipe.hardens:  # the stream fools the teacher, so it is trusted only where it is correct
            return DistillationTargets(logits, logits.argmax(1) == labels, is_known, features)
        return DistillationTargets(logits, is_known[labels], is_known)


@torch.no_grad()
def reset_radii_(model: Classifier) -> None:
    """Reset calibrated radii, which are too small to train with, to the Plotkin bound. Learned radii are kept."""
    for level in model.head if model.rejection is not None else ():
        level.radii.fill_(compute_plotkin_radius(len(level.radii)))


@torch.no_grad()
def _interpolate_weights_(model: Classifier, target: Classifier, weight: float) -> None:
    """Interpolate the encoder and the head in place, including the batch-norm statistics."""
    for own, other in ((model.encoder, target.encoder), (model.head, target.head)):
        pairs = zip(own.state_dict().values(), other.state_dict().values(), strict=True)
        starts, ends = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
        torch._foreach_lerp_(starts, ends, weight)
