"""Single-bit fault campaigns on weights and activations, and on the guard."""

import copy
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rcmodel.assessment.adapters.model_adapters import get_weight_tensors
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSet
from rcmodel.assessment.sizes import Sizes
from rcmodel.data import to_float
from rcmodel.errors import InputError
from rcmodel.faults import BitFlips, Fault, Injector, WeightGuard, bit_fields, campaign

IMAGES_PER_FLIP = 4  # a flip changes nearly all answers or nearly none, so more images add little
FLIPS_PER_BATCH = 48  # then other images are used; each batch costs about four fault-free passes
MAX_BATCH_COUNT = 25
# The highest exponent bit causes nearly all harm, and a uniform sample has few of them. It gets this fraction of
# `Sizes.flips` in addition, as a stratum of its own.
EXPONENT_FLIP_FRACTION = 0.25


@dataclass
class FlipOutcomes:
    """For each flip, the fraction of its images with each outcome."""

    silent: list[float] = field(default_factory=list)  # a finite output whose top class changed
    detectable: list[float] = field(default_factory=list)  # an output that is not finite, or an exception
    layers: list[str] = field(default_factory=list)
    image_count: int = 0  # distinct images over all flips


@dataclass(frozen=True)
class Stratum:
    fraction: float  # of the memory's bits
    silent: list[float]
    detectable: list[float]
    weights: list[int]  # of each flip in the mean, where flips were not drawn in proportion to memory


@dataclass(frozen=True)
class MemoryCampaign:
    bit_count: int  # exposed to upsets at any time
    image_count: int
    strata: list[Stratum]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "MemoryCampaign":
        return cls(stored["bit_count"], stored["image_count"], [Stratum(**row) for row in stored["strata"]])


@dataclass(frozen=True)
class GuardCampaign:
    restored: list[bool]  # for each flip, whether one scan reported it and restored the original bits
    seconds: float | None  # the median duration of a scan with its repair
    error: str | None = None  # why the guard refused the model


