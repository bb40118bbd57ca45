"""Features like those of the training images, reconstructed from the familiarity bank."""

import torch
from torch import Tensor

from rcmodel.model import Classifier
from rcmodel.model.ood_scoring import Familiarity
from rcmodel.training.calibration import EVIDENCE_CUE

NORM_SCALES = [1.1**power for power in range(-8, 9)]


def reconstruct_directions(scorer: Familiarity) -> Tensor:
    """Return the unit feature vector of each row of `scorer.bank`, which stores it centred, whitened and normalised."""
    directions = torch.linalg.solve(scorer.whitening, scorer.bank, left=False)
    a, b = directions.square().sum(1), directions @ scorer.centre  # solve |centre + length * direction| = 1
    lengths = ((b.square() + a * (1 - scorer.centre.square().sum())).clamp_min(0).sqrt() - b) / a.clamp_min(1e-12)
    return scorer.centre + lengths[:, None] * directions


def synthesize_features(model: Classifier, reference: Tensor) -> Tensor:
    """Return the bank's features at the multiple of the mean norm of `reference` that gives the calibrated evidence."""
    features = reconstruct_directions(model.familiarity) * reference.norm(dim=1).mean()
    expected, hidden = model.familiarity.offset[EVIDENCE_CUE], (model.head.project(s * features) for s in NORM_SCALES)
    errors = torch.stack([(model.evidence(rows).mean() - expected).abs() for rows in hidden])
    return NORM_SCALES[int(errors.argmin())] * features
