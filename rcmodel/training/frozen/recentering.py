"""Following a shift of the images without labels, by subtracting the mean change of their features.

Each image is corrected in proportion to how much of that change it shows, so unshifted images keep their answers.
"""

import torch
from torch import Tensor

from rcmodel.data import sample_round_robin
from rcmodel.model import Classifier

# Chosen on held-out folds of TrashNet's training images, with blur, noise and haze, and with skewed class mixes.
READOUT_RIDGE = 3.0  # for features of about unit norm
MAX_LOGIT_RATIO = 0.8  # of the top logit to that of unshifted images; a shift that leaves more costs no accuracy
MIN_SHIFTED_FRACTION, MIN_FAMILIAR_FRACTION = 0.9, 0.8
MAX_CLASS_FRACTION = 0.6  # beyond it, a run of one unknown defect could not be told from a shift of the good parts
MIN_VARIANCE_RATIO = 0.4  # it is 0.45 or more for the usual class mix, and at most 0.32 for one class
MIN_VARIANCE_BALANCE = 0.3  # between the classes; it is below 0.2 if only two of six occur
ADDED_BANK_SIZE = 256


@torch.no_grad()
def recenter_(model: Classifier, shifted: Tensor, features: Tensor, labels: Tensor) -> bool:
    """Adapt `model` to the features `shifted`, given labeled unshifted `features`. Return whether it was changed.

    A change of the class mix or an unknown class also moves the mean, and subtracting that would cause errors. So the
    model stays as it is unless `shifted` has the classes of the training images, all moved alike.
    """
    assert model.held_out is not None
    counts = labels.bincount(minlength=len(model.classes))
    fractions = model.held_out.nearest[:, 0].bincount(minlength=len(counts)).to(features) * (counts > 0)
    fractions /= fractions.sum()
    weights = (fractions / counts)[labels]
    mean = weights @ features
    offset = shifted.mean(0) - mean
    readout = _fit_readout(features, shifted)
    readout /= readout @ offset
    (logits, variances), (shifted_logits, shifted_variances) = (
        _summarize_logits(model, rows, row_weights)
        for rows, row_weights in ((features, weights), (shifted, torch.full_like(shifted[:, 0], 1 / len(shifted))))
    )
    ratios = (shifted_variances / variances)[fractions >= 0.5 / len(fractions)]
    is_familiar = model.judge(shifted - offset).familiarity >= model.familiarity.threshold
    if not (
        shifted_logits <= MAX_LOGIT_RATIO * logits
        and fractions.max() <= MAX_CLASS_FRACTION
        and ((shifted - mean) @ readout > 0.5).float().mean() >= MIN_SHIFTED_FRACTION
        and is_familiar.float().mean() >= MIN_FAMILIAR_FRACTION
        and shifted_variances.sum() >= MIN_VARIANCE_RATIO * variances.sum()
        and ratios.min() >= MIN_VARIANCE_BALANCE * ratios.max()
    ):
        return False
    projection = model.head.projection
    correction = projection.weight @ offset
    projection.weight.sub_(correction[:, None] * readout)
    projection.bias.add_(correction * (mean @ readout))
    rows = sample_round_robin(labels, ADDED_BANK_SIZE)
    model.familiarity.extend_(features[rows] + offset, labels[rows])  # `shifted` itself may hold unknown images
    return True


def _fit_readout(features: Tensor, shifted: Tensor) -> Tensor:
    """Return the direction that best separates `shifted` from `features`, by ridge regression."""
    centered = torch.cat([features, shifted]).double()
    centered -= centered.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(READOUT_RIDGE)
    return torch.linalg.solve(gram, centered[len(features) :].sum(0)).to(features)


def _summarize_logits(model: Classifier, features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean top logit, and each logit's variance relative to that of all features."""
    logits = model.head.classify(features)
    logits = logits - logits.mean(1, keepdim=True)
    logit_variances, feature_variances = (weights @ (rows - weights @ rows).square() for rows in (logits, features))
    return weights @ logits.amax(1), logit_variances / feature_variances.sum()
