"""Whether int8 keeps a model's answers, and how close a decision must be for rounding to change it."""

import copy

import torch
from torch import Tensor

from rcmodel.data import to_float
from rcmodel.inference.precision import compute_decision_margins
from rcmodel.model import Classifier
from rcmodel.model.encoder import DecisionMargins
from rcmodel.model.int8_encoder import create_int8_encoder

CHECKED_IMAGE_COUNT = 24
MARGIN_DEVIATIONS = 1.5  # if errors are normal, repeating the decisions within this margin removes 93% of the changes
# Beyond these root-mean-square errors, rounding is not small against the differences between images.
MAX_RELATIVE_LOGIT_ERROR, MAX_FAMILIARITY_ERROR = 0.1, 0.2


@torch.no_grad()
def measure_int8_margins(model: Classifier, pixels: Tensor) -> DecisionMargins | None:
    """Compare int8 with float32 on the uint8 images `pixels`. Return None if int8 is too inaccurate."""
    model = model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
    batches = to_float(pixels).split(4)
    exact, rounded = (
        model.judge(torch.cat([encoder(batch) for batch in batches]))
        for encoder in (model.encoder, create_int8_encoder(model.encoder, share_tensors=True))
    )
    expected, actual = (compute_decision_margins(model, judgement) for judgement in (exact, rounded))
    # A model with one class has no second logit, and so an infinite gap.
    errors = [_compute_rms((a - b)[~b.isinf()]) for a, b in zip(actual, expected, strict=True)]
    logit_error, _, familiarity_error = errors
    max_logit_error = MAX_RELATIVE_LOGIT_ERROR * _compute_rms(expected[0][~expected[0].isinf()])
    if not (logit_error <= max_logit_error and familiarity_error <= MAX_FAMILIARITY_ERROR):
        return None
    return DecisionMargins(*(MARGIN_DEVIATIONS * error for error in errors))


def _compute_rms(values: Tensor) -> float:
    return float(values.double().norm()) / max(1, len(values)) ** 0.5
