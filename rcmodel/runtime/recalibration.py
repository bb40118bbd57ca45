"""Fitting the familiarity score, the probability and the thresholds of a validated candidate."""

import torch

from rcmodel.model import Classifier
from rcmodel.model.ood_scoring import BANK_SIZE
from rcmodel.runtime.samples import Samples, apply_edits, select_balanced, split_samples, stack_labels
from rcmodel.runtime.tasks import Candidate
from rcmodel.training.calibration import calibrate, is_cross_fitted, match_bank_rows, transfer_calibration_

FINE_TUNED_BANK_SIZE = 1024  # each sample needs a pass through the new backbone


@torch.no_grad()
def calibrate_candidate_(candidate: Candidate, old: Classifier, samples: Samples) -> None:
    model, extractor = candidate.model, candidate.extractor
    training, validation = split_samples(apply_edits(samples, candidate.label_edits or {}), model)
    if candidate.rung == 2 and is_cross_fitted(model):
        transfer_calibration_(model, old, extractor([sample for sample in training if sample.is_replay]))
        features = extractor(streamed := [sample for sample in training if not sample.is_replay])
        if (is_new := ~match_bank_rows(model.familiarity, features).any(1)).any():
            model.familiarity.extend_(features[is_new], stack_labels(streamed, model)[is_new])
        return
    bank_size = FINE_TUNED_BANK_SIZE if candidate.rung == 3 else BANK_SIZE
    bank = select_balanced(training, max(bank_size, len(model.classes)))
    labels = stack_labels(validation, model) if validation else None
    calibrate(model, extractor(bank), stack_labels(bank, model), extractor(validation or bank), model.rejection, labels)
