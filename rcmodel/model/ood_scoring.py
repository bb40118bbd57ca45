"""The familiarity score: how similar an image is to the training images.

The sigmoid bottleneck discards much of what marks an image as out of distribution, so all cues are computed before
it: the similarity to the nearest training images, the head's evidence for its best class, the Mahalanobis distance to
the nearest class mean and, for a `PatchEncoder`, the anomaly score relative to that class.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rckernels.head import definition, ops
from rcmodel.model.probability import NO_LIMIT

BANK_SIZE = 4096
NEIGHBOUR_COUNT = 5
# Added to the within-class scatter before whitening, relative to its mean variance: for the bank, and for the means.
BANK_SHRINKAGE, MEANS_SHRINKAGE = 1.0, 0.01


class Familiarity(nn.Module):
    """With `has_anomaly_score`, the last pooled feature is an anomaly score, which alone can reject an image."""

    centre: Tensor
    whitening: Tensor
    bank: Tensor
    means_whitening: Tensor
    means: Tensor
    anomaly_means: Tensor  # one for each row of `means`
    offset: Tensor
    spread: Tensor
    threshold: Tensor  # an image with a lower score is unfamiliar

    def __init__(self, feature_count: int, has_anomaly_score: bool = False) -> None:
        super().__init__()
        self.has_anomaly_score = has_anomaly_score
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("whitening", torch.eye(feature_count))
        self.register_buffer("bank", torch.zeros(1, feature_count))
        self.register_buffer("means_whitening", torch.eye(feature_count))
        self.register_buffer("means", torch.zeros(1, feature_count))
        self.register_buffer("offset", torch.zeros(3 + has_anomaly_score))
        self.register_buffer("spread", torch.ones(3 + has_anomaly_score))
        self.register_buffer("threshold", torch.tensor(-NO_LIMIT))
        if has_anomaly_score:
            self.register_buffer("anomaly_means", torch.zeros(1))

    def forward(self, pooled: Tensor, evidence: Tensor) -> Tensor:
        """Return a standard score: about 0 for a typical known image, and lower for an unfamiliar one."""
        return self.combine_cues(self.compute_cues(pooled, evidence))

    def compute_cues(self, pooled: Tensor, evidence: Tensor) -> Tensor:
        """Return [B, cue count]; each cue is higher for a more familiar image."""
        centred = functional.normalize(pooled) - self.centre
        similarity = functional.normalize(centred @ self.whitening) @ self.bank.T
        neighbours = similarity.topk(min(NEIGHBOUR_COUNT, len(self.bank))).values.mean(1)
        search = (definition if torch.compiler.is_exporting() else ops).nearest_prototype
        distance, nearest = search(centred @ self.means_whitening, self.means)
        cues = [neighbours, evidence, -(distance + 1e-12).sqrt()]
        if self.has_anomaly_score:
            cues.append(self.anomaly_means[nearest] - pooled[:, -1])
        return torch.stack(cues, 1)

    def combine_cues(self, cues: Tensor) -> Tensor:
        standardized = (cues - self.offset) / self.spread
        if not self.has_anomaly_score:
            return standardized.mean(1)
        if len(self.means) == 1:  # good parts only: the patches decide
            return standardized[:, -1]
        return standardized[:, :-1].mean(1).minimum(standardized[:, -1])

    @torch.no_grad()
    def fit_reference_(self, pooled: Tensor, labels: Tensor) -> None:
        """Rebuild the bank and the class means from the first `BANK_SIZE` rows of training features."""
        pooled, labels = pooled[:BANK_SIZE], labels[:BANK_SIZE]
        unit = functional.normalize(pooled)
        means, rows = _compute_class_means(unit, labels)
        within = (unit - means[rows]).double()
        scatter = within.T @ within
        scatter /= scatter.diagonal().mean() + 1e-12
        self.centre = unit.mean(0)
        self.whitening, self.means_whitening = (
            _compute_whitening(scatter, shrinkage).to(unit.dtype) for shrinkage in (BANK_SHRINKAGE, MEANS_SHRINKAGE)
        )
        self.bank = functional.normalize((unit - self.centre) @ self.whitening)
        self.means = (means - self.centre) @ self.means_whitening
        if self.has_anomaly_score:
            self.anomaly_means = _compute_class_means(pooled[:, -1:], labels)[0].flatten()

    @torch.no_grad()
    def extend_(self, pooled: Tensor, labels: Tensor) -> None:
        """Prepend features and their class means. Rows beyond `BANK_SIZE` are dropped from the end."""
        centred = functional.normalize(pooled) - self.centre
        added_rows = functional.normalize(centred[: BANK_SIZE // 4] @ self.whitening)
        self.bank = torch.cat([added_rows, self.bank])[:BANK_SIZE].clone()
        added_means = _compute_class_means(centred, labels)[0] @ self.means_whitening
        self.means = torch.cat([added_means, self.means])[:BANK_SIZE].clone()
        if self.has_anomaly_score:
            added_means = _compute_class_means(pooled[:, -1:], labels)[0].flatten()
            self.anomaly_means = torch.cat([added_means, self.anomaly_means])[:BANK_SIZE].clone()

    @torch.no_grad()
    def fit_scale_(self, cues: Tensor) -> None:
        """Standardise each cue by its values on held-out images, so that all have the same weight."""
        self.offset = cues.mean(0)
        self.spread = cues.std(0, correction=0).maximum(0.01 * self.offset.abs() + 1e-6)


def _compute_class_means(vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of each class that occurs in `labels`, and each vector's row among those means."""
    _, rows = labels.to(vectors.device).unique(return_inverse=True)
    membership = functional.one_hot(rows).to(vectors.dtype)
    return membership.T @ vectors / membership.sum(0)[:, None], rows


def _compute_whitening(scatter: Tensor, shrinkage: float) -> Tensor:
    """Return the matrix that scales down the directions in which the classes vary most."""
    shrunk = scatter + shrinkage * torch.eye(len(scatter), device=scatter.device)
    return torch.linalg.inv(torch.linalg.cholesky(shrunk)).T.contiguous()
