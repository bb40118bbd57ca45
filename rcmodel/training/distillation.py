"""Knowledge distillation. A teacher's logits constrain a replayed image much more than its label does."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

TEMPERATURE, WEIGHT, FEATURE_WEIGHT = 3.0, 2.0, 5.0


class DistillationTargets(NamedTuple):
    """A teacher's logits for a batch, with masks of the images and of the classes to distil."""

    logits: Tensor
    rows: Tensor
    columns: Tensor
    pooled: Tensor | None = None  # the teacher's pooled features, if those are distilled too


def compute_distillation_loss(logits: Tensor, pooled: Tensor, targets: DistillationTargets) -> Tensor:
    """Return the KL divergence of the softened logits (Hinton et al., 2015), plus the features' relative squared error.

    Rows outside `targets.rows` count as 0.
    """
    student, teacher = ((x[:, targets.columns] / TEMPERATURE).log_softmax(1) for x in (logits, targets.logits))
    divergence = functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    losses = WEIGHT * TEMPERATURE**2 * divergence
    if targets.pooled is not None and (variance := targets.pooled.var(0).mean()) > 0:
        losses = losses + FEATURE_WEIGHT * (pooled - targets.pooled).square().mean(1) / variance
    return (losses * targets.rows).mean()
