"""The entry point of all attacks: input validation, eval mode and batching. An attack supplies only its search."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import chain
from typing import TypedDict

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_fast_dtype, choose_gradient_batch_size
from rcmodel.attacks.batch_state import BatchState
from rcmodel.attacks.checks import Epsilon, Labels, check_images, validate_epsilon, validate_labels
from rcmodel.attacks.epsilon_ball import EpsilonBall
from rcmodel.attacks.result import AttackResult
from rcmodel.attacks.target_model import TargetModel
from rcmodel.errors import InputError, check_count
from rcmodel.eval_mode import evaluating


class AttackOptions(TypedDict, total=False):
    """The keyword arguments that every attack accepts."""

    seed: int | None
    """The same seed, input and machine give the same result. If None, each call uses a new random seed."""
    quantize: bool
    """Query and return only 8-bit images, so that saving as PNG preserves the result. False by default."""
    aim_accepted: bool
    """True by default. If False, a `CanReject` model is attacked and scored by its top logit only."""
    fast: bool
    """True by default. If False, the search never runs on an optimised copy of the model."""
    batch_size: int | None
    """The maximum number of images per forward pass."""
    repeats: int | None
    """For a randomised model: the number of queries that are averaged for each candidate. The search then uses its
    whole budget, and the outcome is that of one new query of its result. None, the default, is for any other model."""


@dataclass(frozen=True)
class Search:
    """An attack's algorithm. `pass_count`, the approximate passes per image, decides whether to copy the model."""

    run: Callable[[BatchState], None]
    pass_count: int


def run_attack(
    search: Search,
    module: nn.Module,
    images: Tensor,
    labels: Labels,
    epsilon: Epsilon,
    *,
    seed: int | None = None,
    quantize: bool = False,
    aim_accepted: bool = True,
    fast: bool = True,
    batch_size: int | None = None,
    repeats: int | None = None,
) -> AttackResult:
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module that returns logits, got {type(module).__name__}")
    check_images(images)
    device = next(chain(module.parameters(), module.buffers(), [images])).device
    if batch_size is None:
        batch_size = choose_gradient_batch_size(images.shape[2], images.shape[3], 128, 1) * (
            1 if device.type == "cpu" else 4
        )
    check_count("batch_size", batch_size)
    if repeats is not None:
        check_count("repeats", repeats)
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
    else:
        check_count("seed", seed, 0)
        generator.manual_seed(int(seed) % 2**64)

    with torch.inference_mode(False), torch.no_grad(), evaluating(module):
        images = images.detach()
        labels, epsilons = validate_labels(labels, len(images)), validate_epsilon(epsilon, len(images))
        result = AttackResult(torch.empty_like(images), *labels.new_empty(3, len(images), device=images.device))
        if not len(images):
            return result
        target_model = TargetModel(module, aim_accepted, int(labels.max()), repeats)
        if fast and repeats is None:  # a copy of a randomised model cannot be verified
            # bfloat16 has 8 significant bits, so it would round a smaller perturbation to zero.
            dtype = choose_fast_dtype(device) if epsilons.median() >= 2**-8 else torch.float32
            target_model.create_fast_copy(images[:2].to(device, copy=True), search.pass_count * len(images), dtype)
        for start in range(0, len(images), batch_size):
            rows = slice(start, start + batch_size)
            ball = EpsilonBall.from_images(images[rows].to(device, copy=True), epsilons[rows].to(device), quantize)
            state = BatchState(target_model, ball, labels[rows].to(device), generator, batch_size)
            search.run(state)
            batch_result = state.get_result(images.device)
            for field in fields(result):
                getattr(result, field.name)[rows] = getattr(batch_result, field.name)
    return result
