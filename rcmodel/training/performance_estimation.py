"""The figures that `train` ends with, from the scores of images that the scoring model was not trained on."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from rcmodel.data import group_by_class
from rcmodel.model import Classifier
from rcmodel.model.expected_performance import Confusion, ExpectedPerformance, SuspectLabel
from rcmodel.proportions import estimate_proportion
from rcmodel.training.calibration import ImageScores, compute_decision_scores, find_answered

MAX_CONFUSION_COUNT = 5
MAX_SUSPECT_COUNT = 10
MIN_SUSPECT_PROBABILITY = 0.8


def estimate_performance(
    model: Classifier, scores: ImageScores, labels: Tensor, groups: Tensor, names: Sequence[str], method: str
) -> ExpectedPerformance:
    """`labels`, `groups` (of near-duplicates) and `names` have one entry for each row of `scores`."""
    classes, predicted = model.classes, scores.nearest[:, 0]
    is_correct, is_answered = predicted == labels, find_answered(model, scores)
    if len(classes) == 1:  # the nearest class is always right, so a good part counts as correct only if it is accepted
        accepted, rejected = estimate_proportion(is_answered, groups), estimate_proportion(~is_answered, groups)
        return ExpectedPerformance(method, accepted, rejected, None, {classes[0]: accepted}, [], [])
    confusions = Counter(zip(labels[~is_correct].tolist(), predicted[~is_correct].tolist(), strict=True))
    probability = compute_decision_scores(model, scores)[1].sigmoid()
    is_suspect = ~is_correct & (probability >= MIN_SUSPECT_PROBABILITY)
    suspects = torch.where(is_suspect, probability, 0).argsort(descending=True, stable=True)[: int(is_suspect.sum())]
    first_suspects: dict[int, int] = {}  # one row for each group of near-duplicates
    for row in suspects.tolist():
        first_suspects.setdefault(int(groups[row]), row)
    return ExpectedPerformance(
        method=method,
        accuracy=estimate_proportion(is_correct, groups),
        rejected=estimate_proportion(~is_answered, groups),
        answered_wrong=(
            estimate_proportion(~is_correct[is_answered], groups[is_answered]) if is_answered.any() else None
        ),
        recall={
            classes[index]: estimate_proportion(is_correct[members], groups[members])
            for index, members in enumerate(group_by_class(labels))
            if len(members)
        },
        confusions=[
            Confusion(classes[label], classes[prediction], count)
            for (label, prediction), count in confusions.most_common(MAX_CONFUSION_COUNT)
        ],
        suspect_labels=[
            SuspectLabel(names[row], classes[labels[row]], classes[predicted[row]], float(probability[row]))
            for row in list(first_suspects.values())[:MAX_SUSPECT_COUNT]
        ],
    )
