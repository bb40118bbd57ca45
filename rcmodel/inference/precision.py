"""The precisions of inference, and the decisions that rounding could change."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.errors import InputError
from rcmodel.model.classifier import UNKNOWN, Classifier, Judgement
from rcmodel.model.encoder import DecisionMargins

Precision = Literal["int8", "bf16", "fp32"]
DTYPES = {"int8": torch.int8, "bf16": torch.bfloat16, "fp32": torch.float32, None: None}


def get_dtype(precision: Precision | None) -> torch.dtype | None:
    if precision not in DTYPES:
        raise InputError(f"precision must be int8, bf16 or fp32, got {precision!r}")
    return DTYPES[precision]


def compute_decision_margins(model: Classifier, judgement: Judgement) -> tuple[Tensor, Tensor, Tensor]:
    """Return the quantities of `DecisionMargins`, each [B, levels] or [B, 1]. A decision changes where one is 0."""
    z = model.head(judgement.pooled)
    distances = [functional.pad(level.compute_distances(z), (0, 1), value=torch.inf) for level in model.head]
    gaps = torch.cat([level.topk(2, largest=False).values.diff() for level in distances], 1) * model.head.scale
    threshold = model.familiarity.threshold.double()  # which can be -NO_LIMIT
    return gaps, judgement.membership, judgement.familiarity[:, None].double() - threshold


def find_close_decisions(model: Classifier, judgement: Judgement, margins: DecisionMargins) -> Tensor:
    gaps, membership, familiarity = compute_decision_margins(model, judgement)
    level = judgement.level[:, None]
    affects_answer = (torch.arange(gaps.shape[1], device=gaps.device) <= level) | (level == UNKNOWN)
    is_close = affects_answer & ((gaps < margins.logit) | (membership.abs() < margins.membership))
    return (is_close | (familiarity.abs() < margins.familiarity)).any(1)
