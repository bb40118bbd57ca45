"""Refitting a trained head, or only its prototypes, by gradient descent on fixed features."""

import copy
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rckernels.head import squared_distance
from rckernels.head.module import create_hadamard_codes
from rcmodel.data import compute_balanced_weights
from rcmodel.model import Classifier, Head
from rcmodel.training.continual import reset_radii_
from rcmodel.training.distillation import DistillationTargets, compute_distillation_loss
from rcmodel.training.losses import LossSettings, Objective, compute_labeled_loss
from rcmodel.training.step import Step, compute_one_cycle_scale

STEP_COUNT, BATCH_SIZE = 120, 256
LEARNING_RATE = 0.4  # divided by the features' mean L1 norm, so that it suits any backbone
PROTOTYPE_STEP_COUNT, PROTOTYPE_LEARNING_RATE = 150, 0.05
SYNTHETIC_WEIGHT = 0.9  # of a class's synthesized features, relative to real ones
FEW_SHOT_COST = 0.011  # the accuracy that the other classes may lose to the classes with few samples
VERY_FEW_SHOT_COUNT, VERY_FEW_SHOT_MARGIN = 10, 2.0  # in samples, and in logits
PROTOTYPE_SHIFTS = [step / 40 for step in range(24, -41, -1)]


class _HeadObjective(Objective):
    model: Head

    def forward(self, features: Tensor, labels: Tensor, targets: DistillationTargets) -> Tensor:
        z = self.model(features)
        distillation = compute_distillation_loss(self.model.logits(z), features, targets)
        return compute_labeled_loss(self.model, z, labels, LossSettings()) + distillation

    def constrain_(self) -> None:
        self.model.clamp_radii_()


def train_head_(
    model: Classifier,
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    is_shifted: Tensor,
    generator: torch.Generator,
    changed: Collection[str],
    learned: Collection[str],
) -> None:
    """Train the head on rows drawn by `weights`, after moving the `learned` classes to unused codes.

    Outside the `changed` classes and the shifted rows it distills its old logits, which were fitted to more images.
    """
    teacher = copy.deepcopy(model.head).requires_grad_(False)
    is_unchanged = labels.new_tensor([name not in changed for name in model.classes]).bool()
    is_distilled = is_unchanged[labels] & ~is_shifted
    assign_unused_codes_(model.head[0].prototypes, model.hierarchy.indices(list(learned)))
    sums = features.new_zeros(len(model.classes), features.shape[1]).index_add(0, labels, features)
    residuals = features - (sums / labels.bincount(minlength=len(sums)).clamp_min(1)[:, None])[labels]
    rows = torch.multinomial(weights, STEP_COUNT * BATCH_SIZE, True, generator=generator)
    others = torch.randint(len(labels), rows.shape, generator=generator)
    reset_radii_(model)
    learning_rate = LEARNING_RATE / (float(features.abs().sum(1).mean()) + 1e-9)
    step = Step(_HeadObjective(model.head, None), learning_rate, 0, torch.float32)
    for index, (batch, other) in enumerate(zip(rows.split(BATCH_SIZE), others.split(BATCH_SIZE), strict=True)):
        inputs = features[batch] + residuals[other]  # another sample's residual augments a class with few samples
        targets = DistillationTargets(teacher.classify(inputs), is_distilled[batch], is_unchanged)
        step(inputs, labels[batch], compute_one_cycle_scale(index, STEP_COUNT), targets=targets)


@torch.no_grad()
def assign_unused_codes_(prototypes: Tensor, rows: Collection[int]) -> None:
    """Move each of the `rows` of `prototypes` to the nearest Hadamard row that no other prototype uses."""
    class_count, width = prototypes.shape
    codes = create_hadamard_codes(max(width, 2 * class_count), width).to(prototypes)
    distances = torch.cdist(prototypes, codes)
    distances[:, distances[sorted(set(range(class_count)).difference(rows))].argmin(1)] = torch.inf
    for row in sorted(rows):
        code = distances[row].argmin()
        prototypes[row], distances[:, code] = codes[code], torch.inf


def fit_prototypes(
    head: Head, prototypes: Tensor, rows: Sequence[int], z: Tensor, labels: Tensor, synthetic_count: int
) -> Tensor:
    """Return `prototypes` with its `rows` fitted by cross-entropy. The first rows of `z` are synthesized."""
    is_synthetic, indices = torch.arange(len(z), device=z.device) < synthetic_count, labels.new_tensor(rows)
    weights = compute_balanced_weights(2 * labels + is_synthetic).to(z) * torch.where(is_synthetic, SYNTHETIC_WEIGHT, 1)
    fitted = prototypes[indices].clone().requires_grad_()
    optimizer = torch.optim.Adam([fitted], PROTOTYPE_LEARNING_RATE)
    with torch.enable_grad():
        for _ in range(PROTOTYPE_STEP_COUNT):
            logits = head.logits_at(squared_distance(z, prototypes.index_copy(0, indices, fitted)) / z.shape[1])
            optimizer.zero_grad()
            (functional.cross_entropy(logits, labels, reduction="none") @ weights).backward()
            optimizer.step()
    return prototypes.index_copy(0, indices, fitted.detach())


@torch.no_grad()
def shift_prototypes_(model: Classifier, rows: Tensor, min_count: int, features: Tensor, labels: Tensor) -> None:
    """Shift the prototypes `rows` until they cost `FEW_SHOT_COST` on the other classes' held-out `features`.

    `min_count` images cover only part of their class, so a boundary fitted to them is usually too tight.
    """
    level, z = model.head[0], model.head(features)
    best_logits, nearest = model.head.logits(z).index_fill(1, rows, -torch.inf).max(1)
    initial, uncertainty = level.prototypes[rows], 3 / len(labels)
    # With few samples on both sides, only a margin on every sample supports the boundary.
    needs_margin = uncertainty > FEW_SHOT_COST and min_count < VERY_FEW_SHOT_COUNT
    needs_margin &= not model.encoder.config.frozen  # label smoothing keeps all of its logits below the margin
    margin, max_cost = (VERY_FEW_SHOT_MARGIN, 0.0) if needs_margin else (0.0, FEW_SHOT_COST + uncertainty)
    for shift in PROTOTYPE_SHIFTS:
        level.prototypes[rows] = initial.lerp(z.mean(0), shift)
        is_lost = (nearest == labels) & (model.head.logits(z)[:, rows].amax(1) > best_logits - margin)
        if is_lost.float().mean() <= (FEW_SHOT_COST - uncertainty if shift > 0 else max_cost):
            return


def predict_confident_labels(parts: Sequence[Tensor], features: Tensor, fraction: float) -> list[int | None]:
    """Assign `features` to `parts` by ridge regression. Only the surest `fraction` of each gets its index."""
    from sklearn.linear_model import Ridge

    inputs = torch.cat(list(parts)).double().cpu().numpy()
    targets = torch.eye(len(parts)).repeat_interleave(torch.tensor(list(map(len, parts))), 0).numpy()
    scores = Ridge(inputs.var(0).sum() + 1e-9).fit(inputs, targets).predict(features.double().cpu().numpy())
    top = torch.from_numpy(scores).topk(2)
    indices, margins = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
    thresholds = {index: margins[indices == index].quantile(1 - fraction) for index in set(indices.tolist())}
    return [i if margin >= thresholds[i] else None for i, margin in zip(indices.tolist(), margins, strict=True)]
