"""Adding classes to a frozen model from a few images, by ridge regression of each against all other images.

The other classes keep their logits. Ridge regression has closed-form cross-validation, so every new image both
trains its class and tests it.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.data import compute_balanced_weights, group_by_class
from rcmodel.model import Classifier
from rcmodel.model.probability import INTERCEPT_PRIOR, compute_log_odds
from rcmodel.training.calibration import is_cross_fitted, match_bank_rows, transfer_calibration_
from rcmodel.training.feature_synthesis import reconstruct_directions

# Chosen on held-out folds of the training images of TrashNet and the magnetic tiles.
RIDGE = 0.5  # for features of about unit norm
LOGIT_GAIN = 4.0  # a new class's logit at a ridge score of 1, relative to the typical logit of a known class
MAX_TAKEN_FRACTION = 0.012  # of the other classes' images, that a new class may take in cross-validation
FOLD_COUNT = 10  # for the familiarity score, which has no closed form


class CrossValidation(NamedTuple):
    """For each image of an added class, the outcome without it and its near-duplicates. False for other images."""

    is_nearest: Tensor
    is_answered: Tensor


def can_add_classes(model: Classifier, class_count: int) -> bool:
    """Return whether `model` is frozen and calibrated, and can have `class_count` linearly independent prototypes."""
    return is_cross_fitted(model) and class_count <= model.head.projection.out_features


@torch.no_grad()
def add_classes_(
    model: Classifier, old: Classifier, added: Sequence[int], features: Tensor, labels: Tensor, groups: Tensor
) -> CrossValidation:
    """Fit and calibrate the classes `added` of `model`, which has the projection and the calibration of `old`.

    `features` are those of all labeled images, and `groups` number their near-duplicates. `old` may have an earlier
    fit of the same classes.
    """
    head, columns, count = model.head, labels.new_tensor(added), len(labels)
    is_new = torch.isin(labels, columns)
    bank_features, bank_labels = _select_bank_features(model, old, added, features)
    features, labels = torch.cat([features, bank_features]), torch.cat([labels, bank_labels])
    is_other, weights = ~torch.isin(labels, columns), compute_balanced_weights(labels.cpu()).to(features)
    targets = (labels[:, None] == columns).to(features)
    coefficients, scores = _fit_ridge(features, targets, weights * len(weights) / weights.sum(), groups)

    # Along the dual basis of the prototypes, a change of the hidden features moves one logit, to first order.
    codes = (head[0].prototypes - 0.5) * head.scale / (2 * head.projection.out_features)
    directions, codes = torch.linalg.pinv(codes)[:, columns].T, codes[columns]
    parameters = torch.cat([head.projection.weight.T, head.projection.bias[None]])
    parameters -= parameters @ codes.T @ directions
    hidden, old_logits = functional.pad(features, (0, 1), value=1) @ parameters, old.head.classify(features[is_other])
    gain = LOGIT_GAIN * (old_logits.amax(1) - old_logits.median(1).values).mean() * (1 - 1 / old_logits.shape[1])
    logits = head.logits((hidden + gain * scores @ directions).sigmoid())
    margins = logits[:, columns] - logits.index_fill(1, columns, -torch.inf).amax(1, keepdim=True)
    max_fraction = MAX_TAKEN_FRACTION / math.sqrt(len(added))
    biases = torch.stack(
        [
            _choose_bias(column[labels == index], column[is_other], weights[is_other], max_fraction, logits.shape[1])
            for index, column in zip(added, margins.T, strict=True)
        ]
    )
    parameters += gain * coefficients @ directions
    head.projection.weight.copy_(parameters[:-1].T)
    head.projection.bias.copy_(parameters[-1] + biases @ directions)

    hidden += (gain * scores + biases) @ directions  # as for images that the model has not seen
    logits = head.logits(hidden.sigmoid())
    transfer_calibration_(model, old, features[is_other])
    _fit_intercepts_(model, added, logits, labels, weights, old_logits, is_other)
    familiarity = features.new_full((count,), -torch.inf)
    new_rows, evidence = is_new.nonzero()[:, 0], model.evidence(hidden)
    familiarity[new_rows] = _extend_familiarity_(
        model, old, added, features[new_rows], labels[new_rows], groups[new_rows], evidence[new_rows]
    )
    is_nearest = (logits.argmax(1) == labels)[:count] & is_new
    is_clear = model.calibrator(logits).gather(1, labels[:, None])[:count, 0] >= model.calibrator.threshold
    return CrossValidation(is_nearest, is_nearest & is_clear & (familiarity >= model.familiarity.threshold))


def _select_bank_features(
    model: Classifier, old: Classifier, added: Sequence[int], features: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the training images that only the familiarity bank still has, with their nearest classes as labels."""
    is_missing = ~match_bank_rows(old.familiarity, features).any(0)
    bank = reconstruct_directions(old.familiarity)[is_missing] * features.norm(dim=1).mean()
    is_kept = ~_find_added(model, old, added, bank)
    logits = model.head.classify(bank[is_kept])
    return bank[is_kept], logits.index_fill(1, torch.tensor(added, device=bank.device), -torch.inf).argmax(1)


