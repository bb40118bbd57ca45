"""Figures of merit from hard decisions."""

import torch
from torch import Tensor

from rckernels.head import shannon_criterion


def confusion(truth: Tensor, answer: Tensor, classes: int) -> Tensor:
    """Return counts [true class, answered class]. A negative answer is a refusal, and is in no column."""
    from sklearn.metrics import confusion_matrix

    return torch.from_numpy(confusion_matrix(truth.cpu(), answer.cpu(), labels=range(classes)))


def criterion(truth: Tensor, answer: Tensor, classes: int) -> float:
    """Return the criterion J of eq 2, over the classes that occur in `truth`. A negative answer is a refusal."""
    positives = truth.bincount(minlength=classes)
    tp = truth[truth == answer].bincount(minlength=classes)
    fp = answer[answer >= 0].bincount(minlength=classes) - tp
    counts = torch.stack([tp, fp, positives - tp, len(truth) - positives - fp])
    return float(shannon_criterion(counts.cpu().double())[positives.cpu() > 0].mean())


def auroc(known: Tensor, unknown: Tensor) -> float:
    """Return the probability that a score in `known` exceeds one in `unknown`, with ties counting half."""
    from sklearn.metrics import roc_auc_score

    scores = torch.cat([known, unknown]).cpu().float().nan_to_num().double()  # scikit-learn refuses infinite scores
    return float(roc_auc_score(torch.arange(len(scores)) < len(known), scores))
