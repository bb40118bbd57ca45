"""Losses, the training step, calibration, and the two training recipes."""

from rcmodel.training.augment import Augmentation
from rcmodel.training.calibration import calibrate
from rcmodel.training.losses import LossSettings, PrototypeObjective, SoftmaxObjective
from rcmodel.training.settings import PRESETS, TrainSettings
from rcmodel.training.step import Adversary, Step
from rcmodel.training.trainer import train

__all__ = [
    "PRESETS",
    "Adversary",
    "Augmentation",
    "LossSettings",
    "PrototypeObjective",
    "SoftmaxObjective",
    "Step",
    "TrainSettings",
    "calibrate",
    "train",
]
