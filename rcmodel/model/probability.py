"""The calibrated probability that the nearest class is the true class."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

NO_LIMIT = 1e9  # a threshold or radius that no finite score reaches
MAX_LOG_ODDS = 50.0
# Standard deviations of Gaussian priors. The second keeps a rare class's intercept near the common one.
SLOPE_PRIOR, INTERCEPT_PRIOR = 5.0, 0.7
MIN_SLOPE = 0.05


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` of `p = softmax(logits)`, [B, K], without cancellation for the largest `p`."""
    is_top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    others = torch.where(is_top, logits.amax(1, keepdim=True) - MAX_LOG_ODDS, logits).logsumexp(1, keepdim=True)
    log_probability = logits.log_softmax(1)
    return torch.where(is_top, logits - others, log_probability - (-log_probability.exp().clamp_max(0.5)).log1p())


class ProbabilityCalibrator(nn.Module):
    """Platt scaling of the softmax log-odds, with one intercept for each predicted class."""

    slope: Tensor  # 0 until `fit_` has run
    intercepts: Tensor
    threshold: Tensor  # an image whose calibrated log-odds are below it is ambiguous

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("slope", torch.tensor(0.0))
        self.register_buffer("intercepts", torch.zeros(class_count))
        self.register_buffer("threshold", torch.tensor(-NO_LIMIT))

    @property
    def is_fitted(self) -> bool:
        return bool(self.slope != 0)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the calibrated log-odds [B, K] that each class is correct, given that it is the prediction."""
        return self.slope * compute_log_odds(logits) + self.intercepts

    @torch.no_grad()
    def fit_(self, logits: Tensor, labels: Tensor) -> None:
        """Fit to the `logits` of held-out images and their true `labels`."""
        from scipy import sparse
        from sklearn.linear_model import LogisticRegression

        log_odds, predicted = (values.cpu().numpy() for values in compute_log_odds(logits).max(1))
        is_correct = predicted == labels.cpu().numpy()
        count, correct_count = len(is_correct), int(is_correct.sum())
        # Platt's smoothed targets keep the fit finite when no image is misclassified.
        targets = np.where(is_correct, (correct_count + 1) / (correct_count + 2), 1 / (count - correct_count + 2))
        one_hot = sparse.csr_array((np.ones(count), (np.arange(count), predicted)), (count, logits.shape[1]))
        design = sparse.hstack([SLOPE_PRIOR * log_odds[:, None], INTERCEPT_PRIOR * one_hot])
        regression = LogisticRegression(max_iter=1000).fit(
            sparse.vstack([design, design]), np.repeat([1, 0], count), np.concatenate([targets, 1 - targets])
        )
        slope, intercepts = SLOPE_PRIOR * regression.coef_[0, 0], INTERCEPT_PRIOR * regression.coef_[0, 1:]
        # The slope must be positive for the probability to rank images. The intercepts compensate at the mean.
        shift = (slope - max(slope, MIN_SLOPE)) * log_odds.mean()
        self.slope.fill_(max(slope, MIN_SLOPE))
        self.intercepts.copy_(torch.tensor(intercepts) + regression.intercept_[0] + shift)

    def select_classes(self, indices: Sequence[int]) -> Self:
        """Return a copy for a class list whose class `i` is this calibrator's class `indices[i]`."""
        selected = copy.deepcopy(self)
        selected.intercepts = self.intercepts[list(indices)]
        return selected
