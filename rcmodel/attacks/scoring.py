"""Conversion of a model's outputs to the severity of each outcome, and to the score that an attack maximises."""

from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rcmodel.attacks.result import Outcome

# Acceptance is of order 1. With this scale it dominates the gradient while negative, and saturates once positive.
ACCEPTANCE_SCALE = 32.0


@runtime_checkable
class CanReject(Protocol):
    """A model that may refuse to answer."""

    def forward_with_acceptance(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits and acceptance, both `[B, K]` and differentiable.

        `acceptance[b, k] >= 0` means that class k would be accepted if it had the top logit. It is of order 1.
        """


class Severity(IntEnum):
    """Outcomes in increasing order of preference for an attack."""

    NONE = 0
    RIGHT_BUT_REJECTED = 1
    WRONG_BUT_REJECTED = 2
    SILENTLY_WRONG = 3


OUTCOMES_BY_SEVERITY = (Outcome.RIGHT, Outcome.REJECTED, Outcome.REJECTED, Outcome.SILENTLY_WRONG)


class ScoredBatch(NamedTuple):
    severity: Tensor
    prediction: Tensor
    score: Tensor
    """Differentiable, and higher when closer to a silently wrong answer."""
    logits: Tensor


class ScoreOptions(NamedTuple):
    """The weighting of the wrong classes in the score."""

    sharpness: float = 1.0
    """The inverse temperature of the log-sum-exp over the wrong classes."""
    target: Tensor | None = None
    """One target class per image, or None for all wrong classes."""


UNTARGETED = ScoreOptions()


def score_outputs(
    logits: Tensor, acceptance: Tensor | None, labels: Tensor, score_options: ScoreOptions = UNTARGETED
) -> ScoredBatch:
    """Return the severity, prediction and score of each image.

    While the top class is right, the score is the log-odds of a wrong one. Its gradient has the direction of
    cross-entropy's, but does not vanish on a confident model. Once the top class is wrong, the score of a model
    that can reject rises with the probability of an answer that is both wrong and accepted.
    """
    logits = logits.double()
    classes = torch.arange(logits.shape[1], device=logits.device)
    is_ignored = (
        classes == labels[:, None] if score_options.target is None else classes != score_options.target[:, None]
    )
    is_finite = logits.isfinite().all(1)
    predictions = logits.argmax(1)
    is_wrong = (predictions != labels) | ~is_finite
    wrong_class_margins = (logits - logits.gather(1, labels[:, None])).masked_fill(is_ignored, -torch.inf)
    score = (wrong_class_margins * score_options.sharpness).logsumexp(1) / score_options.sharpness
    if acceptance is None:
        severity = is_wrong * Severity.SILENTLY_WRONG
    else:
        predicted_acceptance = acceptance.gather(1, predictions[:, None])[:, 0]
        is_accepted = is_finite & predicted_acceptance.isfinite() & (predicted_acceptance >= 0)
        severity = torch.where(is_wrong, Severity.WRONG_BUT_REJECTED + is_accepted.long(), (~is_accepted).long())
        finite_acceptance = acceptance.double().nan_to_num(-1e6, -1e6, -1e6)
        joint_log_probability = logits.log_softmax(1) + logsigmoid(ACCEPTANCE_SCALE * finite_acceptance)
        error_log_probability = joint_log_probability.masked_fill(is_ignored, -torch.inf).logsumexp(1)
        # The offset K exceeds every score of a correct answer, which is less than log K.
        score = torch.where(is_wrong, logits.shape[1] + 1 / (1 - error_log_probability), score)
    return ScoredBatch(severity, predictions.where(is_finite, -1), score.where(is_finite, -torch.inf), logits)
