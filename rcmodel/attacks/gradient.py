"""White-box attacks under L-infinity: steps along the sign of the gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn

from rcmodel.attacks.attack_runner import AttackOptions, Search, run_attack
from rcmodel.attacks.batch_state import BatchState
from rcmodel.attacks.checks import Epsilon, Labels
from rcmodel.attacks.epsilon import DEFAULT_EPSILON
from rcmodel.attacks.result import AttackResult
from rcmodel.attacks.scoring import ScoreOptions
from rcmodel.errors import InputError, check_count

FINAL_SHARPNESS = 8.0


def fgsm(
    module: nn.Module,
    images: Tensor,
    labels: Labels,
    epsilon: Epsilon = DEFAULT_EPSILON,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """The fast gradient sign method: one step of ε from the clean image."""
    return run_attack(Search(_run_fgsm, pass_count=2), module, images, labels, epsilon, **options)


def pgd(
    module: nn.Module,
    images: Tensor,
    labels: Labels,
    epsilon: Epsilon = DEFAULT_EPSILON,
    *,
    steps: int = 10,
    restarts: int = 1,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """Projected gradient ascent: `restarts` runs of `steps` steps, each from a random point of the ε-ball.

    The first run is untargeted, and each later run targets the next most likely class.
    An image leaves the batch as soon as the attack on it succeeds.
    """
    check_count("steps", steps)
    check_count("restarts", restarts)
    if restarts > 1 and options.get("repeats") is not None:
        raise InputError(f"restarts must be 1 when repeats is set, got {restarts}; pass more steps instead")
    search = Search(partial(_run_pgd, steps=steps, restarts=restarts), pass_count=2 * steps * restarts)
    return run_attack(search, module, images, labels, epsilon, **options)


def perturb(
    loss: Callable[[Tensor], Tensor], images: Tensor, epsilon: float | Tensor, steps: int, generator: torch.Generator
) -> Tensor:
    """Return images that increase the scalar `loss`, for adversarial training. The input is not validated.

    Several steps are PGD. One step is N-FGSM (de Jorge et al., 2022): uniform noise of 2ε, then a step of ε that is
    not projected, so the result lies within 3ε. The model's mode and `.grad` are not changed.
    """
    images = images.detach()
    radius = torch.as_tensor(epsilon, dtype=images.dtype, device=images.device).reshape(-1, 1, 1, 1)
    max_distance = 3 * radius if steps == 1 else radius
    lower, upper = (images - max_distance).clamp_(min=0), (images + max_distance).clamp_(max=1)
    points = _sample_start(images, 2 * radius if steps == 1 else radius, generator).clamp_(lower, upper)
    for step_size in [1.0] if steps == 1 else _compute_step_sizes(steps):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(loss(points.requires_grad_()), points)
        points = _take_step(points.detach(), gradient, step_size * radius, lower, upper)
    return points


def _run_fgsm(state: BatchState) -> None:
    _ascend_gradient(state, state.get_active_rows(), state.ball.center.clamp(state.ball.lower, state.ball.upper), [1.0])


def _run_pgd(state: BatchState, steps: int, restarts: int) -> None:
    logits = state.query(state.get_active_rows(), state.ball.clean).logits
    wrong_classes = (
        logits.nan_to_num().scatter(1, state.labels[:, None], -torch.inf).argsort(1, descending=True)[:, :-1]
    )
    for restart in range(restarts):
        if not len(rows := state.get_active_rows()):
            return
        ball = state.ball[rows]
        start = _sample_start(ball.center, ball.epsilon, state.generator).clamp_(ball.lower, ball.upper)
        _ascend_gradient(
            state,
            rows,
            start,
            _compute_step_sizes(steps),
            wrong_classes[:, restart % wrong_classes.shape[1]] if restart else None,
        )


def _ascend_gradient(
    state: BatchState, rows: Tensor, points: Tensor, step_sizes: list[float], targets: Tensor | None = None
) -> None:
    ball = state.ball[rows]
    for step, step_size in enumerate(step_sizes):
        # The first half of the steps raises all wrong classes, and the second half the most likely one.
        score_options = ScoreOptions(
            1.0 if 2 * step < len(step_sizes) else FINAL_SHARPNESS, None if targets is None else targets[rows]
        )
        with torch.enable_grad():
            images = ball.round_points(points).detach().requires_grad_()
            total_score = state.query(rows, images, score_options=score_options).score.sum()
        active_indices = state.is_active(rows).nonzero()[:, 0]
        if not len(active_indices):
            return
        points = _take_step(
            points, _compute_gradient(total_score, images), step_size * ball.epsilon, ball.lower, ball.upper
        )
        if len(active_indices) < len(rows):
            rows, points, ball = rows[active_indices], points[active_indices], ball[active_indices]
    state.query(rows, ball.round_points(points), exact=True)


def _compute_gradient(total_score: Tensor, images: Tensor) -> Tensor:
    gradient = torch.autograd.grad(total_score, images, allow_unused=True)[0] if total_score.requires_grad else None
    if gradient is None:
        raise InputError("the model's output has no gradient with respect to its images; attack it with cma_es")
    return gradient


def _compute_step_sizes(steps: int) -> list[float]:
    """Return step sizes in units of ε: the ball's diameter first, then a cosine decay."""
    return [1 + math.cos(math.pi * step / steps) for step in range(steps)]


def _sample_start(images: Tensor, radius: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.empty(images.shape, dtype=images.dtype, device=generator.device).uniform_(-1, 1, generator=generator)
    return images.addcmul(noise.to(images.device), radius)


def _take_step(points: Tensor, gradient: Tensor, step_size: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return points.addcmul(gradient.nan_to_num().sign_(), step_size).clamp_(lower, upper)
