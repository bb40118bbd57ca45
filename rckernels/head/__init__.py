"""The fused prototype head: its ops, their autograd Functions and a module. `definition` is their reference."""

from rckernels.head.definition import EPSILON, IGNORE_INDEX, LossWeights
from rckernels.head.functions import (
    InformationLoss,
    Membership,
    NearestPrototype,
    PrototypeLoss,
    ShannonCriterion,
    SoftConfusion,
    SquaredDistance,
)
from rckernels.head.module import PrototypeHead
from rckernels.head.ops import (
    information_loss,
    membership,
    nearest_prototype,
    prototype_loss,
    shannon_criterion,
    soft_confusion,
    squared_distance,
)

__all__ = [
    "EPSILON",
    "IGNORE_INDEX",
    "InformationLoss",
    "LossWeights",
    "Membership",
    "NearestPrototype",
    "PrototypeHead",
    "PrototypeLoss",
    "ShannonCriterion",
    "SoftConfusion",
    "SquaredDistance",
    "information_loss",
    "membership",
    "nearest_prototype",
    "prototype_loss",
    "shannon_criterion",
    "soft_confusion",
    "squared_distance",
]
