"""Accuracy and silent errors of the unadapted model against the severity of a corruption."""

import zlib
from dataclasses import dataclass

import numpy as np

from rcmodel.assessment.adapters.answers import Answers
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSet
from rcmodel.assessment.measurements.baseline import Predictions
from rcmodel.assessment.scenarios.corruptions import SEVERITIES, Corruption, apply_transform
from rcmodel.assessment.scenarios.trial import RECOVERED_FRACTION
from rcmodel.proportions import Estimate, estimate_proportion, estimate_ratio


@dataclass(frozen=True)
class SeverityResult:
    severity: int  # 0 is the same images without corruption
    accuracy: Estimate
    silent_error: Estimate
    correct: str  # "1" or "0" for each of the first images of the test set


@dataclass(frozen=True)
class CorruptionResult:
    name: str
    severities: list[SeverityResult]
    breaking_severity: int | None  # the first at which an estimate violates a limit
    confirmed_severity: int | None  # the first at which its whole interval does
    loss_severity: int | None  # the first at which accuracy is below `RECOVERED_FRACTION` of that at severity 0


def sweep_corruption(
    name: str, corruption: Corruption, system: System, images: EvaluationSet, image_count: int, seed: int
) -> list[Predictions]:
    """Return the predictions for the first `image_count` images at each severity."""
    parts: dict[int, list[Answers]] = {severity: [] for severity in SEVERITIES}
    for index, batch in enumerate(images.read_batches(image_count)):
        # Every severity has the same seed, so an image keeps its direction of rotation and its noise pattern.
        batch_seed, pixels = zlib.crc32(f"{name} {seed} {index}".encode()), batch.to(system.device)
        for severity in SEVERITIES:
            corrupted = apply_transform(lambda floats, level=severity: corruption(floats, level), pixels, batch_seed)  # type: ignore[misc]
            answers = system.reference.predict(corrupted, repeats_close_decisions=system.recovery != "runtime")
            parts[severity].append(answers)
    sweep = map(Answers.concatenate, parts.values())
    return [Predictions(nearest[:, 0].tolist(), accepted.tolist()) for nearest, accepted in sweep]


def summarize_corruption(
    name: str,
    sweep: list[Predictions],
    undisturbed: Predictions,
    images: EvaluationSet,
    min_accuracy: float | None,
    max_silent_error: float | None,
) -> CorruptionResult:
    """With neither limit, the limit is `RECOVERED_FRACTION` of the undisturbed accuracy on the same images."""
    count = len(sweep[0].nearest)
    labels, groups = images.labels[:count].numpy(), images.groups[:count].numpy()
    was_correct = labels == undisturbed.nearest[:count]
    rows, violations = [], []
    for severity, predictions in enumerate([undisturbed, *sweep]):
        is_correct = labels == predictions.nearest[:count]
        accuracy = estimate_proportion(is_correct, groups)
        silent_error = estimate_proportion(~is_correct & predictions.accepted[:count], groups)
        rows.append(SeverityResult(severity, accuracy, silent_error, "".join(np.where(is_correct, "1", "0"))))
        # Each entry says whether the estimate violates a limit, and whether its whole interval does.
        checks = []
        if min_accuracy is not None:
            checks.append((accuracy.value < min_accuracy, accuracy.high < min_accuracy))
        if max_silent_error is not None:
            checks.append((silent_error.value > max_silent_error, silent_error.low > max_silent_error))
        ratio = estimate_ratio(is_correct, was_correct, groups)
        loss = ratio.value < RECOVERED_FRACTION, ratio.high < RECOVERED_FRACTION
        violations.append([*np.any(checks or [loss], 0), loss[0]])
    first = (int(column.argmax()) if column.any() else None for column in np.transpose(violations))
    return CorruptionResult(name, rows, *first)
