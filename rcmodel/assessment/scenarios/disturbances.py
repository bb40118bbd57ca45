"""Disturbances. Each changes a `StreamSimulator`, and returns a description of the change."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_noise

from rcmodel.assessment.scenarios.corruptions import blur_images
from rcmodel.assessment.scenarios.stream_simulator import ImageTransform, StreamSimulator
from rcmodel.assessment.sizes import format_epsilon
from rcmodel.attacks import ATTACKS
from rcmodel.data.class_names import format_name_list
from rcmodel.faults import FaultRate

GRADIENT_REPEAT_COUNT = 4  # draws of a randomised model that one gradient averages

Disturbance = Callable[[StreamSimulator], str]


@dataclass(frozen=True)
class BitFaults:
    """The paper's fault: one flipped bit in each of the fraction `rate` of the weight tensors."""

    rate: float

    def __call__(self, simulator: StreamSimulator) -> str:
        flip_count, tensor_count = simulator.adapter.inject_fault(FaultRate(self.rate), simulator.draw_seed())
        return f"One bit flipped in each of {flip_count} of the {tensor_count} tensors that inference reads."


@dataclass(frozen=True)
class Attack:
    """Every image, to adapt on or to score on, is attacked against the current model."""

    name: str
    epsilon: float | None = None  # None takes `Sizes.epsilon`

    def __call__(self, simulator: StreamSimulator) -> str:
        simulator.attacker = partial(self.attack_images, simulator)
        budget = "".join(f", with {count} {name}" for name, count in self._get_budget(simulator).items())
        epsilon = format_epsilon(self.epsilon or simulator.sizes.epsilon)
        return f"Each image attacked by {self.name.upper()} within {epsilon}{budget}."

    def attack_images(self, simulator: StreamSimulator, images: Tensor, labels: Tensor) -> Tensor:
        attack, epsilon = ATTACKS[self.name], self.epsilon or simulator.sizes.epsilon
        target = simulator.adapter.get_attack_target(images)
        options = {"seed": simulator.draw_seed(), "quantize": True, "fast": target is simulator.adapter.module}
        options |= self._get_budget(simulator)
        if simulator.adapter.is_randomized:  # averaging pays for gradients, but not within a fixed query budget
            options["repeats"] = 1 if self.name == "cma-es" else GRADIENT_REPEAT_COUNT
        return attack(target, images, labels, epsilon, **options).images

    def _get_budget(self, simulator: StreamSimulator) -> dict[str, int]:
        sizes = simulator.sizes
        return {"pgd": {"steps": sizes.steps}, "cma-es": {"queries": sizes.queries}}.get(self.name, {})


@dataclass(frozen=True)
class LabelExchange:
    """Two classes exchange labels. Without `pair`, they are drawn from one group, as in the paper."""

    pair: tuple[str, str] | None = None

    def __call__(self, simulator: StreamSimulator) -> str:
        hierarchy = simulator.split.hierarchy
        if self.pair:
            first, second = hierarchy.indices(self.pair)
        else:
            active = simulator.active_class_mask.nonzero()[:, 0]
            shuffled = active[torch.randperm(len(active), generator=simulator.generator)].tolist()
            member_counts = Counter(hierarchy.branches[index][:-1] for index in shuffled)
            group = next((group for group, count in member_counts.items() if count > 1), None)
            first, second, *_ = (index for index in shuffled if group in (None, hierarchy.branches[index][:-1]))
        simulator.label_mapping[[first, second]] = simulator.label_mapping[[second, first]]
        return f"The labels '{hierarchy.classes[first]}' and '{hierarchy.classes[second]}' were exchanged."


@dataclass(frozen=True)
class LabelNoise:
    """A `fraction` of the stream's labels is wrong. The true labels of the test images are unchanged."""

    fraction: float

    def __call__(self, simulator: StreamSimulator) -> str:
        simulator.label_noise = self.fraction
        return f"{self.fraction:.0%} of the stream's labels were wrong."


@dataclass(frozen=True)
class ImageShift:
    """Every image passes through `transform`."""

    transform: ImageTransform
    description: str

    def __call__(self, simulator: StreamSimulator) -> str:
        simulator.transform = self.transform
        return self.description


def add_new_classes(simulator: StreamSimulator) -> str:
    """Images of the classes that the adapter lacks start to occur."""
    available = simulator.split.available_class_mask
    new_indices = (available & ~simulator.active_class_mask).nonzero()[:, 0].tolist()
    simulator.active_class_mask = available
    new_classes = format_name_list(simulator.split.hierarchy.classes[index] for index in new_indices)
    return f"Images of {new_classes} started to arrive."


BLUR = ImageShift(
    lambda images: blur_images(images, max(0.8, min(images.shape[2:]) / 40)),
    "The images were blurred, with a sigma of 2.5% of their side and at least 0.8 pixels.",
)
NOISE = ImageShift(partial(gaussian_noise, sigma=0.08), "The images got Gaussian noise of 8% of their range.")
HAZE = ImageShift(lambda images: 0.3 + 0.4 * images, "The images kept 40% of their contrast.")
