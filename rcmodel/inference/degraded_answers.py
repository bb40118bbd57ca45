"""The answers of a damaged model: groups where those are still trusted, and otherwise nothing."""

import torch

from rcmodel.model import Classifier, Judgement
from rcmodel.model.classifier import UNKNOWN


def withhold_levels(model: Classifier, judgement: Judgement, lowest_level: int | None) -> Judgement:
    """Return `judgement` without the levels below `lowest_level`, or without any level if that is None."""
    level_count = judgement.nearest.shape[1]
    first = level_count if lowest_level is None else lowest_level
    nearest, level = judgement.nearest.clone(), torch.full_like(judgement.level, UNKNOWN)
    nearest[:, :first] = UNKNOWN
    is_familiar = judgement.familiarity >= model.familiarity.threshold
    for index in reversed(range(first, level_count)):
        is_member = (judgement.membership[:, index] >= 0) & model.head[index].is_group[nearest[:, index]]
        level = torch.where(is_familiar & is_member, index, level)
    familiarity = torch.where(level == UNKNOWN, torch.nan, judgement.familiarity)
    logits, probability = torch.full_like(judgement.logits, torch.nan), torch.full_like(familiarity, torch.nan)
    return Judgement(judgement.pooled, logits, nearest, judgement.membership, familiarity, level, probability)
