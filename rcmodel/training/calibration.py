"""Fitting the familiarity score, the probability and the thresholds to a trained model."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.model import Classifier
from rcmodel.model.ood_scoring import Familiarity
from rcmodel.model.rejection import HeldOutScores
from rcmodel.progress import log
from rcmodel.training.error_bound import BoundNotShownError, find_threshold

MAX_STORED_SCORES = 8192
EVIDENCE_CUE = 1  # the index of the only familiarity cue that depends on the head
SAME_IMAGE_SIMILARITY = 1 - 1e-4  # between two rows of the familiarity bank


class ImageScores(NamedTuple):
    """The uncalibrated scores, on the CPU, of images that the scoring model was not trained on."""

    logits: Tensor  # [count, K]
    nearest: Tensor  # [count, levels]
    distance: Tensor  # [count, levels]
    cues: Tensor  # [count, cue count], the inputs of the familiarity score


@torch.no_grad()
def calibrate(
    model: Classifier,
    bank: Tensor,
    bank_labels: Tensor,
    held_out: Tensor,
    rate: float | None,
    held_out_labels: Tensor | None = None,
) -> None:
    """Calibrate on the pooled features of training images (`bank`) and of images not trained on (`held_out`).

    Call it whenever the backbone, the head or the classes have changed. With `rate=None` the learned radii stay.
    Without `held_out_labels` the probability is not refitted, and a `max_error` bound cannot be tested again.
    """
    model.familiarity.fit_reference_(bank, bank_labels)
    scores = score_features(model, held_out[:MAX_STORED_SCORES])
    labels = None if held_out_labels is None else held_out_labels[:MAX_STORED_SCORES].cpu()
    max_error, model.max_error, model.expected = model.max_error, None, None
    previous_threshold = float(model.calibrator.threshold)
    fit_scores_(model, scores, labels)
    set_thresholds_(model, scores, rate)
    if max_error is None:
        return
    try:
        if labels is None:
            raise BoundNotShownError("held_out_labels is None")
        bound_error_(model, scores, labels, torch.arange(len(labels)), max_error)
    except BoundNotShownError as error:
        log.warning("The bound max_error=%g is not shown for the updated model: %s", max_error, error)
        if model.calibrator.is_fitted:  # it stays as strict as it was, although that is no longer a guarantee
            model.calibrator.threshold.clamp_(min=previous_threshold)


def is_cross_fitted(model: Classifier) -> bool:
    """Return whether the thresholds rest on a frozen model's scores, which outnumber any validation set."""
    return model.held_out is not None and model.held_out.log_odds is not None


@torch.no_grad()
def transfer_calibration_(model: Classifier, old: Classifier, features: Tensor) -> None:
    """Keep the cross-fitted calibration of `old` for the head of `model`. Both know the classes of `features`."""
    scorer = model.familiarity
    before, after = (each.evidence(each.head.project(features)) for each in (old, model))
    scale = (after.std() / before.std()).nan_to_num(1, 1)
    scorer.offset[EVIDENCE_CUE] = after.mean() + scale * (old.familiarity.offset[EVIDENCE_CUE] - before.mean())
    scorer.spread[EVIDENCE_CUE] = scale * old.familiarity.spread[EVIDENCE_CUE]
    threshold = float(model.calibrator.threshold)  # stricter than the rejection rate's if `max_error` was set
    model.set_rejection(model.rejection or 0.0)
    model.calibrator.threshold.clamp_(min=threshold)


def whiten_features(scorer: Familiarity, pooled: Tensor) -> Tensor:
    """Return unit vectors in the space of `scorer.bank`, where the variation within a class counts little."""
    return functional.normalize((functional.normalize(pooled) - scorer.centre) @ scorer.whitening)


def match_bank_rows(scorer: Familiarity, pooled: Tensor) -> Tensor:
    """Return the mask [len(pooled), len(bank)] of the pairs that are the same image."""
    return whiten_features(scorer, pooled) @ scorer.bank.T >= SAME_IMAGE_SIMILARITY


@torch.no_grad()
def score_features(model: Classifier, pooled: Tensor) -> ImageScores:
    hidden = model.head.project(pooled)
    distances = [level.compute_distances(hidden.sigmoid()) for level in model.head]
    return ImageScores(
        logits=model.head.logits_at(distances[0]).cpu(),
        nearest=torch.stack([distance.argmin(1) for distance in distances], 1).cpu(),
        distance=torch.stack([distance.amin(1) for distance in distances], 1).cpu(),
        cues=model.familiarity.compute_cues(pooled, model.evidence(hidden)).cpu(),
    )


def fit_scores_(model: Classifier, scores: ImageScores, labels: Tensor | None) -> None:
    """Fit the scale of the familiarity score and, given `labels` and several classes, the probability."""
    model.familiarity.fit_scale_(scores.cues.to(model.device))
    if labels is not None and len(model.classes) > 1:
        model.calibrator.fit_(scores.logits, labels)


@torch.no_grad()
def set_thresholds_(model: Classifier, scores: ImageScores, rate: float | None) -> None:
    """Store the held-out scores in the model, and set its thresholds for `rate` unless that is None."""
    familiarity, log_odds = compute_decision_scores(model, scores)
    rows = slice(None, None, -(-len(familiarity) // MAX_STORED_SCORES))
    # Cross-fitted distances come from other heads than the model's, and class offsets distort them.
    uses_probability = model.encoder.config.frozen and model.calibrator.is_fitted
    model.held_out = HeldOutScores(
        scores.nearest[rows], scores.distance[rows], familiarity[rows], log_odds[rows] if uses_probability else None
    )
    if rate is not None:
        model.set_rejection(rate)


@torch.no_grad()
def bound_error_(model: Classifier, scores: ImageScores, labels: Tensor, groups: Tensor, max_error: float) -> None:
    """Raise the probability threshold until `max_error` is shown, or raise `BoundNotShownError`."""
    log_odds = compute_decision_scores(model, scores)[1].where(find_answered(model, scores), -torch.inf)
    model.calibrator.threshold.fill_(find_threshold(log_odds, scores.nearest[:, 0] != labels, groups, max_error))
    model.max_error = max_error


@torch.no_grad()
def compute_decision_scores(model: Classifier, scores: ImageScores) -> tuple[Tensor, Tensor]:
    """Return the familiarity, and the calibrated log-odds of the nearest class."""
    familiarity = model.familiarity.combine_cues(scores.cues.to(model.device)).cpu()
    return familiarity, model.calibrator(scores.logits.to(model.device)).cpu().gather(1, scores.nearest[:, :1])[:, 0]


@torch.no_grad()
def find_answered(model: Classifier, scores: ImageScores) -> Tensor:
    """Return the mask of the images that the model's thresholds give a class."""
    familiarity, log_odds = compute_decision_scores(model, scores)
    return (
        (familiarity >= model.familiarity.threshold.cpu())
        & (log_odds >= model.calibrator.threshold.cpu())
        & (scores.distance[:, 0] <= model.head[0].radii.cpu()[scores.nearest[:, 0]])
    )
