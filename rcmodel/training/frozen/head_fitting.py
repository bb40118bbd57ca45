"""Choosing the kernel and the regularisation by cross-validation, and training the prototype head on fixed features."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rcmodel.data import compute_balanced_weights
from rcmodel.model import Head
from rcmodel.model.kernel_embedding import KernelEmbedding
from rcmodel.training.folds import NO_FOLD
from rcmodel.training.losses import LossSettings, compute_labeled_loss
from rcmodel.training.settings import TrainSettings

LOCAL_WEIGHTS = 0.0, 0.5, 1.0  # objects differ globally, and defects locally
RIDGES = 0.03, 0.3, 2.5
SQUARED_ERROR_WEIGHT = 0.1  # in the selection criterion, where it breaks ties between equal accuracies
# The head's L2 penalty is this times ridge² / image count: a logistic loss needs a wider range than a squared one.
PENALTY_FACTOR = 0.05
# Smoothing keeps the sigmoids from saturating, which cross-validated better. The probability is calibrated later.
DEFAULT_LOSS = LossSettings(label_smoothing=0.4)
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 150, 512, 0.1


@dataclass(frozen=True)
class Hyperparameters:
    local_weight: float = 0.5
    ridge: float = 0.3

    def compute_penalty(self, image_count: int) -> float:
        return PENALTY_FACTOR * self.ridge**2 / image_count


def choose_hyperparameters(
    embedding: KernelEmbedding, descriptors: Tensor, labels: Tensor, folds: Tensor
) -> Hyperparameters:
    """Compare the candidates by class-balanced kernel ridge regression, whose cross-validation has a closed form."""
    is_scored = folds != NO_FOLD
    if len(labels[is_scored].unique()) < 2:
        return Hyperparameters()
    labels = labels.unique(return_inverse=True)[1]
    targets = functional.one_hot(labels).double()
    weights = compute_balanced_weights(labels).double() * len(labels) / targets.shape[1]
    # The mean of the accuracy and the mean recall: the latter alone is too noisy with rare classes.
    criterion_weights = (weights + 1) * is_scored
    criteria = {}
    for local_weight in LOCAL_WEIGHTS:
        kernel = embedding.set_landmarks_(descriptors, local_weight).cpu().double() + 1  # 1 adds an intercept
        for ridge in RIDGES:
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + torch.diag(ridge / weights)))
            coefficients, residuals = inverse @ targets, torch.zeros_like(targets)
            for fold in folds[is_scored].unique():
                rows = (folds == fold).nonzero()[:, 0]
                residuals[rows] = torch.linalg.solve(inverse[rows[:, None], rows], coefficients[rows])
            losses = ((targets - residuals).argmax(1) != labels) + SQUARED_ERROR_WEIGHT * residuals.square().sum(1)
            criteria[Hyperparameters(local_weight, ridge)] = float(losses @ criterion_weights)
    return min(criteria, key=criteria.__getitem__)


def fit_head_(head: Head, features: Tensor, labels: Tensor, penalty: float, settings: TrainSettings) -> None:
    """Train `head` on its first `features.shape[1]` inputs, with class-balanced batches; other weights become 0.

    The prototypes keep their codes, so that the L2 `penalty` on the projection limits the size of the logits.
    """
    generator = torch.Generator().manual_seed(settings.seed)
    batch_size = settings.batch_size or BATCH_SIZE
    step_count = settings.epochs * -(-len(labels) // batch_size) if settings.epochs else STEP_COUNT
    probabilities, mean = compute_balanced_weights(labels), features.mean(0)
    features, labels = features - mean, labels.to(features.device)
    weight = features.new_zeros(head.projection.out_features, features.shape[1], requires_grad=True)
    bias = features.new_zeros(head.projection.out_features, requires_grad=True)
    groups = [
        {"params": [weight], "weight_decay": 2 * penalty},
        {"params": [bias], "lr": 0.03},
        {"params": [level.prototypes for level in list(head)[1:]], "lr": 0.03},
    ]
    optimizer = torch.optim.Adam(groups, settings.learning_rate or LEARNING_RATE, eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in range(step_count if len(head[0].radii) > 1 else 0):
        rows = torch.multinomial(probabilities, batch_size, True, generator=generator).to(features.device)
        with torch.enable_grad():
            z = functional.linear(features[rows], weight, bias).sigmoid()
            compute_labeled_loss(head, z, labels[rows], settings.loss or DEFAULT_LOSS).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    head.zero_grad()
    with torch.no_grad():
        head.projection.weight.copy_(functional.pad(weight, (0, head.projection.in_features - weight.shape[1])))
        head.projection.bias.copy_(bias - weight @ mean)