def run_flips(
    model: nn.Module, images: EvaluationSet, fault: Fault, flip_count: int, seed: int, **options: Any
) -> FlipOutcomes:
    """Run `flip_count` trials of `fault` on `model`, spread over several batches. `options` go to `campaign`."""
    batch_count = min(MAX_BATCH_COUNT, max(1, flip_count // FLIPS_PER_BATCH))
    batches = to_float(images.read_pixels(batch_count * IMAGES_PER_FLIP)).split(IMAGES_PER_FLIP)
    outcomes = FlipOutcomes(image_count=sum(map(len, batches)))
    batch_seeds = np.random.default_rng(seed).integers(2**53, size=len(batches)).tolist()
    for index, (batch, batch_seed) in enumerate(zip(batches, batch_seeds, strict=True)):
        trial_count = len(range(index, flip_count, len(batches)))
        for trial in campaign(model, batch, fault, trials=trial_count, seed=batch_seed, **options).trials:
            outcomes.silent.append(trial.silently_wrong / len(batch))
            outcomes.detectable.append((trial.non_finite + trial.crashed) / len(batch))
            outcomes.layers.append(trial.layers[0])
    return outcomes


def run_weight_campaign(system: System, images: EvaluationSet, sizes: Sizes, seed: int) -> MemoryCampaign:
    """Flip one bit of the weights at a time."""
    model = copy.deepcopy(system.model)
    tensors = get_weight_tensors(model)
    bit_count = sum(8 * tensor.nbytes for tensor in tensors.values())
    strata = _run_strata(model, images, list(tensors.values()), sizes, seed, {}, include=list(tensors))
    return MemoryCampaign(bit_count, *strata)


def run_activation_campaign(system: System, images: EvaluationSet, sizes: Sizes, seed: int) -> MemoryCampaign | None:
    """Flip one bit in the output of a convolution or a linear layer. Return None if the model calls neither."""
    model = copy.deepcopy(system.model)
    outputs = _record_outputs(model, to_float(images.read_pixels(1)).to(system.device))
    if not outputs:
        return None
    output_bits = {name: 8 * output.nbytes for name, output in outputs.items()}
    strata = _run_strata(model, images, list(outputs.values()), sizes, seed, output_bits, outputs=list(outputs))
    return MemoryCampaign(2 * max(output_bits.values()), *strata)  # a layer's input and output exist together


def run_guard_campaign(system: System, sizes: Sizes, seed: int) -> GuardCampaign:
    """Flip one bit at a time, scan once, and compare the element with the original model's."""
    model, originals = copy.deepcopy(system.model), get_weight_tensors(system.model)
    try:
        guard = WeightGuard(model)
    except InputError as error:
        return GuardCampaign([], None, str(error))
    tensors = get_weight_tensors(model)
    injector, restored, durations = Injector(model, include=list(tensors)), [], []
    for flip_seed in np.random.default_rng(seed).integers(2**53, size=sizes.guard_flip_count).tolist():
        with injector.inject(BitFlips(1), flip_seed) as injection:
            (flip,) = injection
            start = time.perf_counter()
            report = guard.repair()
            durations.append(time.perf_counter() - start)
            actual, expected = (_read_bytes(source[flip.tensor], flip.element) for source in (tensors, originals))
            restored.append(bool(report.repaired) and actual == expected)
    return GuardCampaign(restored, median(durations))


def get_exponent_bits(dtype: torch.dtype) -> list[int]:
    """Return the positions in ascending order, or none for an integer type."""
    return [bit for bit, name in enumerate(bit_fields(dtype)) if name == "exponent"]


def _run_strata(
    model: nn.Module,
    images: EvaluationSet,
    tensors: list[Tensor],
    sizes: Sizes,
    seed: int,
    layer_weights: dict[str, int],
    **options: Any,
) -> tuple[int, list[Stratum]]:
    """Return the number of images used, and the strata of a campaign on the memory that `tensors` describe."""
    plans: list[tuple[float, list[int] | None, int]] = [(1.0, None, sizes.flips)]
    (dtype, *other_dtypes) = {tensor.dtype for tensor in tensors}
    if not other_dtypes and dtype.is_floating_point:
        width, highest_bit = 8 * dtype.itemsize, get_exponent_bits(dtype)[-1]
        plans = [
            (1 - 1 / width, [bit for bit in range(width) if bit != highest_bit], sizes.flips),
            (1 / width, [highest_bit], math.ceil(EXPONENT_FLIP_FRACTION * sizes.flips)),
        ]
    image_count, strata = 0, []
    for index, (fraction, bits, flip_count) in enumerate(plans):
        outcomes = run_flips(model, images, BitFlips(1), flip_count, 2 * seed + index, bits=bits, **options)
        weights = [layer_weights.get(layer, 1) for layer in outcomes.layers]
        strata.append(Stratum(fraction, outcomes.silent, outcomes.detectable, weights))
        image_count = max(image_count, outcomes.image_count)
    return image_count, strata


@torch.no_grad()
def _record_outputs(model: nn.Module, image: Tensor) -> dict[str, Tensor]:
    """Return, on the meta device, one image's output of each layer that owns a weight matrix or kernel."""
    outputs: dict[str, Tensor] = {}

    def record_output(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1:
            outputs[name] = output.to("meta")

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            is_leaf = next(layer.children(), None) is None
            if name and is_leaf and any(weight.ndim > 1 for weight in layer.parameters()):
                hooks.enter_context(layer.register_forward_hook(partial(record_output, name)))
        model(image)
    # The first layer shows the batch size, which an exported model may fix. Other lengths are not per image.
    batch_sizes = [len(output) for output in outputs.values()]
    return {name: output[0] for name, output in outputs.items() if len(output) == batch_sizes[0]}


def _read_bytes(tensor: Tensor, element: int) -> list[int]:
    index = tuple(map(int, np.unravel_index(element, tuple(tensor.shape))))
    return tensor.detach()[index].reshape(1).view(torch.uint8).tolist()