def _find_added(model: Classifier, old: Classifier, added: Sequence[int], features: Tensor) -> Tensor:
    """Return the mask of the `features` that `old` assigns to an earlier fit of the classes `added`."""
    names = {model.classes[index] for index in added}
    is_added = torch.tensor([name in names for name in old.classes], device=features.device)
    return is_added[old.head.classify(features).argmax(1)]


def _fit_ridge(features: Tensor, targets: Tensor, weights: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coefficients, the last row being the intercept, and each row's prediction without its group.

    Rows beyond `len(groups)` are groups of one. scikit-learn has the closed form for single rows only.
    """
    roots = weights.sqrt()[:, None]
    design, targets = functional.pad(features, (0, 1), value=1) * roots, targets * roots
    gram = design.T @ design
    gram.diagonal().add_(RIDGE)
    factor = torch.linalg.cholesky(gram.double()).to(gram)
    basis = torch.linalg.solve_triangular(factor.T, design, upper=True, left=False)  # hat matrix = basis @ basis.T
    projected = basis.T @ targets
    residuals = targets - basis @ projected
    held_out = residuals / (1 - basis.square().sum(1, keepdim=True))
    for rows in group_by_class(groups.cpu().unique(return_inverse=True)[1]):
        if len(rows) > 1:
            complement = torch.eye(len(rows), device=basis.device) - basis[rows] @ basis[rows].T
            held_out[rows] = torch.linalg.solve(complement, residuals[rows])
    return torch.linalg.solve_triangular(factor.T, projected, upper=True), (targets - held_out) / roots


def _choose_bias(own: Tensor, others: Tensor, weights: Tensor, max_fraction: float, class_count: int) -> Tensor:
    """Return the bias with the best mean recall at which the class takes at most `max_fraction` of the `others`.

    `own` and `others` are its margins on its own images, modelled as normal because they are few, and on the rest.
    """
    others, order = others.sort(descending=True)
    fractions = weights[order] / weights.sum()
    taken = fractions.cumsum(0) - fractions
    spread = own.std().nan_to_num(0).clamp_min(others.std()) * math.sqrt(1 + 1 / len(own))
    criteria = torch.special.ndtr((own.mean() - others) / spread) - (class_count - 1) * taken
    threshold = others[criteria.where(taken <= max_fraction, -torch.inf).argmax()]
    if threshold == others[0]:  # the class is separable, so the boundary divides the gap in proportion to the spreads
        threshold = threshold.maximum(others.mean().lerp(own.mean(), others.std() / (others.std() + spread)))
    return -threshold


def _fit_intercepts_(
    model: Classifier,
    added: Sequence[int],
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    old_logits: Tensor,
    is_other: Tensor,
) -> None:
    """Keep the other classes' probabilities, and fit those of the classes `added` as if all were equally frequent."""
    calibrator, (log_odds, nearest) = model.calibrator, compute_log_odds(logits).max(1)
    calibrator.intercepts += calibrator.slope * (compute_log_odds(old_logits).amax(1) - log_odds[is_other]).median()
    deviations = torch.linspace(-6, 6, 121, device=logits.device)
    candidates = calibrator.intercepts[labels[is_other].unique()].median() + INTERCEPT_PRIOR * deviations
    for index in added:
        rows = nearest == index
        signs = torch.where(labels[rows] == index, 1, -1)
        likelihoods = functional.logsigmoid(signs * (calibrator.slope * log_odds[rows] + candidates[:, None]))
        posterior = likelihoods @ (weights[rows] / weights[labels == index][0]) - deviations.square() / 2
        calibrator.intercepts[index] = candidates[posterior.argmax()]


def _extend_familiarity_(
    model: Classifier,
    old: Classifier,
    added: Sequence[int],
    features: Tensor,
    labels: Tensor,
    groups: Tensor,
    evidence: Tensor,
) -> Tensor:
    """Replace an earlier fit's rows by `features`, and return their familiarity by cross-validation."""
    scorer, familiarity = model.familiarity, torch.empty_like(evidence)
    means = torch.linalg.solve(scorer.means_whitening, scorer.means, left=False) + scorer.centre
    is_kept = ~_find_added(model, old, added, means * features.norm(dim=1).mean())
    scorer.means, scorer.anomaly_means = scorer.means[is_kept], scorer.anomaly_means[is_kept]
    scorer.bank = scorer.bank[~match_bank_rows(scorer, features).any(0)]
    folds = groups.unique(return_inverse=True)[1] % FOLD_COUNT
    for fold in folds.unique():
        partial, rows = copy.deepcopy(scorer, {id(buffer): buffer for buffer in scorer.buffers()}), folds == fold
        if not rows.all():
            partial.extend_(features[~rows], labels[~rows])
        familiarity[rows] = partial(features[rows], evidence[rows])
    scorer.extend_(features, labels)
    return familiarity
