"""The classifier, and its decision among a class, a group and "unknown"."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rcmodel.data import Hierarchy, PixelFormat, Replay
from rcmodel.errors import InputError
from rcmodel.model.encoder import Encoder
from rcmodel.model.expected_performance import ExpectedPerformance
from rcmodel.model.head import Head
from rcmodel.model.ood_scoring import Familiarity
from rcmodel.model.probability import ProbabilityCalibrator
from rcmodel.model.rejection import HeldOutScores, compute_thresholds
from rcmodel.progress import log

UNKNOWN = -1
LOG_ODDS_PER_MEMBERSHIP = 8.0  # puts a margin in log-odds on the scale of eq 5


class Judgement(NamedTuple):
    """The model's scores and decisions for a batch."""

    pooled: Tensor  # [B, F], the encoder's features
    logits: Tensor  # [B, K]
    nearest: Tensor  # [B, levels], the index of the nearest prototype at each level
    membership: Tensor  # [B, levels], eq 5 for that prototype; negative if the image is ambiguous at that level
    familiarity: Tensor  # [B]
    level: Tensor  # [B], the lowest level that accepts the image, or UNKNOWN
    probability: Tensor  # [B], that the nearest class is correct; NaN if the model has no calibration for it

    @property
    def confidence(self) -> Tensor:
        """In [0, 1], increasing with `familiarity`, and 0 if that is NaN."""
        return (1.7 * self.familiarity).sigmoid().nan_to_num(0)


class ReplayFeatures(NamedTuple):
    """The pooled features of the images of the `Replay` with this `fingerprint`, row for row."""

    fingerprint: str
    memory: Tensor
    diagnostic: Tensor


class Classifier(nn.Module):
    """Maps float images [B, 3, H, W] in [0, 1] to logits [B, K] in the order of `classes`."""

    def __init__(self, encoder: Encoder, hierarchy: Hierarchy, width: int, preset: str = "default") -> None:
        super().__init__()
        feature_count = encoder.count_features()
        self.encoder = encoder
        self.head = Head(feature_count, width, hierarchy)
        self.familiarity = Familiarity(feature_count, has_anomaly_score=encoder.config.frozen)
        self.calibrator = ProbabilityCalibrator(len(hierarchy.classes))
        self.hierarchy = hierarchy
        self.preset = preset
        self.pixel_format = PixelFormat()  # how image files and arrays are converted to 8-bit pixels
        self.adversarial: float | None = None  # the ε of its adversarial training
        self.augmentation = {"flips": True, "colour": True}  # the augmentations that later training may use
        self.unreadable: dict[str, str] = {}  # path -> error, for the files that `train` skipped; not saved
        self.rejection: float | None = None  # None while the radii are the learned ones
        self.max_error: float | None = None  # the bound on the wrong fraction of answers that the thresholds meet
        self.held_out: HeldOutScores | None = None
        self.expected: ExpectedPerformance | None = None  # as estimated by `train`
        self.history: list[dict[str, Any]] = []  # one JSON object for each update since `train`
        self.replay: Replay | None = None
        self.replay_fingerprint: str | None = None  # of the replay file that it was saved with
        self.replay_features: ReplayFeatures | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.hierarchy.classes)

    @property
    def device(self) -> torch.device:
        return self.encoder.mean.device

    def forward(self, images: Tensor) -> Tensor:
        return self.head.classify(self.encoder(images))

    def forward_with_acceptance(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and for each class a margin that is non-negative if that answer would be accepted."""
        pooled = self.encoder(images)
        hidden = self.head.project(pooled)
        distance = self.head[0].compute_distances(hidden.sigmoid())
        logits = self.head.logits_at(distance)
        familiarity_margin = self.familiarity(pooled, self.evidence(hidden)) - self.familiarity.threshold
        membership = (1 - distance / self.head[0].radii).minimum(self._compute_margin(self.calibrator(logits)))
        return logits, membership.minimum(familiarity_margin[:, None])

    def evidence(self, hidden: Tensor) -> Tensor:
        """Return the largest product of the pre-sigmoid features `hidden` with a centred class prototype."""
        prototypes = self.head[0].prototypes
        return (hidden @ (prototypes - prototypes.mean(0)).T).amax(1)

    def judge(self, pooled: Tensor) -> Judgement:
        """Decide on features from `encoder`. Each test passes only for a finite score, so a NaN gives UNKNOWN."""
        hidden = self.head.project(pooled)
        z = hidden.sigmoid()
        familiarity = self.familiarity(pooled, self.evidence(hidden))
        distances = [prototypes.compute_distances(z) for prototypes in self.head]
        logits = self.head.logits_at(distances[0])
        is_familiar = (familiarity >= self.familiarity.threshold) & (familiarity + logits.sum(1)).isfinite()
        level = torch.full_like(familiarity, UNKNOWN, dtype=torch.int64)
        nearest, memberships = [], []
        for index, (prototypes, distance) in enumerate(zip(self.head, distances, strict=True)):
            min_distance, node = distance.min(1)
            membership = 1 - min_distance / prototypes.radii[node]
            is_accepted = is_familiar & (membership <= 1) & (level == UNKNOWN)  # above 1, the radius is corrupted
            if index == 0:
                log_odds = self.calibrator(logits).gather(1, node[:, None])[:, 0]
                membership = membership.minimum(self._compute_margin(log_odds))
            else:
                is_accepted = is_accepted & prototypes.is_group[node]
            level = torch.where(is_accepted & (membership >= 0), index, level)
            nearest.append(node)
            memberships.append(membership)
        probability = torch.where(self.calibrator.slope != 0, log_odds.sigmoid(), torch.nan)
        return Judgement(
            pooled, logits, torch.stack(nearest, 1), torch.stack(memberships, 1), familiarity, level, probability
        )

    @torch.no_grad()
    def set_rejection(self, rate: float) -> None:
        """Leave about the fraction `rate` of known images without a class. It replaces a `max_error` bound."""
        if self.held_out is None:
            raise InputError("cannot set the rejection rate: the model has no calibration scores (held_out is None)")
        thresholds = compute_thresholds(self.held_out, [len(level.radii) for level in self.head], rate)
        self.familiarity.threshold.fill_(thresholds.familiarity)
        self.calibrator.threshold.fill_(thresholds.log_odds)
        for level, radii in zip(self.head, thresholds.radii, strict=True):
            level.radii.copy_(radii)
        if self.max_error is not None:
            log.warning("With rejection=%g, the model's bound max_error=%g no longer holds.", rate, self.max_error)
        self.rejection, self.max_error = rate, None

    def set_classes(self, hierarchy: Hierarchy, prototypes: Tensor) -> None:
        """Add, remove or reorder classes, with one row of `prototypes` each. Calibrate and set `replay` afterwards."""
        self.head.regroup_(self.hierarchy, hierarchy, prototypes)
        self.calibrator = ProbabilityCalibrator(len(hierarchy.classes)).to(self.device)
        self.hierarchy, self.held_out, self.expected = hierarchy, None, None
        self.replay, self.replay_fingerprint = None, None

    def get_replay_features(self) -> tuple[Tensor, Tensor] | None:
        """Return the stored features of `replay.memory` and `replay.diagnostic`, or None if there are none."""
        features = self.replay_features
        if features is None or self.replay is None or features.fingerprint != self.replay.fingerprint:
            return None
        return features.memory, features.diagnostic

    def _compute_margin(self, log_odds: Tensor) -> Tensor:
        return (log_odds - self.calibrator.threshold) / LOG_ODDS_PER_MEMBERSHIP
