"""Whether a candidate may go into service, judged on samples that it neither trained on nor relabeled."""

from typing import Any, NamedTuple

import torch

from rcmodel.model import Classifier
from rcmodel.runtime.diagnostic_loss import DiagnosticLoss
from rcmodel.runtime.model_comparison import (
    CLASS_WEIGHT_PRIOR_COUNT,
    Comparison,
    compute_class_weights,
    compute_correct_mask,
    compute_margins,
    compute_robust_mask,
)
from rcmodel.runtime.samples import Samples, select_balanced, split_samples, stack_labels
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.versions import FeatureExtractor, ModelVersion

# The recall that one class may lose, beyond sampling error. A new class or hardening has a legitimate cost.
MAX_CLASS_LOSS, MAX_CLASS_LOSS_WITH_COST = 0.08, 0.15
MAX_MEAN_LOSS = 0.03  # over the classes that a class change leaves unchanged
BUDGET_RESERVE = 1 / 3  # of `clean_budget`, for the error in measuring it
SOFTNESS = 0.2  # of the mean absolute margin; more would bias the soft accuracy
ATTACKED_SAMPLE_COUNT = 256
MIN_REPAIR_STEP_COUNT = 64  # from which restored accuracy suffices, because the loss may stay above beta


class Verdict(NamedTuple):
    objection: str | None = None
    summary: str = ""
    details: dict[str, Any] = {}  # noqa: RUF012 (never mutated)
    samples: Samples | None = None  # on which to validate the answers, once the candidate is calibrated


def validate_class_change(candidate: Candidate, version: ModelVersion, samples: Samples) -> Verdict:
    unedited = [sample for sample in samples if sample.sequence_number not in (candidate.label_edits or {})]
    overall = _compare(version, candidate, split_samples(unedited, candidate.model)[1])
    unchanged = overall.select(lambda sample: sample.label not in candidate.changed_labels)
    objection = find_class_loss(unchanged, MAX_CLASS_LOSS_WITH_COST if candidate.learned_classes else MAX_CLASS_LOSS)
    if overall.is_worse(new_classes=candidate.learned_classes):
        objection = "it is worse"
    elif unchanged.is_worse(MAX_MEAN_LOSS):
        objection = f"the other classes fall from {unchanged}"
    return _create_verdict(objection, overall)


def validate_training(
    candidate: Candidate, version: ModelVersion, samples: Samples, task: TrainingTask, floor: float, epsilon: float
) -> Verdict:
    """`floor` is the minimum accuracy on the replay samples, and `epsilon` the strongest expected attack."""
    validation = split_samples(samples, candidate.model)[1]
    validation = [s for s in validation if s.status == "active" or s.label not in task.classes]
    overall = _compare(version, candidate, validation)
    replay, decisive, is_better = overall.select(lambda sample: sample.is_replay), overall, overall.gain > 0
    if task.cause == "classes" and task.classes:
        # The new classes may have too few validation samples to show that the others gained at their cost.
        learned = overall.select(lambda sample: sample.label in task.classes)
        is_better &= len(learned.samples) >= CLASS_WEIGHT_PRIOR_COUNT or learned.gain > 0 or learned.after > 0.999
        if candidate.has_few_shot_classes:  # their cost to the others is fixed, so it need only be no worse
            is_better = learned.gain >= 0 and not overall.is_worse()
    elif task.cause == "shift":  # with no label since the shift no gain can be shown, so it need only be no worse
        fresh = overall.select(lambda sample: sample.sequence_number >= task.since)
        decisive = fresh if fresh.samples else overall
        is_better = fresh.gain > 0 if fresh.samples else bool(validation) and not overall.is_worse()
    # Attacked images were fitted to the served model, so they would favor any other.
    clean = overall.select(lambda sample: task.cause != "attack" or sample.sequence_number < task.since)
    robust = None
    if task.epsilon:
        subset = select_balanced(clean.samples or validation, ATTACKED_SAMPLE_COUNT)
        radius = epsilon / 2 if task.cause == "attack" else task.epsilon
        robust = Comparison(subset, *(compute_robust_mask(m, subset, radius) for m in (version.model, candidate.model)))
        is_better = not overall.is_worse() and overall.gain + robust.gain > 0
        if task.cause == "attack":
            decisive, is_better = robust, robust.gain > 0
    objection = find_class_loss(clean, MAX_CLASS_LOSS if task.cause == "shift" else MAX_CLASS_LOSS_WITH_COST)
    class_gains = (part.gain for part in replay.split_by_class().values())
    if not is_better:
        objection = "it is no better" + " on the classes to learn" * (task.cause == "classes" and decisive.gain > 0)
    elif not (replay.after >= floor if candidate.is_within_budget is None else candidate.is_within_budget):
        objection = f"the replay images fall from {replay}"
    elif not task.is_confirmed and (replay.gain < 0 or min(class_gains, default=0) < -MAX_CLASS_LOSS):
        objection = f"no shift is confirmed, and the replay images or one of their classes fall: {replay}"
    elif not (task.is_confirmed or decisive.is_better()):  # images selected as errors would favor any other model
        objection = "no shift is confirmed, and the gain is not significant"
    elif robust and robust.is_worse():
        objection = f"under attack it falls from {robust}"
    return _create_verdict(objection, decisive, " under attack" * (decisive is robust), clean_accuracy=replay.after)


def validate_repair(candidate: Candidate, diagnostic: DiagnosticLoss, is_last: bool) -> Verdict:
    if diagnostic.compute_excess(candidate.model, candidate.extractor) <= diagnostic.beta:
        return Verdict(None, f": the diagnostic loss is within β = {diagnostic.beta:.3g}")
    is_late = is_last or candidate.details["steps"] >= MIN_REPAIR_STEP_COUNT
    if is_late and all(diagnostic.check_levels(candidate.model, candidate.extractor)):
        return Verdict(None, ": it is as accurate as before")
    return Verdict(f"{candidate.details['steps']} steps did not bring the diagnostic loss within β")


def find_class_loss(comparison: Comparison, max_loss: float) -> str | None:
    """Describe the first class whose recall falls by significantly more than `max_loss`."""
    losses = ((name, part) for name, part in comparison.split_by_class().items() if part.is_worse(max_loss))
    return next((f"the recall of '{name}' falls from {part}" for name, part in losses), None)


@torch.no_grad()
def measure_clean_accuracy(model: Classifier, extractor: FeatureExtractor, validation: Samples) -> tuple[float, float]:
    """Return the hard and soft accuracy on the replay samples. Soft margins nearly halve the error of a difference."""
    if not (samples := [sample for sample in validation if sample.is_replay]):
        return 0.0, 0.0
    margins = compute_margins(model.head.classify(extractor(samples)), stack_labels(samples, model)).double().cpu()
    weights, soft = compute_class_weights(samples), (margins / (SOFTNESS * margins.abs().mean())).sigmoid()
    return float(weights @ (margins > 0).numpy()), float(weights @ soft.numpy())


def _compare(version: ModelVersion, candidate: Candidate, samples: Samples) -> Comparison:
    return Comparison(samples, *(compute_correct_mask(x.model, x.extractor, samples) for x in (version, candidate)))


def _create_verdict(objection: str | None, comparison: Comparison, suffix: str = "", **details: float) -> Verdict:
    figures = {"accuracy_before": comparison.before, "accuracy_after": comparison.after}
    summary = f": {comparison}{suffix}, by nearest class" if comparison.samples else ": no image could validate it"
    details = figures | {"images": len(comparison.samples)} | details
    return Verdict(objection, summary, details, None if suffix else comparison.samples)
